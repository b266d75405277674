"""What the frameworks' layers share."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

import jax_norm
from jax_norm._norms import checks


def has_no_kernel(epsilon: Any, *dtypes: Any) -> bool:
    """Returns whether a layer must run its stock code, which takes any epsilon and dtype."""
    inexact = [d for d in dtypes if d is not None and jnp.issubdtype(d, jnp.inexact)]
    try:
        checks.number("epsilon", epsilon)
        for dtype in inexact:
            checks.float_dtype("dtype", dtype)
    except (TypeError, ValueError):
        return True
    return False


def result_dtype(*arrays: Any) -> Any:
    """Returns the floating-point dtype that holds those that are not None."""
    dtype = checks.promote(*(jnp.result_type(array) for array in arrays if array is not None))
    return dtype if jnp.issubdtype(dtype, jnp.floating) else jnp.dtype(jnp.float32)


def as_float(x: jax.Array, dtype: Any) -> jax.Array:
    """Returns x as a layer needs it whose output has that dtype."""
    if jnp.issubdtype(x.dtype, jnp.floating) and dtype != jnp.float64:
        return x
    return x.astype(checks.promote(dtype, jnp.float32))


def for_batch_norm(x: jax.Array, *arrays: Any) -> list[Any]:
    """Returns per-channel arrays as batch norm takes them: in x's dtype, or a wide one."""
    wide = checks.promote(x.dtype, jnp.float32)
    return [a if a is None or a.dtype == x.dtype else a.astype(wide) for a in arrays]


def broadcastable(parameter: Any, x: jax.Array, axes: Iterable[int]) -> Any:
    """Gives x's rank to a parameter that lies along those axes."""
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    return None if parameter is None else parameter.reshape(shape)


def group_norm_over(
    axes: tuple[int, ...], x: jax.Array, *args: Any, mask: Any, **options: Any
) -> jax.Array:
    """Computes a channels-last group norm that reduces only `axes`. The others are the batch."""
    if axes == tuple(range(1, x.ndim)):
        return jax_norm.group_norm(x, *args, mask=mask, **options)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    order = [*kept, *axes]

    def batched(array: jax.Array) -> jax.Array:
        sizes = [x.shape[axis] for axis in axes]
        moved = jnp.broadcast_to(array, x.shape).transpose(order)
        return moved.reshape(math.prod(x.shape[axis] for axis in kept), *sizes)

    y = jax_norm.group_norm(
        batched(x), *args, mask=None if mask is None else batched(mask), **options
    )
    return jnp.moveaxis(y.reshape([x.shape[axis] for axis in order]), range(x.ndim), order)
