"""Dropout's mask: a function of the key, the row, the branch and the column, and of nothing else.

Each row gets a 64-bit seed. With Philox4x32-10 under the key 0, the counter
(column // 8, branch, *seed) gives 16 bits for each of 8 columns, the lowest bits first. An element
stays if its bits reach `threshold(rate)`. The kernels do the same in row_norm/dropout.cuh.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_LEVELS = 2**16
_SEEDING, _SHORTENING = 2, 3  # In the place of the branch, so that no counter is used twice.


def threshold(rate: float) -> int:
    return min(round(rate * _LEVELS), _LEVELS - 1)


def gain(rate: float) -> float:
    return 1 / (1 - rate)


def philox(*counter: Any) -> list[jax.Array]:
    a, b, c, d = jnp.broadcast_arrays(*(jnp.asarray(word, jnp.uint32) for word in counter))
    first, second = np.uint32(0xD2511F53), np.uint32(0xCD9E8D57)
    for step in range(10):
        low_key, high_key = (np.uint32(step * bump % 2**32) for bump in (0x9E3779B9, 0xBB67AE85))
        a, b, c, d = (
            _high_word(c, second) ^ b ^ low_key,
            c * second,
            _high_word(a, first) ^ d ^ high_key,
            a * first,
        )
    return [a, b, c, d]


def _high_word(a: jax.Array, b: np.uint32) -> jax.Array:
    """Of the 64-bit product. `lax.mulhi` does not compile under pmap in jax 0.11."""
    (a_high, a_low), (b_high, b_low) = ((word >> 16, word & 0xFFFF) for word in (a, b))
    middle = a_high * b_low + (a_low * b_low >> 16)
    return a_high * b_high + (middle >> 16) + (a_low * b_high + (middle & 0xFFFF) >> 16)


def row_seeds(keys: jax.Array, rows: tuple[int, ...]) -> jax.Array:
    """Of shape (*rows, 2). Each key serves the rows under its index on the leading axes.

    Only the key's bits count, not its generator: some of those differ between platforms.
    """
    own_rows = rows[keys.ndim :]
    data = jax.random.key_data(keys)
    words = [data[..., i].reshape(keys.shape + (1,) * len(own_rows)) for i in range(data.shape[-1])]
    low, high = words[:2]
    for word in words[2:]:
        low, high, *_ = philox(word, _SHORTENING, low, high)
    index = jnp.arange(math.prod(own_rows), dtype=jnp.uint32).reshape(own_rows)
    index = jax.lax.broadcast_to_rank(index, len(rows))
    return jnp.stack(philox(index, _SEEDING, low, high)[:2], -1)


def drop(x: jax.Array, seeds: jax.Array | None, branch: int, rate: float) -> jax.Array:
    """Linear in x, whose last axis is the row."""
    if threshold(rate) == 0:
        return x
    assert seeds is not None
    width = x.shape[-1]
    groups = jnp.arange(-(-width // 8), dtype=jnp.uint32)
    groups = jax.lax.broadcast_to_rank(groups, x.ndim)
    words = philox(groups, branch, seeds[..., :1], seeds[..., 1:])
    halves = jnp.stack([half for word in words for half in (word & 0xFFFF, word >> 16)], -1)
    bits = halves.reshape(*x.shape[:-1], 8 * groups.size)[..., :width]
    return jnp.where(bits >= threshold(rate), x * gain(rate), 0)
