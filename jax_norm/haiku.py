"""Drop-in layers for Haiku, and `accelerate` for models that use the stock ones."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

import jax_norm
from jax_norm._frameworks import layers, optional
from jax_norm._norms import checks
from jax_norm._rewrite.api import Accelerated, Mode

with optional.needing("haiku", "dm-haiku", "haiku"):
    import haiku as hk

__all__ = ["BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm", "accelerate"]

_Model = TypeVar("_Model")


def accelerate(model: _Model) -> _Model:
    """Applies `jax_norm.accelerate` to a transformed model, and also switches its stock layers.

    `model` is their result, or its `apply`. Parameters and state stay as they are.
    """
    if hasattr(model, "init") and hasattr(model, "_replace"):
        return model._replace(apply=jax.tree.map(accelerate, model.apply))  # type: ignore[attr-defined]
    if not callable(model):
        raise TypeError(f"model must be transformed, or be its apply, got {type(model).__name__}")

    accelerated = Accelerated(model, Mode("haiku.accelerate", switch=_switch))
    # Haiku's own tools find the function behind `apply` by its attributes.
    vars(accelerated).update(getattr(model, "__dict__", {}) | vars(accelerated))
    return accelerated  # type: ignore[return-value]


def _switch() -> Any:
    return hk.intercept_methods(_intercept)


class _Switched:
    """Intercepts the stock class's `__call__`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _switch():
            return super().__call__(*args, **kwargs)  # type: ignore[misc]


# They keep the stock names, because Haiku makes checkpoint keys from those.
class BatchNorm(_Switched, hk.BatchNorm):
    """`hk.BatchNorm` on jax_norm's kernels, with the same arguments, parameters and state."""


class LayerNorm(_Switched, hk.LayerNorm):
    """`hk.LayerNorm` on jax_norm's kernels, with the same arguments and parameters."""


class InstanceNorm(_Switched, hk.InstanceNorm):
    """`hk.InstanceNorm` on jax_norm's kernels, with the same arguments and parameters."""


class RMSNorm(_Switched, hk.RMSNorm):
    """`hk.RMSNorm` on jax_norm's kernels, with the same arguments and parameters."""


class GroupNorm(_Switched, hk.GroupNorm):
    """`hk.GroupNorm` on jax_norm's kernels, with the same arguments and parameters."""


def _intercept(stock: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    norm = _NORMS.get(context.orig_class) if context.method_name == "__call__" else None
    leaves = jax.tree.leaves((args, kwargs)) if norm else []
    dtypes = [leaf.dtype for leaf in leaves if hasattr(leaf, "dtype") and leaf.ndim]
    is_real = all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes)
    if norm and is_real and not layers.has_no_kernel(context.module.eps, *dtypes):
        y = norm(context.module, *args, **kwargs)
        if y is not None:
            return y
    return stock(*args, **kwargs)


# Each of these returns None to leave the call to the stock code, which also raises its errors.
def _batch_norm(
    layer: Any,
    inputs: Any,
    is_training: bool,
    test_local_stats: bool = False,
    scale: Any = None,
    offset: Any = None,
) -> jax.Array | None:
    x = jnp.asarray(inputs)
    if x.ndim == 0:
        return None
    channel = layer.channel_index % x.ndim
    reduced = [i for i in range(x.ndim) if i != channel] if layer.axis is None else layer.axis
    features = [axis for axis in range(x.ndim) if axis not in reduced]
    shape = tuple(x.shape[axis] if axis in features else 1 for axis in range(x.ndim))
    parameters = (
        _parameters(layer, shape, x, scale, offset) if min(reduced, default=0) >= 0 else None
    )
    if parameters is None:
        return None

    def flat(*arrays: Any) -> list[Any]:
        sizes = [x.shape[axis] for axis in features]
        whole = (a if a is None else jnp.broadcast_to(a, shape).reshape(sizes) for a in arrays)
        return layers.for_batch_norm(x, *whole)

    options: dict[str, Any] = {"feature_axes": features, "epsilon": layer.eps}
    options["dtype"] = layers.result_dtype(x, *parameters)
    if not (is_training or test_local_stats):
        averages = (ema.average.astype(x.dtype) for ema in (layer.mean_ema, layer.var_ema))
        return jax_norm.batch_norm_inference(x, *flat(*averages, *parameters), **options)
    if layer.cross_replica_axis:
        options["axis_name"] = layer.cross_replica_axis
        options["axis_index_groups"] = layer.cross_replica_axis_index_groups
    y, moments = jax_norm.batch_norm(x, *flat(*parameters), **options)
    if is_training:
        layer.mean_ema(moments.mean.reshape(shape).astype(x.dtype))
        layer.var_ema(moments.var.reshape(shape).astype(x.dtype))
    return y


