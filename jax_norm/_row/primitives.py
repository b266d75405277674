"""The primitives of layer norm and RMS norm, one a direction.

Activation-sized arrays are (..., rows, heads, width), and parameters (..., 1, heads, width).
"""

import math
from collections.abc import Callable
from types import ModuleType

import numpy as np
from jax.core import ShapedArray

from jax_norm._core.kernel import Arrays, Kernel, Names, resized
from jax_norm._core.primitive import Primitive
from jax_norm._row import reference
from jax_norm._row.reference import PARAMETERS

_GRADIENTS = tuple(f"d{name}" for name in PARAMETERS)


def _describe(name: str, x: ShapedArray, options: reference.Options) -> ShapedArray:
    rows, heads, width = x.shape[-3:]
    if name == "stats":
        return resized(x, (rows, heads, 1 + options.centered), np.float32)
    dtype = options.dtype(name.removeprefix("d"))
    return resized(x, (1 if name in _GRADIENTS else rows, heads, width), dtype)


def _workspace_bytes(native: ModuleType, x: ShapedArray, results: Names) -> int:
    shape = native.row.Shape(math.prod(x.shape[:-3]), *x.shape[-3:])
    return native.row.workspace_bytes(shape, sum(name in _GRADIENTS for name in results))


def _primitive(name: str, function: Callable[..., Arrays]) -> Primitive:
    target = f"jax_norm_row_{name}"
    return Primitive(
        Kernel(target, function, _describe, _workspace_bytes, shared=PARAMETERS + _GRADIENTS)
    )


forward = _primitive("forward", reference.forward)
backward = _primitive("backward", reference.backward)
