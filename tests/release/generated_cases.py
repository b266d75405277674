"""The programs that 0.2.0 saved with `jax.export`. Most have generated kernels.

Each is a function for `oracles.region.check`, and the shapes and dtypes of its arrays. The saved
files fix all of that, so a case must never change.
"""

import lzma
import pathlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from oracles.batch import bf16, f16, f32
from oracles.region import cast, rope, turn_halves, turn_neighbours

FOLDER = pathlib.Path(__file__).parent / "programs" / "0.2.0"


class Case(NamedTuple):
    function: object
    types: list
    handler: str  # What runs it, without "jax_norm_".

    def draw(self):
        rng = np.random.default_rng(0)
        drawn = [(rng.standard_normal(shape), dtype) for shape, dtype in self.types]
        return [a > -1 if dtype is bool else a.astype(dtype) for a, dtype in drawn]


def load(name):
    data = lzma.decompress((FOLDER / f"{name}.jaxexport.xz").read_bytes())
    return jax.export.deserialize(bytearray(data))


def gated(norm, x, r, gate, scale, bias):
    total = cast(r, f32) + gate * cast(x, f32)
    return cast(jax.nn.gelu(norm("layer", total, scale, bias)), x.dtype), cast(total, x.dtype)


def gated_rows(shape, dtype):
    smaller = [(*shape[:-1], 1), shape[-1:], shape[-1:]]
    return Case(gated, [(shape, dtype)] * 2 + [(own, f32) for own in smaller], "row_region")


def two_norms(norm, x, first, second, shift):
    y = norm("layer", jnp.tanh(norm("rms", cast(x, f32), first)), second) + shift
    return cast(y, x.dtype), jax.lax.stop_gradient(y.max())


def two_norms_of(shape):
    smaller = [shape[-1:], shape[-1:], (shape[0], 1, shape[-1])]
    return Case(two_norms, [(shape, bf16)] + [(own, f32) for own in smaller], "row_region")


def with_rope(spelling, columns):
    def function(norm, x, scale, sines, cosines):
        tables = jax.lax.stop_gradient((sines, cosines))
        return cast(rope(spelling, norm("rms", cast(x, f32), scale), *tables), x.dtype)

    tables = [((24, 1, columns // 2), f32)] * 2
    return Case(function, [((2, 24, 4, 64), bf16), ((64,), f32), *tables], "row_region")


def masked(kind, shape, mask_shape, handler, **options):
    def function(norm, x, mask, scale, bias):
        return norm(kind, x, scale, bias, mask=mask, **options)

    return Case(function, [(shape, f32), (mask_shape, bool), *[(shape[-1:], f32)] * 2], handler)


def slab(kind, shape, dtype, activation, other_shape=None, axis=-1, **options):
    """The activation of a norm plus another array."""

    def function(norm, x, other, scale, bias):
        y, *moments = jax.tree.leaves(norm(kind, cast(x, f32), scale, bias, axis=axis, **options))
        return cast(activation(y + cast(other, f32)), x.dtype), *moments

    types = [(shape, dtype), (other_shape or shape, dtype), *[((shape[axis],), f32)] * 2]
    return Case(function, types, "slab_region")


CASES = {
    "row": gated_rows((40, 50, 96), bf16),
    "row_on_a_cluster": gated_rows((5, 12_000), bf16),
    "row_streamed": two_norms_of((2, 2, 140_000)),
    "row_ragged": gated_rows((37, 1001), f16),
    "row_two_norms": two_norms_of((3, 70, 256)),
    "row_masked": masked("layer", (60, 200), (60, 200), "row_region"),
    "row_rope_of_halves": with_rope(turn_halves, 64),
    "row_rope_of_some_neighbours": with_rope(turn_neighbours, 32),
    "slab_bits": slab("batch", (8, 1000, 64), bf16, jax.nn.relu6),
    "slab_copies": slab("batch", (2, 4000, 3), f32, jnp.tanh),
    "slab_groups_and_positions": slab("group", (3, 400, 48), f16, jnp.tanh, (400, 48), groups=6),
    "slab_masked": masked("batch", (4, 900, 32), (4, 900, 1), "slab_region"),
    "slab_ragged_planes": slab("instance", (3, 12, 1001), bf16, jax.nn.gelu, axis=1),
    "slab_split": slab("batch", (4, 600, 32), bf16, jnp.tanh, (4, 1, 32)),
    "group_as_rows": Case(
        lambda norm, x, scale, bias: norm("group", x, scale, bias, groups=1),
        [((16384, 4, 16), f32), *[((16,), f32)] * 2],
        "row_forward",
    ),
}
