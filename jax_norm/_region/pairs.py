"""The steps of a rotary position embedding (RoPE), and their values in plain JAX."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class Pairing:
    """The pairs of columns that RoPE turns together.

    They are among the first `columns`. Column i is paired with i ^ 1 if they are `interleaved`, and
    otherwise with i + columns / 2.
    """

    interleaved: bool
    columns: int


def join(pairing: Pairing, width: int, first: jax.Array, second: jax.Array) -> jax.Array:
    """Puts two arrays with a value for each pair into a row's columns. Other columns are 0."""
    leading = jnp.broadcast_shapes(first.shape[:-1], second.shape[:-1])
    sides = [jnp.broadcast_to(side, (*leading, pairing.columns // 2)) for side in (first, second)]
    pairs = jnp.stack(sides, -1 if pairing.interleaved else -2)
    padding = [(0, 0)] * len(leading) + [(0, width - pairing.columns)]
    return jnp.pad(pairs.reshape(*leading, pairing.columns), padding)


def _side(side: int, pairing: Pairing, width: int, x: jax.Array) -> jax.Array:
    x, half = jnp.broadcast_to(x, (*x.shape[:-1], width)), pairing.columns // 2
    if pairing.interleaved:
        return jax.lax.slice_in_dim(x, side, pairing.columns, 2, axis=-1)
    return jax.lax.slice_in_dim(x, side * half, (side + 1) * half, axis=-1)


# Each takes the pairing, the row's width and the node's arguments.
PAIR_STEPS: dict[str, Callable[..., jax.Array]] = {
    "first": functools.partial(_side, 0),
    "second": functools.partial(_side, 1),
    "join": join,
    "is_paired": lambda pairing, width: jnp.arange(width) < pairing.columns,
}
