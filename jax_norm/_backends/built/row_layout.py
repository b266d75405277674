"""The four axes that the built row kernels see: (samples, rows, heads, width)."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_norm._region.arrays import Shape, fill


@dataclasses.dataclass(frozen=True)
class Layout:
    """x's shape, cut into those four runs of axes.

    Rows are the largest run of axes along which no *table* varies, which is a parameter or its
    gradient. Tables are copied along any other axis that they lack.
    """

    samples: Shape
    rows: Shape
    heads: Shape
    width: int

    @classmethod
    def of(cls, shape: Shape, tables: Sequence[Shape]) -> "Layout":
        runs = [
            (start, end)
            for start, end in itertools.combinations_with_replacement(range(len(shape)), 2)
            if all(size == 1 for table in tables for size in table[start:end])
        ]
        start, end = max(runs, key=lambda run: math.prod(shape[run[0] : run[1]]))
        return cls(shape[:start], shape[start:end], shape[end:-1], shape[-1])

    @property
    def sizes(self) -> Shape:
        return (*map(math.prod, (self.samples, self.rows, self.heads)), self.width)

    @property
    def table_shape(self) -> Shape:
        """That of a table which is copied, in x's axes."""
        return (*self.samples, *[1] * len(self.rows), *self.heads, self.width)

    def collapse(self, array: jax.Array, is_table: bool) -> jax.Array:
        samples, rows, heads, width = self.sizes
        if is_table:
            return fill(array, self.table_shape).reshape(samples, 1, heads, width)
        whole = jnp.broadcast_to(array, (*self.samples, *self.rows, *self.heads, array.shape[-1]))
        return whole.reshape(samples, rows, heads, array.shape[-1])

    def restore(self, array: jax.Array, is_table: bool) -> jax.Array:
        shape = (*self.samples, *self.rows, *self.heads, array.shape[-1])
        return array.reshape(self.table_shape if is_table else shape)
