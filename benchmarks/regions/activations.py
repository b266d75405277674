"""Each activation of `jax.nn`, after a layer norm and after a batch norm."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from benchmarks.regions.neighbours import Norm, Region

_NAMES = (
    *("celu", "elu", "gelu", "hard_sigmoid", "hard_silu", "hard_tanh", "leaky_relu"),
    *("log_sigmoid", "mish", "relu", "relu6", "selu", "sigmoid", "silu", "soft_sign", "softplus"),
    *("sparse_plus", "sparse_sigmoid", "squareplus", "tanh"),
)
ACTIVATIONS: dict[str, Callable[..., Any]] = {name: getattr(jax.nn, name) for name in _NAMES}
ACTIVATIONS["exact gelu"] = functools.partial(jax.nn.gelu, approximate=False)


def activated(activation: Callable[..., Any], norm: Norm, x: Any, scale: Any, bias: Any) -> Any:
    return activation(norm(x, scale, bias))


def after(norm: str, shape: tuple[int, ...]) -> dict[str, Region]:
    return {
        f"{norm} norm, {name}": Region(
            norm, shape, ("channel", "channel"), (2, 5), functools.partial(activated, activation)
        )
        for name, activation in ACTIVATIONS.items()
    }


ACTIVATION_TABLES = {
    "row-activations": after("layer", (64, 512, 1024)),
    "slab-activations": after("batch", (128, 28, 28, 256)),
}
