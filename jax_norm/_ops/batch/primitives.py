"""Batch norm's primitives: fused in each direction, and split so that a psum fits between."""

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from jax.core import ShapedArray

from jax_norm._ops import cost
from jax_norm._ops.batch import partition, reference, split
from jax_norm._ops.batch.arrays import HAVE_X_DTYPE, LIKE_X, MOMENTS, PARAMETERS, RELU_MASK, SUMS
from jax_norm._primitive.kernel import Arrays, Call, Kernel, Names, Partition, resized
from jax_norm._primitive.primitive import Primitive

# The kernels count samples in 32 bits, with room for a grid's last step.
_MAX_SAMPLES = 2**31 - 4096


def _type_of(name: str, x: ShapedArray, options: reference.Options) -> ShapedArray:
    if name in LIKE_X:
        return x.update(dtype=x.dtype if name in HAVE_X_DTYPE else options.dtype, weak_type=False)
    if name == RELU_MASK:
        return resized(x, ((math.prod(x.shape[-3:]) + 7) // 8,), np.uint8)
    return resized(x, (x.shape[-2],), np.float32)


def _workspace_bytes(native: ModuleType, shape: Any, results: Names, options: Any) -> int:
    return native.SLAB_WORKSPACE_BYTES


def _exceeded_limit(shape: tuple[int, ...], options: reference.Options) -> str | None:
    if math.prod(shape[:-3]) > _MAX_SAMPLES:
        return f"x with more than {_MAX_SAMPLES} samples that have their own statistics"
    return None


def _for_xla(call: Call, x: ShapedArray) -> Call | None:
    options: Any = call.options
    is_inference = options.frozen and call.results == ("y",)
    return call if is_inference and x.size <= cost.SMALL_FOR_ONE_LAUNCH else None


def _is_cliff(options: reference.Options, x: ShapedArray) -> bool:
    group = options.group if cost.fits_a_block(options.group, x.shape[-1]) else 1
    shape = math.prod(x.shape[:-3]), *x.shape[-3:]
    return cost.is_cliff(cost.Slabs(shape, x.dtype.itemsize, group, True))


def slab_primitive(
    target: str,
    title: str,
    function: Callable[..., Arrays],
    partition: Partition,
    always: Names = (),
    **more: Any,
) -> Primitive:
    """`always` are the results that the kernel writes even if they are not wanted."""

    def written(wanted: Names) -> Names:
        return (*always, "y") if RELU_MASK in wanted else always

    return Primitive(
        Kernel(
            target,
            title,
            function,
            _type_of,
            _workspace_bytes,
            partition,
            _exceeded_limit,
            written,
            compact=PARAMETERS,
            for_xla=_for_xla,
            is_cliff=_is_cliff,
            cooperative=True,
            **more,
        )
    )


def _forward(name: str, *args: Any, **more: Any) -> Primitive:
    title = "the forward pass of jax_norm's batch norm"
    return slab_primitive(f"jax_norm_batch_{name}", title, *args, **more)


def _backward(name: str, *args: Any) -> Primitive:
    title = "the backward pass of jax_norm's batch norm"
    return slab_primitive(f"jax_norm_batch_{name}", title, *args, gradients=("dy",))


forward = _forward("forward", reference.forward, partition.FORWARD, MOMENTS, writes_output=True)
stats = _forward("stats", reference.stats, partition.FORWARD, MOMENTS)
apply = _forward("apply", reference.apply, partition.LOCAL, writes_output=True)
backward = _backward("backward", reference.backward, partition.BACKWARD, SUMS)
backward_reduce = _backward("backward_reduce", reference.backward_reduce, partition.LOCAL, SUMS)
backward_apply = _backward("backward_apply", reference.backward_apply, partition.LOCAL)


def split_backward(demands_kernel: bool) -> Callable[..., Arrays]:
    """`split.backward` on the primitives."""

    def run(primitive: Primitive) -> split.Run:
        return lambda saved, results, options, gradients: primitive(
            saved, results, options, demands_kernel, gradients
        )

    return functools.partial(split.backward, run(backward_reduce), run(backward_apply))
