"""A region reads and writes the parts of its arrays, and its results stay the same."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import as_written
from oracles.batch import bf16, f32
from oracles.region import check, fused
from oracles.step_by_step import by_hand
from support.devices import pretending
from support.moves import KINDS, draw, lowered, lowered_text, moved_in, normalized, random_moves

X, WIDE, S = (2, 6, 10, 64), (2, 6, 10, 128), (64,)
END = (0, 0), (0, 1), (0, 1), (0, 0)
BOTH_ENDS = (0, 0), (2, 1), (0, 0), (0, 0)
UNDER_THE_SANITIZER = pytest.mark.gpu, pytest.mark.sanitize


def beside(before=lambda x: x, after=lambda y: y, kind="group"):
    return lambda norm, *arrays: after(normalized(norm, kind, before(*arrays[:-1]), arrays[-1]))


def joined(*parts):
    return jnp.concatenate(parts, -1)


TAKEN = {
    "concatenate": (joined, lambda y: y, [X, (*X[:3], 32), (96,)]),
    "heads first": (lambda x: x, lambda y: y.swapaxes(1, 2), [X, S]),
    "pad": (lambda x: x, lambda y: jnp.pad(y, END), [X, S]),
    "a pad before": (lambda x: jnp.pad(x, END), lambda y: y, [X, S]),
    "a crop and a split": (lambda x: x[:, 1:], lambda y: jnp.split(y, 2, -1), [X, S]),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", TAKEN)
def test_each_norm(path, name, kind):
    *moves, shapes = TAKEN[name]
    check(beside(*moves, kind), *draw(*shapes, dtype=bf16), implementation=path)


@pytest.mark.parametrize("kind", ["layer", "group"])
@pytest.mark.parametrize("name", TAKEN)
def test_xla_is_left_no_copy(name, kind):
    *moves, shapes = TAKEN[name]
    assert lowered(beside(*moves, kind), *draw(*shapes, dtype=bf16)) == (2, set())


def packed(norm, qkv, scale):
    q, k, v = qkv.reshape(2, 6, 3, -1, 64).transpose(2, 0, 3, 1, 4)
    return normalized(norm, "rms", q, scale), normalized(norm, "rms", k, scale), 2 * v


def overlapping(norm, x, scale):
    return [normalized(norm, "layer", x[..., start : start + 64], scale) for start in (0, 32)]


def with_a_residual(norm, x, first, second, scale):
    total = x + joined(first, second)
    return norm("layer", total, scale).swapaxes(1, 2), jnp.pad(total, END)


def and_a_part(norm, x, other, scale):
    other = 2 * other
    return normalized(norm, "batch", joined(x, other), scale), other


def and_the_whole(norm, x, other, scale):
    whole = joined(x, other)
    return normalized(norm, "batch", whole, scale), whole


HALF = (*X[:3], 32)
# For each: the function, its arrays, and each region's moved operands and results.
HARD = {
    "parts of 3, 61 and 64": (
        beside(joined),
        [(*X[:3], 3), (*X[:3], 61), X, (128,)],
        [(0, 0)],
    ),
    "a group in two parts": (beside(joined), [(*X[:3], 40), (*X[:3], 56), (96,)], [(1, 0)]),
    "a slice at an odd offset": (beside(lambda x: x[..., 3:67]), [WIDE, S], [(0, 0)]),
    "a slice with a stride": (beside(lambda x: x[:, ::2]), [X, S], [(0, 0)]),
    "v goes elsewhere": (packed, [(2, 6, 768), S], [(1, 0), (1, 0)]),
    "an operand's half is dropped": (
        beside(lambda x: jnp.split(x, 2, -1)[1]),
        [WIDE, S],
        [(1, 0)],
    ),
    "a result's half is dropped": (
        beside(after=lambda y: jnp.split(y, 2, -1)[1]),
        [X, S],
        [(0, 1)],
    ),
    "one part needs no gradient": (
        beside(lambda x, other: joined(jax.lax.stop_gradient(x), other)),
        [HALF, HALF, S],
        [(1, 0)],
    ),
    "one array twice": (beside(lambda x: joined(x, x)), [HALF, S], [(1, 0)]),
    "overlapping slices": (overlapping, [WIDE, S], [(1, 0), (1, 0)]),
    "a part is a result too": (and_a_part, [HALF, HALF, S], [(1, 0)]),
    "the whole is a result too": (and_the_whole, [HALF, HALF, S], [(0, 0)]),
    "a sum that backward keeps": (with_a_residual, [X, HALF, HALF, S], [(1, 2)]),
    "stack and unstack": (
        beside(lambda *x: jnp.stack(x, 2), lambda y: jnp.unstack(y, axis=2)),
        [(2, 6, 64), (2, 6, 64), S],
        [(1, 1)],
    ),
    "a pad of ones": (beside(after=lambda y: jnp.pad(y, END, constant_values=1)), [X, S], [(0, 0)]),
    "a negative pad": (
        beside(after=lambda y: jax.lax.pad(y, 0.0, [(0, 0, 0), (-1, 1, 0), *[(0, 0, 0)] * 2])),
        [X, S],
        [(0, 0)],
    ),
    "an interior pad": (
        beside(after=lambda y: jax.lax.pad(y, 0.0, [(0, 0, 0), (0, 0, 1), *[(0, 0, 0)] * 2])),
        [X, S],
        [(0, 0)],
    ),
    "a pad at both ends before": (beside(lambda x: jnp.pad(x, BOTH_ENDS)), [X, S], [(1, 0)]),
    "padded channels before": (
        beside(lambda x: jnp.pad(x, [*[(0, 0)] * 3, (32, 0)])),
        [HALF, S],
        [(1, 0)],
    ),
    "a crop and a pad before": (beside(lambda x: jnp.pad(x[:, 2:], BOTH_ENDS)), [X, S], [(1, 0)]),
    "a pad of five parts before": (
        beside(lambda x: jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])),
        [X, S],
        [(0, 0)],
    ),
    "a pad of ones before": (
        beside(lambda x: jnp.pad(x, END, constant_values=1)),
        [X, S],
        [(0, 0)],
    ),
    "a slab's last axis moves": (beside(after=lambda y: y.swapaxes(2, 3)), [X, S], [(0, 0)]),
}


@pytest.mark.parametrize("name", HARD)
def test_hard_cases(path, name):
    function, shapes, expected = HARD[name]
    arrays = draw(*shapes)
    assert moved_in(fused(function), *arrays) == expected
    check(function, *arrays, implementation=path)


@pytest.mark.parametrize("name", HARD)
def test_hard_cases_lower_to_kernels(name):
    function, shapes, regions = HARD[name]
    assert lowered(function, *draw(*shapes), compiles=False)[0] == 2 * len(regions)


@pytest.mark.parametrize("size", [3, 7])
def test_the_pad_of_a_strided_convolution(platform, size):
    def block(x, scale, weights):
        y = jax.nn.relu6(by_hand("batch", x, scale))
        numbers = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(
            y, weights, (2, 2), "SAME", None, None, numbers, precision="highest"
        )

    arrays = draw((2, 12, 12, 8), (8,), (size, size, 8, 4))
    assert moved_in(as_written.accelerated(block), *arrays) == [(0, 1)]
    as_written.check(block, *arrays)


def test_a_softmax(platform):
    def weights(first, second):
        return jax.nn.softmax(joined(first, second)).swapaxes(1, 2)

    arrays = draw(X, HALF)
    assert moved_in(as_written.accelerated(weights), *arrays) == [(1, 1)]
    as_written.check(weights, *arrays)


@pytest.mark.arithmetic
@pytest.mark.parametrize(
    ("implementation", "seed"),
    [(None, seed) for seed in range(12)]
    + [pytest.param("cuda", seed, marks=UNDER_THE_SANITIZER) for seed in range(12)]
    + [pytest.param("cuda", seed, marks=pytest.mark.gpu) for seed in range(12, 40)],
)
def test_random_moves(implementation, seed):
    function, arrays = random_moves(seed)
    check(function, *arrays, implementation=implementation, tolerance=1e-4)


def test_most_random_moves_are_taken():
    cases = map(random_moves, range(40))
    assert sum(moved_in(fused(f), *arrays) != [(0, 0)] for f, arrays in cases) >= 25


def both_ways(kind):
    return beside(joined, lambda y: jnp.pad(y.swapaxes(1, 2), END), kind)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("layer", (3, 30, 40, 264)),
        ("rms", (1, 8, 9, 12_000)),
        ("batch", (3, 30, 40, 264)),
        ("group", (3, 30, 40, 96)),
    ],
)
def test_every_plan(kind, shape):
    """Small devices take several rounds, stream the wide rows, or split the slab's passes."""
    arrays = draw(shape, (*shape[:3], 56), (shape[3] + 56,), dtype=bf16)
    assert moved_in(fused(both_ways(kind)), *arrays) == [(1, 1)]
    for device in (None, (2, 99), (16, 227, False, False)):
        with pretending(*device) if device else contextlib.nullcontext():
            check(both_ways(kind), *arrays, implementation="cuda", tolerance=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["layer", "batch"])
