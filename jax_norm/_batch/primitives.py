"""Batch norm's primitives: fused in each direction, and split so that a psum fits between."""

import math
from collections.abc import Callable
from types import ModuleType

import numpy as np
from jax.core import ShapedArray

from jax_norm._batch import reference
from jax_norm._core.kernel import Arrays, Kernel, Names, resized
from jax_norm._core.primitive import Primitive


def _describe(name: str, x: ShapedArray, options: reference.Options) -> ShapedArray:
    if name == "dx":
        return x.update(weak_type=False)
    if name in ("y", "dy", "dresidual"):
        return x.update(dtype=options.dtype, weak_type=False)
    if name == "gate":
        return resized(x, ((math.prod(x.shape[-3:]) + 7) // 8,), np.uint8)
    return resized(x, (x.shape[-2],), np.float32)


def _workspace_bytes(native: ModuleType, x: ShapedArray, results: Names) -> int:
    return native.SLAB_WORKSPACE_BYTES


def _primitive(
    name: str, function: Callable[..., Arrays], always: Names = (), gradients: Names = ()
) -> Primitive:
    def written(wanted: Names) -> Names:
        return (*always, "y") if "gate" in wanted else always

    target = f"jax_norm_batch_{name}"
    return Primitive(Kernel(target, function, _describe, _workspace_bytes, written, gradients))


MOMENTS = ("mean", "var")
SUMS = ("dscale", "dbias")

forward = _primitive("forward", reference.forward, always=MOMENTS)
stats = _primitive("stats", reference.stats, always=MOMENTS)
apply = _primitive("apply", reference.apply)
backward = _primitive("backward", reference.backward, always=SUMS, gradients=("dy",))
backward_reduce = _primitive(
    "backward_reduce", reference.backward_reduce, always=SUMS, gradients=("dy",)
)
backward_apply = _primitive("backward_apply", reference.backward_apply, gradients=("dy",))
