"""Draws regions with guards, comparisons and casts, and data on which those decide the result.

Unlike those of random_regions.py, they compute in x's own dtype, so they are for
`oracles.step_by_step.check`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from oracles.batch import bf16, f16, f32
from oracles.step_by_step import by_hand

SENTINEL = -9999.0

# Each step takes the value so far, an array of x's size, and a float32 for each channel.
ARITHMETIC = [
    lambda v, r, c: v + r,
    lambda v, r, c: v * 3,
    lambda v, r, c: v * c.astype(v.dtype),
    lambda v, r, c: v - r * 0.3,
]
GUARDS = [
    lambda v, r, c: jnp.nan_to_num(v, posinf=7, neginf=-7),
    lambda v, r, c: jnp.where(jnp.isfinite(v), v, 0),
    lambda v, r, c: jnp.where(jnp.isinf(v) | jnp.isnan(v), r, v),
    lambda v, r, c: jnp.where(jnp.abs(v) < 100, v, 1),
]
DECISIONS = [
    lambda v, r, c: jnp.where(v == (0 * c + SENTINEL).astype(v.dtype), 0, v),
    lambda v, r, c: jnp.where(v > r, v, 2 * r + 1),
    lambda v, r, c: jnp.where(v >= c.astype(v.dtype), v + 3, v),
    lambda v, r, c: jnp.where(v == r, 5, v),
    lambda v, r, c: v + jnp.floor(v * 5),
    lambda v, r, c: v * jnp.sign(v - r),
    lambda v, r, c: jnp.clip(v, -2, 2),
    lambda v, r, c: v.astype(bf16).astype(v.dtype),
    lambda v, r, c: v.astype(f16).astype(v.dtype),
    lambda v, r, c: (v.astype(f32) * c).astype(v.dtype),
]
ENDINGS = [
    lambda v, r, c: v,
    lambda v, r, c: jax.nn.relu(v),
    lambda v, r, c: jnp.tanh((v + 1) * c.astype(v.dtype)),
    lambda v, r, c: v.astype(f32),
    lambda v, r, c: v.astype(bf16).astype(f32),
]


def hostile_array(rng, shape, dtype, is_finite):
    """Its special values lie in a few rows, and a few channels, so that the others stay finite."""
    huge, tiny = (4e4, 1e-6) if dtype == f16 else (1e25, 1e-25)
    array = rng.normal(size=shape)
    array[:, 8:12] = np.round(array[:, 8:12] * 2) / 2  # Ties.
    array[0, 1], array[0, 2], array[1, 3] = 0, 1.5, array[1, 3] * tiny
    array[..., 1], array[..., 2] = 0, array[..., 2] * tiny
    specials = [huge, -huge, SENTINEL] + ([] if is_finite else [np.inf, -np.inf, np.nan])
    for index, value in enumerate(specials):
        array[-1, 16 + index, 3 + index] = value
    return array.astype(dtype)


def hostile_region(seed):
    """Returns a function and its arrays."""
    rng = np.random.default_rng(seed)

    def pick(options):
        return options[rng.integers(len(options))]

    dtype, kind = (f32, bf16, f16)[seed % 3], pick(["rms", "layer", "batch", "instance", "group"])
    before = [pick(ARITHMETIC), pick(GUARDS + DECISIONS)] * pick([0, 1, 1, 1])
    before += [pick(ARITHMETIC), pick(GUARDS + DECISIONS)] * pick([0, 1])
    after = [pick(ARITHMETIC), pick(GUARDS + DECISIONS)] * pick([0, 1]) + [pick(ENDINGS)]

    def function(x, r, c, scale, bias):
        def run(steps, v):
            return functools.reduce(lambda v, step: step(v, r, c), steps, v)

        return run(after, by_hand(kind, run(before, x), scale, bias))

    shape, is_finite = (4, 32, pick([32, 64, 128])), pick([False, True])
    x, r = (hostile_array(rng, shape, dtype, is_finite) for _ in range(2))
    return function, (x, r, *rng.normal(size=(3, shape[-1])).astype(f32))