def test_a_part_that_starts_anywhere(kind):
    def function(norm, x, parent, scale):
        other = jax.lax.dynamic_slice(parent, [jnp.argmax(x) % 1 + 1], [x.size]).reshape(x.shape)
        return both_ways(kind)(norm, x, other, scale)

    x, scale = draw((2, 12, 12, 32), S, dtype=bf16)
    parent = np.pad(x[::-1].astype(f32).ravel(), 1).astype(bf16)
    check(function, x, parent, scale, implementation="cuda", tolerance=1e-4)


def three_parts(cut):
    def function(norm, qkv, scale):
        q, k, v = cut(qkv)
        return normalized(norm, "rms", q, scale), normalized(norm, "layer", k, -scale), 2 * v

    return function


CUTS = {
    "split": lambda x: jnp.split(x, 3, -1),
    "slices": lambda x: [x[..., start : start + 64] for start in (0, 64, 128)],
    "unstack": lambda x: [*x.reshape(2, 6, 10, 3, 64).transpose(3, 0, 2, 1, 4)],
}


@pytest.mark.parametrize("name", CUTS)
def test_slices_write_one_gradient(path, name):
    function, arrays = three_parts(CUTS[name]), draw((*X[:3], 192), S, dtype=bf16)
    check(function, *arrays, implementation=path)
    assert lowered_text(function, *arrays, compiles=False).count("output_operand_alias<") == 2


def test_overlapping_slices_do_not():
    assert "output_operand_alias<" not in lowered_text(overlapping, *draw(WIDE, S), compiles=False)


@pytest.mark.parametrize("used", [(0,), (1,), (2,), (0, 2)])
def test_slices_whose_results_are_not_all_used(path, used):
    def keep(f):
        return lambda *arrays: [f(*arrays)[i] for i in used]

    check(three_parts(CUTS["split"]), *draw((*X[:3], 192), S), implementation=path, wrap=keep)
