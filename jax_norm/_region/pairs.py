"""The pairs of a rotary position embedding (RoPE), as a move within each row."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_norm._region.arrays import Shape
from jax_norm._region.moves import Move


@dataclasses.dataclass(frozen=True)
class Pairing:
    """The pairs of columns that RoPE turns together.

    They are among the first `columns`. Column i is paired with i ^ 1 if they are `interleaved`, and
    otherwise with i + columns / 2.
    """

    interleaved: bool
    columns: int

    def move(self, shape: Shape) -> Move:
        """Returns rows of that shape as three parts: the two sides of the pairs, and the rest."""
        *rows, width = shape
        side, rest = Move((*rows, self.columns // 2)), Move((*rows, width - self.columns))
        pairs = Move.stacked([side, side], len(rows) + self.interleaved)
        return Move.joined([pairs.reshaped((*rows, self.columns)), rest], len(rows))

    def scatter(self, width: int, x: jax.Array) -> list[jax.Array]:
        shape = (*x.shape[:-1], width)
        return self.move(shape).scatter(jnp.broadcast_to(x, shape))

    def gather(self, width: int, *arrays: jax.Array) -> jax.Array:
        """Returns the rows with these two sides, and with the rest of the last array's rows."""
        move = self.move((*jnp.broadcast_shapes(*(array.shape[:-1] for array in arrays)), width))
        parts = *arrays[:2], self.scatter(width, arrays[2])[2]
        return move.gather(map(jnp.broadcast_to, parts, move.parts))
