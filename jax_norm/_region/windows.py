"""Pooling after a batch, group or instance norm, and its value in plain JAX.

The arrays here have the slab kernels' axes, with the channels last: (..., outer, channels, 1).
`outer` consists of one or more *images*. A *window* is a box of an image's positions, which are its
*taps*, and it gives their sum or their maximum. A mean over all positions is one window an image.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_norm._region.arrays import Shape, arithmetic_for

# The names of a region's pooled result, and of the array that says which tap has each maximum.
POOLED, WINNERS = "pooled", "winners"


class WindowAxis(NamedTuple):
    """One axis of an image. Its first window starts `before` positions outside it."""

    size: int
    window: int
    stride: int
    before: int
    windows: int

    @property
    def after(self) -> int:
        """How far its last window ends outside it. That is negative if positions are left over."""
        return (self.windows - 1) * self.stride + self.window - self.before - self.size

    @property
    def overlap(self) -> int:
        """The most windows that have one position."""
        return math.ceil(self.window / self.stride)


@dataclasses.dataclass(frozen=True)
class Windows:
    axes: tuple[WindowAxis, ...]
    is_max: bool = False

    @classmethod
    def in_a_row(cls, positions: int, taps: int) -> "Windows":
        """Returns the sums of each so many adjacent positions."""
        return cls((WindowAxis(positions, taps, taps, 0, math.ceil(positions / taps)),))

    @property
    def positions(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def count(self) -> int:
        """The windows of one image."""
        return math.prod(axis.windows for axis in self.axes)

    @property
    def taps(self) -> int:
        return math.prod(axis.window for axis in self.axes)

    @property
    def sums_all(self) -> bool:
        return self == Windows.in_a_row(self.positions, self.positions)

    def pooled_shape(self, shape: Shape) -> Shape:
        return (*shape[:-3], shape[-3] // self.positions * self.count, *shape[-2:])

    def pool(self, y: jax.Array) -> jax.Array:
        images = self._as_images(y, [axis.size for axis in self.axes])
        if self.sums_all:
            return images.sum(-3).reshape(self.pooled_shape(y.shape))
        first, merge = (-np.inf, jax.lax.max) if self.is_max else (0.0, jax.lax.add)
        pooled = jax.lax.reduce_window(
            images,
            first,
            merge,
            self._for_all_axes(images, 1, [axis.window for axis in self.axes]),
            self._for_all_axes(images, 1, [axis.stride for axis in self.axes]),
            self._for_all_axes(images, (0, 0), [(axis.before, axis.after) for axis in self.axes]),
        )
        return pooled.reshape(self.pooled_shape(y.shape))

    def winners(self, y: jax.Array) -> jax.Array:
        """Returns the tap that gets each maximum's gradient, as `select_and_scatter` picks it."""
        images = self._as_images(jax.lax.stop_gradient(y), [axis.size for axis in self.axes])
        lowest, leader, winners = y.dtype.type(-np.inf), None, jnp.uint8(0)
        strides = self._for_all_axes(images, 1, [axis.stride for axis in self.axes])
        for number, edges in enumerate(self._edges_of_taps(images)):
            aligned = jax.lax.pad(images, lowest, [(-low, -high, 0) for low, high, _ in edges])
            tap = aligned[tuple(slice(None, None, stride) for stride in strides)]
            leader = tap if leader is None else leader
            winners = jnp.where(leader >= tap, winners, np.uint8(number))
            leader = jnp.where(leader >= tap, leader, tap)
        return jnp.reshape(winners, self.pooled_shape(y.shape))

    def spread(self, gradient: jax.Array, winners: jax.Array | None, shape: Shape) -> jax.Array:
        """Returns the gradient of the array that was pooled, which has that shape."""
        counts = [axis.windows for axis in self.axes]
        pooled = self._as_images(gradient, counts).astype(arithmetic_for(gradient.dtype))
        won = None if winners is None else self._as_images(winners, counts)
        terms = [
            jax.lax.pad(
                pooled if won is None else jnp.where(won == number, pooled, 0),
                pooled.dtype.type(0),
                edges,
            )
            for number, edges in enumerate(self._edges_of_taps(pooled))
        ]
        total = functools.reduce(jnp.add, terms)
        return total.reshape(*total.shape[: len(shape) - 3], shape[-3], *total.shape[-2:])

    def _as_images(self, array: jax.Array, sizes: list[int]) -> jax.Array:
        images = array.shape[-3] // math.prod(sizes)
        return array.reshape(*array.shape[:-3], images, *sizes, *array.shape[-2:])

    def _for_all_axes(self, images: jax.Array, other: object, values: list) -> list:
        return [*[other] * (images.ndim - len(self.axes) - 2), *values, other, other]

    def _edges_of_taps(self, images: jax.Array) -> Iterator[list[tuple[int, int, int]]]:
        """Yields for each tap the padding that puts the windows' values at their positions."""
        for taps in itertools.product(*(range(axis.window) for axis in self.axes)):
            edges = [
                (tap - axis.before, axis.window - 1 - tap - axis.after, axis.stride - 1)
                for tap, axis in zip(taps, self.axes, strict=True)
            ]
            yield self._for_all_axes(images, (0, 0, 0), edges)
