"""Means and variances in plain JAX, stable however large the mean is."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_norm._primitive.kernel import is_symbolic
from jax_norm._region.evaluate import variance_from


class Moments(NamedTuple):
    """A batch's statistics. Each has the shape of the feature axes, and is float32.

    Attributes:
      mean: The mean, or 0 where `count` is.
      var: The biased variance, or 0 where `count` is.
      count: How many values entered, on all synced devices together.
    """

    mean: jax.Array
    var: jax.Array
    count: jax.Array  # type: ignore[assignment]  # It hides tuple.count.


def pool(
    means: jax.Array, variances: jax.Array | float, average: Callable[..., Sequence[jax.Array]]
) -> tuple[jax.Array, jax.Array]:
    """The mean and variance of a whole, from those of its parts. A single value has variance 0.

    `average(*arrays)` gives each array's weighted average over the parts, broadcastable to it.
    """
    # The first estimate is only an origin: the second step corrects its rounding.
    (origin,) = average(jax.lax.stop_gradient(means))
    deviations = means - origin
    correction, squares = average(deviations, variances + jnp.square(deviations))
    return origin + correction, variance_from(squares, correction)


def measure_rows_at_once(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The mean and variance over the last axis, in a single reduction, which saves XLA a launch.

    It merges (count, mean, squared deviations) pairwise, so no value has to be typical of its row.
    """

    def merge(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        count, delta = a[0] + b[0], b[1] - a[1]
        step = delta * (b[0] / jnp.maximum(count, 1))
        return count, a[1] + step, a[2] + b[2] + step * a[0] * delta

    origin = x[..., :1]  # Subtracted first, so that a large mean is rounded only once.
    singles = jnp.ones_like(x), x - origin, jnp.zeros_like(x)
    _, mean, squares = jax.lax.reduce(singles, (np.zeros((), x.dtype),) * 3, merge, (x.ndim - 1,))
    return origin + mean[..., None], squares[..., None] / x.shape[-1]


def measure(
    x: jax.Array, axes: tuple[int, ...], mask: jax.Array | None = None, centered: bool = True
) -> Moments:
    """Over `axes`, which stay with size 1. Values that `mask` leaves out may even be NaN.

    Unless `centered`, the mean is taken to be 0.
    """
    if mask is None:
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        count = jnp.full(shape, math.prod(x.shape[axis] * 1.0 for axis in axes), x.dtype)
    else:
        # Integers count exactly, but only as far as they reach.
        fits_int32 = not is_symbolic(x.shape) and x.size < 2**31
        count = jnp.broadcast_to(mask, x.shape).sum(axes, jnp.int32 if fits_int32 else x.dtype)
        count = jnp.expand_dims(count, axes).astype(x.dtype)
        x = jnp.where(mask, x, 0)

    def average(*arrays: jax.Array) -> list[jax.Array]:
        return [a.sum(axes, keepdims=True, where=mask) / jnp.maximum(count, 1) for a in arrays]

    if not centered:
        (squares,) = average(jnp.square(x))
        return Moments(jnp.zeros_like(squares), squares, count)
    return Moments(*pool(x, 0.0, average), count)
