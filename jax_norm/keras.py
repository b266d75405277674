"""`accelerate` for Keras 3 on its JAX backend."""

import functools
import types
from typing import Any, TypeVar

import jax

from jax_norm._frameworks import optional
from jax_norm._rewrite import api

with optional.needing("keras", "keras", "keras"):
    import keras
    from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

__all__ = ["accelerate"]

_Model = TypeVar("_Model")

_MODE = api.Mode("keras.accelerate")


def accelerate(model: _Model) -> _Model:
    """Applies `jax_norm.accelerate` to the model's `stateless_call`, in place, and returns it.

    `fit`, `evaluate` and `predict` go through that method. The model's layers, weights and saved
    form stay as they are, so a model that is loaded or cloned needs this line again.
    """
    if keras.backend.backend() != "jax":
        raise ValueError(
            f"jax_norm.keras needs Keras's JAX backend, got {keras.backend.backend()!r}: set "
            "KERAS_BACKEND=jax before importing keras"
        )
    if not isinstance(model, keras.Layer):
        raise TypeError(f"model must be a keras.Model or keras.Layer, got {type(model).__name__}")
    stock = type(model).stateless_call

    @functools.wraps(types.MethodType(stock, model), updated=())
    def stateless_call(*args: Any, **kwargs: Any) -> Any:
        def with_masks() -> Any:
            result = stock(model, *args, **kwargs)
            return result, [*map(get_keras_mask, jax.tree.leaves(result[0]))]

        # Keras keeps an output's mask beside the array, and the loss reads it there.
        result, masks = api.run(with_masks, _MODE)
        for output, mask in zip(jax.tree.leaves(result[0]), masks, strict=True):
            if mask is not None:
                set_keras_mask(output, mask)
        return result

    model.stateless_call = stateless_call
    if isinstance(model, keras.Model):  # These may have been traced already.
        model.train_function = model.test_function = model.predict_function = None
    return model
