"""A row kernel follows a transpose of the last axis, through shared memory."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import as_written
from oracles.batch import bf16, f32
from oracles.region import cast, check, fused, turn_neighbours
from support.devices import pretending
from support.moves import draw, lowered, moved_in, normalized

import jax_norm

FIRST, LAST, S = (2, 64, 40), (2, 40, 64), (64,)


def before(norm, x, scale):
    return normalized(norm, "layer", x.mT, scale)


def after(norm, x, scale):
    return normalized(norm, "rms", x, scale).mT


def both(norm, x, scale):
    return normalized(norm, "layer", x.mT, scale).mT


def with_a_stream(norm, x, branch, scale):
    total = x + branch.mT
    return norm("layer", total, scale).mT, total


def of_a_slice(norm, x, scale):
    return jnp.pad(before(norm, x[..., 8:], scale).mT, [(0, 0), (0, 0), (0, 8)])


def modulated(norm, x, scale):
    return (norm("layer", x) * scale[:, None]).mT


def with_rope(norm, x, angles):
    return turn_neighbours(norm("rms", x.mT), jnp.sin(angles), jnp.cos(angles))


CASES = {
    "before": (before, [FIRST, S], (1, 0)),
    "after": (after, [LAST, S], (0, 1)),
    "both": (both, [FIRST, S], (1, 1)),
    "a residual stream": (with_a_stream, [LAST, FIRST, S], (1, 1)),
    "a slice and a pad": (of_a_slice, [(2, 64, 48), S], (1, 1)),
    "a scale for each sample": (modulated, [(2, 72, 64), (2, 64)], (0, 1)),
    "RoPE": (with_rope, [FIRST, (40, 32)], (1, 0)),
    "rows that are no whole bands": (after, [(2, 36, 64), S], (0, 0)),
    "too wide": (after, [(1, 32, 1040), (1040,)], (0, 0)),
}


@pytest.mark.parametrize("name", CASES)
def test_values(path, name):
    function, shapes, expected = CASES[name]
    arrays = draw(*shapes)
    assert moved_in(fused(function), *arrays) == [expected]
    check(function, *arrays, implementation=path)


@pytest.mark.parametrize("name", [*CASES][:4])
def test_xla_is_left_no_copy(name):
    function, shapes, _ = CASES[name]
    arrays = draw(*shapes, dtype=bf16)
    assert lowered(function, *arrays, compiles=name == "both") == (2, set())


def test_a_kernel_with_no_tile_leaves_the_transpose_to_xla():
    def scaled_by_head(norm, x, scale):
        return (norm("layer", x) * scale).mT

    kernels, left = lowered(scaled_by_head, *draw((80, 32, 64), (32, 64)), compiles=False)
    assert kernels == 2 and "transpose" in left


def by_hand(x, scale):
    y = (x - x.mean(1, keepdims=True)) * jax.lax.rsqrt(x.var(1, keepdims=True) + 1e-5)
    return y * scale.reshape(-1, *[1] * (x.ndim - 2))


@pytest.mark.parametrize("shape", [(2, 48, 4, 16), (3, 24, 64)])
def test_a_norm_over_another_axis(platform, shape):
    arrays = draw(shape, shape[1:2])
    assert moved_in(jax_norm.accelerate(by_hand), *arrays) == [(1, 1)]
    as_written.check(by_hand, *arrays)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_our_own_norm_over_another_axis(backend):
    ours = jax_norm.fuse(lambda x, scale: jax_norm.layer_norm(x, scale, axis=1))
    arrays = draw((2, 48, 4, 16), (48,))
    assert moved_in(ours, *arrays) == [(1, 1)]
    check(lambda _, *arrays: by_hand(*arrays), *arrays, program=ours)
    text = jax.jit(jax.grad(lambda *arrays: ours(*arrays).sum())).lower(*arrays).as_text()
    assert text.count("@jax_norm_row_region") == 2 * (backend == "gpu")


def test_a_softmax(platform):
    def weights(x):
        return jax.nn.softmax(x.mT).mT

    assert moved_in(jax_norm.accelerate(weights), *draw(FIRST)) == [(1, 1)]
    as_written.check(weights, *draw(FIRST))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [bf16, f32])
@pytest.mark.parametrize(
    "width",
    [
        *(4, 20, 36, 96, 128, 200, 384, 512, 1000, 1024),
        *(pytest.param(width, marks=pytest.mark.sanitize) for width in (72, 768)),
    ],
)
def test_every_tile(width, dtype):
    def function(norm, x, scale):
        return cast(norm("layer", cast(x.mT, f32), scale), x.dtype).mT

    arrays = draw((5, width, 264), (width,), dtype=dtype)
    assert moved_in(fused(function), *arrays) == [(1, 1)]
    for device in (None, (2, 99)):
        with pretending(*device) if device else contextlib.nullcontext():
            check(function, *arrays, implementation="cuda", tolerance=1e-4)


@pytest.mark.gpu
def test_an_array_that_starts_anywhere():
    def function(norm, like, parent, scale):
        x = jax.lax.dynamic_slice(parent, [jnp.argmax(like) % 1 + 1], [like.size])
        return both(norm, x.reshape(like.shape), scale)

    x, scale = draw(FIRST, S, dtype=bf16)
    parent = np.pad(x.astype(f32).ravel(), 1).astype(bf16)
    check(function, x, parent, scale, implementation="cuda", tolerance=1e-4)
