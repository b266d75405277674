"""The order of a tiled gate's bytes, which src/kernels/batch_norm/batch_norm.h explains."""

import jax

ROWS, CHANNELS = 8, 64


def pay(outer: int, channels: int, inner: int) -> bool:
    """With rows to spare, so that the shards of 16 devices have whole tiles too."""
    is_divisible = outer % (16 * ROWS) == 0 and channels % CHANNELS == 0
    return is_divisible and inner == 1 and CHANNELS < channels < 2**24


def tile(gate: jax.Array, channels: int) -> jax.Array:
    return _swap(gate, ROWS, channels // CHANNELS)


def untile(gate: jax.Array, channels: int) -> jax.Array:
    return _swap(gate, channels // CHANNELS, ROWS)


def _swap(gate: jax.Array, major: int, minor: int) -> jax.Array:
    own = (gate.shape[-1] * 8 // (major * minor * CHANNELS), major, minor, CHANNELS // 8)
    return gate.reshape(*gate.shape[:-1], *own).swapaxes(-3, -2).reshape(gate.shape)
