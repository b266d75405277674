"""Dropout's mask: a function of the key, the row, the branch and the column, and of nothing else.

Each row gets a 64-bit seed. With Philox4x32-10 under the key 0, the counter
(column // 8, branch, *seed) gives 16 bits for each of 8 columns, the lowest bits first. An element
stays if its bits reach a threshold. The kernels do the same in src/device/row/dropout.cuh.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

SEED_DTYPE = np.dtype(np.uint32)
SEEDS = ("seed_low", "seed_high")  # The operands that hold the two words of each row's seed.

_LEVELS = 2**16
_GOLDEN = np.uint32(0x9E3779B9)
_Words = tuple[jax.Array, ...]


class Dropout(NamedTuple):
    """The dropout of x, which is branch 0, or of `parallel_x`. `gain` multiplies what stays."""

    branch: int
    threshold: int
    gain: float


def with_rate(branch: int, rate: float) -> Dropout | None:
    """Returns that branch's dropout, or None if the rate is too small to drop anything."""
    threshold = min(round(rate * _LEVELS), _LEVELS - 1)
    return Dropout(branch, threshold, 1 / (1 - rate)) if threshold else None


def _philox(counter: _Words) -> _Words:
    first, second = np.uint32(0xD2511F53), np.uint32(0xCD9E8D57)

    def step(words: _Words, index: Any) -> tuple[_Words, None]:
        a, b, c, d = words
        return (
            _high_word(c, second) ^ b ^ index * _GOLDEN,
            c * second,
            _high_word(a, first) ^ d ^ index * np.uint32(0xBB67AE85),
            a * first,
        ), None

    def rounds(counter: _Words, unroll: bool) -> _Words:
        return jax.lax.scan(step, counter, np.arange(10, dtype=np.uint32), unroll=unroll)[0]

    # Unrolled, the rounds can exhaust the memory of XLA's CPU compiler.
    rolled, unrolled = (functools.partial(rounds, unroll=unroll) for unroll in (False, True))
    return jax.lax.platform_dependent(counter, cpu=rolled, default=unrolled)


def _high_word(a: jax.Array, b: np.uint32) -> jax.Array:
    """Returns a 64-bit product's high word. `lax.mulhi` fails under pmap in jax 0.11."""
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    middle = a_high * b_low + (a_low * b_low >> 16)
    return a_high * b_high + (middle >> 16) + (a_low * b_high + (middle & 0xFFFF) >> 16)


def row_seeds(keys: jax.Array, rows: tuple[int, ...]) -> dict[str, jax.Array]:
    """Returns the `SEEDS`, each of shape (*rows, 1). A key serves the rows under its own index.

    Only the key's bits count, not its generator: some of those differ between platforms.
    """
    per_key = rows[keys.ndim :]
    data = jax.random.key_data(keys)
    words = [data[..., i].reshape(keys.shape + (1,) * len(per_key)) for i in range(data.shape[-1])]
    # Of a key with two words, these are the two. A longer one may be the same pair repeated.
    low, high = (sum(word << i for i, word in enumerate(words[last::-2])) for last in (-2, -1))
    index = jnp.arange(math.prod(per_key), dtype=jnp.uint32).reshape(per_key)
    low = low + jax.lax.broadcast_to_rank(index, len(rows)) * _GOLDEN
    return dict(zip(SEEDS, (low[..., None], (high + 0 * low)[..., None]), strict=True))


def is_kept(dropout: Dropout, width: int, low: jax.Array, high: jax.Array) -> jax.Array:
    """Returns the mask of the elements that stay, in rows with these seeds."""
    groups = jnp.arange(-(-width // 8), dtype=jnp.uint32)
    groups = jax.lax.broadcast_to_rank(groups, low.ndim)
    zero = 0 * groups * low  # Gives the four words one shape and sharding.
    words = _philox((zero + groups, zero + dropout.branch, zero + low, zero + high))
    halves = jnp.stack([half for word in words for half in (word & 0xFFFF, word >> 16)], -1)
    return halves.reshape(*low.shape[:-1], 8 * groups.size)[..., :width] >= dropout.threshold
