"""Draws regions at random, as functions for `oracles.region.check` with their arrays.

Their arithmetic is float32, so each result is rounded only once.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from oracles.batch import bf16, f16, f32
from oracles.region import ROPES, cast, rope

# Most are not 0 at 0, so anything from outside a row would show in a sum.
UNARY = [
    *(jax.nn.gelu, jax.nn.silu, jax.nn.softplus, jax.nn.sigmoid, jax.nn.elu, jax.nn.relu6),
    *(jnp.tanh, jnp.cos, jnp.arcsinh, jax.scipy.special.erf, jax.nn.soft_sign),
    lambda v: jnp.exp(-jnp.square(v)),
    lambda v: 1 / (1 + v**2),
    lambda v: jnp.log(2 + v * v),
    lambda v: jnp.sqrt(1 + v**4),
    lambda v: jnp.clip(v, -1.5, 2.5),
    lambda v: v + jax.lax.stop_gradient(jnp.sin(v) - v),
]
BINARY = [
    *(jnp.add, jnp.add, jnp.subtract, jnp.multiply, jnp.multiply, jnp.maximum, jnp.logaddexp),
    lambda v, a: v * jax.nn.silu(a),
    lambda v, a: v / (1 + a * a),
    lambda v, a: jnp.where(a > 0, v, 0.5 * v),
]
WIDTHS = (3, 8, 12, 37, 64, 96, 130, 267, 768, 1001)


class Draw:
    """A step takes the norm, the value so far, and all arrays."""

    def __init__(self, seed):
        self.rng, self.arrays = np.random.default_rng(seed), []

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def start(self, shape, smaller):
        """`smaller` are common shapes of operands. Returns the function that finds x."""
        self.shape, self.smaller, self.dtype = shape, smaller, self.pick(f32, bf16, bf16, f16)
        return self.operand(shape)

    def operand(self, own=None, dtype=None):
        """Draws an array, and returns a function that finds it."""
        pick, shape = self.pick, self.shape
        if own is None:
            broadcast = tuple(pick(1, size) for size in shape)
            own = pick(shape, shape, self.smaller[0], broadcast, broadcast, *self.smaller[1:], ())
        values = np.asarray(self.rng.normal(size=own))
        dtype = dtype or (self.dtype if own == shape else pick(f32, self.dtype))
        index = len(self.arrays)
        self.arrays.append(values > -1 if dtype is bool else values.astype(dtype))
        return lambda given: given[index] if dtype is bool else cast(given[index], f32)

    def elementwise(self):
        pick = self.pick
        kind, unary, binary = pick("unary", "binary", "binary", "mask"), pick(*UNARY), pick(*BINARY)
        if kind == "unary":
            return lambda norm, v, given: unary(v)
        other = self.operand(dtype=bool if kind == "mask" else None)
        if kind == "mask":
            return lambda norm, v, given: jnp.where(other(given), v / 0.9, 0.25)
        return lambda norm, v, given: binary(v, other(given))

    def normalize(self, kind, channels, masked, **options):
        parameters = [self.operand((channels,)) for _ in range(self.pick(0, 1, 2))]
        mask = self.operand(dtype=bool) if masked else lambda given: None
        return lambda norm, v, given: norm(
            kind, v, *(p(given) for p in parameters), epsilon=0.1, mask=mask(given), **options
        )

    def finish(self, x, steps, has_maximum):
        also_returned = self.pick(None, int(self.rng.integers(len(steps) - 1)))
        out_dtype = self.pick(self.dtype, self.dtype, f32)

        def function(norm, *given):
            v, results = x(given), []
            for i, own in enumerate(steps):
                v, *moments = jax.tree.leaves(own(norm, v, given))
                results += moments + [cast(v, out_dtype)] * (i == also_returned)
            return cast(v, out_dtype), *results, *[jax.lax.stop_gradient(v.max())] * has_maximum

        return function, self.arrays


def random_region(seed, max_elements=6000, widths=WIDTHS):
    """One around layer or RMS norm."""
    draw = Draw(seed)
    rng, pick = draw.rng, draw.pick
    width, outer = pick(*widths), pick((), (), (3,), (2, 3), (2, 1, 2))
    count = max(2, max_elements // (width * math.prod(outer)))
    leading = [*outer, int(rng.integers(max(2, count // 8), count + 1))]
    shape = (*(leading[i] for i in rng.permutation(len(leading))), width)
    x = draw.start(shape, [shape[-1:], (*shape[:-1], 1)])

    def normalize():
        return draw.normalize(pick("layer", "rms"), width, masked=seed % 7 == 5)

    def rotate():
        spelling, columns = pick(*ROPES), pick(width, 8 * int(rng.integers(1, width // 8 + 1)))
        tables = draw.operand((*(pick(1, n) for n in shape[:-1]), columns // 2), f32)
        return lambda norm, v, given: rope(spelling, v, jnp.sin(tables(given)), tables(given))

    steps = [*(draw.elementwise() for _ in range(pick(0, 1, 2))), normalize(), draw.elementwise()]
    steps += [draw.elementwise() for _ in range(pick(0, 0, 1))]
    steps += [normalize()] if rng.random() < 0.3 else []
    steps += [rotate()] if width % 8 == 0 and rng.random() < 0.4 else []
    return draw.finish(x, steps, has_maximum=int(rng.random() < 0.15))


def random_slab_region(seed, max_elements=6000):
    """One around batch, group or instance norm, in either layout."""
    draw = Draw(seed)
    rng, pick = draw.rng, draw.pick
    kind, samples = pick("batch", "batch", "group", "instance"), pick(1, 2, 3, 8)
    channels, groups = pick((1, 1), (3, 1), (8, 2), (12, 4), (30, 6), (64, 8), (67, 1), (320, 2))
    count = max(4, max_elements // (channels * samples))
    length = int(rng.integers(max(2, count // 8), count + 1))
    positions = pick((length,), (-(-length // 8), 8), (-(-length // 4), 4), (-(-length // 7), 7))
    axis = pick(-1, -1, 1)

    def shape_of(samples, positions, channels):
        return (samples, *positions, channels) if axis == -1 else (samples, channels, *positions)

    ones = [1] * len(positions)
    smaller = [
        (1, ones, channels),
        (samples, ones, channels),
        (samples, ones, 1),
        (samples, positions, 1),
    ]
    x = draw.start(shape_of(samples, positions, channels), [shape_of(*own) for own in smaller])
    options = {"axis": axis, "groups": groups if kind == "group" else None}
    steps = [draw.elementwise() for _ in range(pick(0, 1, 2))]
    steps += [draw.normalize(kind, channels, masked=rng.random() < 0.25, **options)]
    steps += [draw.elementwise() for _ in range(pick(1, 1, 2))]
    steps += [
        lambda norm, v, given, own=own: own(v)
        for own in pick([], [], [jax.nn.relu], [jax.nn.leaky_relu])
    ]
    return draw.finish(x, steps, has_maximum=0)
