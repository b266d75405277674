"""Means and variances in plain JAX, stable however large the mean is."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_norm._region.arrays import is_symbolic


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


def variance_from(mean_square: jax.Array, mean: jax.Array) -> jax.Array:
    """Returns the variance. It is never negative, and is infinite if the squares overflowed."""
    variance = mean_square - jnp.square(jnp.where(mean_square == jnp.inf, 0, mean))
    return jnp.where(variance < 0, 0, variance)


def pool(
    means: jax.Array, variances: jax.Array | float, average: Callable[..., Sequence[jax.Array]]
) -> tuple[jax.Array, jax.Array]:
    """Returns a whole's mean and variance, from its parts'. A single value has variance 0.

    `average(*arrays)` gives each array's weighted average over the parts, broadcastable to it.
    """
    # The first estimate is only an origin: the second step corrects its rounding.
    (origin,) = average(jax.lax.stop_gradient(means))
    deviations = means - origin
    correction, squares = average(deviations, variances + jnp.square(deviations))
    return origin + correction, variance_from(squares, correction)


def measure_rows_at_once(x: jax.Array) -> Moments:
    """Returns the moments over the last axis, from a single reduction, which saves XLA a launch.

    It merges (count, mean, squared deviations) pairwise, so no value has to be typical of its row.
    """

    def merge(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        count, delta = a[0] + b[0], b[1] - a[1]
        step = delta * (b[0] / jnp.maximum(count, 1))
        return count, a[1] + step, a[2] + b[2] + step * a[0] * delta

    origin = x[..., :1]  # Subtracted first, so that a large mean is rounded only once.
    singles = jnp.ones_like(x), x - origin, jnp.zeros_like(x)
    totals = jax.lax.reduce(singles, (np.zeros((), x.dtype),) * 3, merge, (x.ndim - 1,))
    count, mean, squares = (total[..., None] for total in totals)
    return Moments(origin + mean, squares / x.shape[-1], count)


def measure(x: jax.Array, axes: tuple[int, ...], mask: jax.Array | None = None) -> Moments:
    """Returns the moments over `axes`, which stay with size 1. Masked-out values may be NaN."""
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

    return Moments(*pool(x, 0.0, average), count)
