"""Means and variances in plain JAX, stable however large the mean is."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp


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
    return _pool_around(origin, means, variances, average)


def measure_rows_at_once(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Over the last axis, in one reduction. The origin is the median of three of a row's values."""
    a, b, c = (x[..., x.shape[-1] * quarter // 4, None] for quarter in (1, 2, 3))
    origin = jnp.clip(c, jnp.minimum(a, b), jnp.maximum(a, b))
    return _pool_around(origin, x, 0.0, lambda *xs: [x.mean(-1, keepdims=True) for x in xs])


def _pool_around(
    origin: jax.Array,
    means: jax.Array,
    variances: jax.Array | float,
    average: Callable[..., Sequence[jax.Array]],
) -> tuple[jax.Array, jax.Array]:
    deviations = means - origin
    correction, squares = average(deviations, variances + jnp.square(deviations))
    var = squares - jnp.square(correction)
    return origin + correction, jnp.where(var < 0, 0, var)


def measure(
    x: jax.Array, axes: tuple[int, ...], mask: jax.Array | None = None, centered: bool = True
) -> Moments:
    """Over `axes`, which stay with size 1. Values that `mask` leaves out may even be NaN.

    Unless `centered`, the mean is taken to be 0.
    """
    if mask is None:
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        count = jnp.full(shape, float(math.prod(x.shape[axis] for axis in axes)), x.dtype)
    else:
        count = jnp.broadcast_to(mask, x.shape).sum(axes, keepdims=True).astype(x.dtype)
        x = jnp.where(mask, x, 0)

    def average(*arrays: jax.Array) -> list[jax.Array]:
        return [a.sum(axes, keepdims=True, where=mask) / jnp.maximum(count, 1) for a in arrays]

    if not centered:
        (squares,) = average(jnp.square(x))
        return Moments(jnp.zeros_like(squares), squares, count)
    return Moments(*pool(x, 0.0, average), count)