def _over_axes(
    norm: Callable[..., jax.Array], layer: Any, inputs: Any, scale: Any = None, offset: Any = None
) -> jax.Array | None:
    x = jnp.asarray(inputs)
    if x.ndim == 0:
        return None
    axes, features = _axes(layer.axis, x), _axes(layer.param_axis, x)
    is_implicit = not getattr(layer, "_param_axis_passed_explicitly", True)
    is_refused = sys.modules[hk.LayerNorm.__call__.__module__].ERROR_IF_PARAM_AXIS_NOT_EXPLICIT
    if is_implicit and is_refused and axes != (x.ndim - 1,):
        return None
    shape = tuple(size if axis in features else 1 for axis, size in enumerate(x.shape))
    is_last = features == (x.ndim - 1,)
    parameters = _parameters(layer, shape[-1:] if is_last else shape, x, scale, offset, x.shape)
    if parameters is None:
        return None
    options: dict[str, Any] = {"epsilon": layer.eps, "dtype": layers.result_dtype(x, *parameters)}
    parameters = [p if p is None else jax.lax.broadcast_to_rank(p, x.ndim) for p in parameters]
    others = tuple(axis for axis in range(1, x.ndim) if axis not in axes)
    is_instance = norm is jax_norm.layer_norm and 0 not in axes and others == features
    if (
        is_instance
        and len(features) == 1
        and all(p is None or p.shape == shape for p in parameters)
    ):
        return jax_norm.instance_norm(x, *parameters, feature_axis=features[0], **options)
    return norm(x, *parameters, axis=axes, **options)


def _group_norm(layer: Any, x: Any, scale: Any = None, offset: Any = None) -> jax.Array | None:
    x = jnp.asarray(x)
    # The stock code reads a negative axis in x as it is after grouping, which has one more.
    axes = range(x.ndim)[layer.axis] if isinstance(layer.axis, slice) else layer.axis
    if x.ndim < 2 or layer.rank is not None or sorted(axes) != [*range(1, x.ndim)]:
        return None
    channels = x.shape[layer.channel_index]
    if channels % layer.groups:
        return None
    # The stock code keeps the rank of its first call, and then raises for any other.
    first = vars(layer).setdefault("_first_shape", x.shape)
    if len(first) != x.ndim:
        layer._initialize(jax.ShapeDtypeStruct(first, x.dtype), first[layer.channel_index])
        return None
    shape = (channels,) + (1,) * (x.ndim - 2 if layer.channel_index == 1 else 0)
    parameters = _parameters(layer, shape, x, scale, offset)
    if parameters is None:
        return None
    return jax_norm.group_norm(
        x,
        *(p if p is None else jnp.broadcast_to(p, shape).ravel() for p in parameters),
        num_groups=layer.groups,
        feature_axis=layer.channel_index,
        epsilon=layer.eps,
        dtype=layers.result_dtype(x, *parameters),
    )


def _axes(axes: Any, x: jax.Array) -> tuple[int, ...]:
    return checks.axes("axis", range(x.ndim)[axes] if isinstance(axes, slice) else axes, x.ndim)


def _parameters(
    layer: Any, shape: Any, x: jax.Array, scale: Any, offset: Any, largest: Any = None
) -> list[Any] | None:
    """Returns scale and offset: made in that shape, or given and no larger than `largest`."""
    largest, parameters = largest or shape, []
    for name, given in (("scale", scale), ("offset", offset)):
        creates = getattr(layer, f"create_{name}", False)
        if given is not None:
            is_array = isinstance(given, jax.Array | np.ndarray) and given.ndim > 0
            if creates or not is_array or np.broadcast_shapes(given.shape, largest) != largest:
                return None
        elif creates:
            given = hk.get_parameter(name, shape, x.dtype, getattr(layer, f"{name}_init"))
        parameters.append(given)
    return parameters


_NORMS: dict[Any, Callable[..., jax.Array | None]] = {
    hk.BatchNorm: _batch_norm,
    hk.LayerNorm: functools.partial(_over_axes, jax_norm.layer_norm),  # And hk.InstanceNorm.
    hk.RMSNorm: functools.partial(_over_axes, jax_norm.rms_norm),
    hk.GroupNorm: _group_norm,
}
