"""A batch, group or instance norm takes the pooling or the mean after it."""

import contextlib
import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracles.batch import assert_close, bf16, f32
from oracles.region import WRAPS, cast, check, draw_gradients, fused, our_norm, step
from support.devices import pretending
from support.moves import draw, lowered, normalized

import jax_norm
from jax_norm._primitive import partitioning

X, S = (2, 9, 12, 16), (16,)


def largest(window=(3, 3), strides=(2, 2), padding="SAME"):
    return lambda y: nn.max_pool(y, window, strides, padding)


def average(window=(3, 3), strides=(2, 2), padding="SAME", **options):
    return lambda y: nn.avg_pool(y, window, strides, padding, **options)


def before(pooling, kind="batch"):
    return lambda norm, x, scale: pooling(normalized(norm, kind, x, scale))


def words_of(function, *arrays):
    (row,) = jax_norm.explain(functools.partial(function, our_norm(None)), *arrays).rows
    return row.fused


TAKEN = {
    "overlapping maxima, SAME on an odd size": largest(),
    "maxima that leave positions over": largest((2, 2), padding="VALID"),
    "maxima with a stride of 1": largest(strides=(1, 1)),
    "maxima with explicit padding": largest((3, 2), (3, 1), ((1, 1), (1, 0))),
    "an average": average((2, 2), padding="VALID"),
    "an average that leaves its padding out": average(count_include_pad=False),
    "a large window": average((8, 6), (4, 6)),
    "a mean": lambda y: y.mean((1, 2)),
    "a mean, and y": lambda y: (y, y.mean((1, 2), keepdims=True)),
    "maxima, and y": lambda y: (largest(padding="VALID")(y), y),
    "maxima and a mean": lambda y: (largest()(y), y.mean((1, 2))),
}
LEFT = {
    "a stride beyond the window": largest((2, 2), (3, 3)),
    "much overlap": largest((5, 5), (1, 1)),
    "a mean over one axis": lambda y: y.mean(1),
    "a mean over the batch": lambda y: y.mean((0, 1, 2)),
    "a window across channels": lambda y: largest((1, 2), (1, 2))(y.mT).mT,
}


@pytest.mark.parametrize("name", TAKEN | LEFT)
def test_windows(path, name):
    function, arrays = before((TAKEN | LEFT)[name]), draw(X, S)
    assert (words_of(function, *arrays)[-1] != "tanh") == (name in TAKEN)
    check(function, *arrays, implementation=path)


@pytest.mark.parametrize("kind", ["batch", "group", "instance"])
@pytest.mark.parametrize("shape", [(3, 20, 8), (2, 4, 5, 6, 24)], ids=["1-D", "3-D"])
def test_each_norm_and_rank(path, kind, shape):
    pooling = largest(*[(2,) * (len(shape) - 2)] * 2)
    function, arrays = before(pooling, kind), draw(shape, shape[-1:])
    assert "max pool" in words_of(function, *arrays)
    check(function, *arrays, implementation=path)


@pytest.mark.parametrize("pooling", [largest(), lambda y: y.mean((1, 2))], ids=["max", "mean"])
def test_xla_is_left_nothing(pooling):
    assert lowered(before(pooling), *draw((2, 24, 24, 16), S, dtype=bf16)) == (2, set())


@pytest.mark.parametrize("dtype", [bf16, f32], ids=["bfloat16", "float32"])
def test_a_mean_after_a_residual_block(path, dtype):
    """ReLU's bits and the mean's gradient must agree on the size of a vector."""

    def function(norm, x, residual, scale):
        y = cast(jax.nn.relu(norm("batch", cast(x, f32), scale)[0] + residual), dtype)
        return cast(y, f32).mean((1, 2))

    arrays = draw(X, X, S, dtype=bf16)
    assert "mean" in words_of(function, *arrays) and lowered(function, *arrays)[0] == 2
    check(function, *arrays, implementation=path, tolerance=1e-2 if dtype == bf16 else 1e-4)


def test_a_recomputation_that_needs_only_the_winners():
    def function(norm, x, scale):
        return jax.checkpoint(lambda x, scale: before(largest())(norm, x, scale))(x, scale)

    assert lowered(function, *draw(X, S))[0] == 3


def residual_block(norm, x, residual, scale):
    y = cast(jax.nn.relu(norm("batch", cast(x, f32), scale)[0] + residual), x.dtype)
    return largest()(y)


@pytest.mark.parametrize("dtype", [f32, bf16])
@pytest.mark.parametrize("spoiler", [0, np.nan, -np.inf], ids=["ties", "a NaN", "-inf"])
def test_a_gradient_goes_where_select_and_scatter_sends_it(path, dtype, spoiler):
    """x has only three values, so most windows have ties. The stock pooling runs on the CPU."""

    def function(pooling, norm, x, residual, scale):
        return pooling((norm("batch", x, scale)[0].astype(f32) + residual).astype(dtype))

    x, residual = np.sign(draw(X)[0].round()).astype(f32), np.zeros(X, f32)
    x[1] = -x[0]  # Unless the mean is exact, XLA may round equal values apart on the JAX path.
    residual[0, 2:7, 3, ::2] = spoiler
    arrays = x, residual, draw(S)[0]
    ours = fused(functools.partial(function, largest()), path)
    given = [np.round(4 * g.astype(f32)).astype(dtype) for g in draw_gradients(ours, arrays)]
    actual = jax.jit(functools.partial(step, ours))(arrays, given)
    with jax.default_device(jax.devices("cpu")[0]):
        stock = functools.partial(function, largest(), our_norm("xla"))
        expected = jax.jit(functools.partial(step, stock))(arrays, given)
    pooled = (np.asarray(results[0], f32) for results, _ in (actual, expected))
    np.testing.assert_allclose(*pooled, rtol=1e-2, atol=1e-6)
    np.testing.assert_array_equal(actual[1][1], expected[1][1])


def test_with_a_residual_and_a_move(path):
    def function(norm, first, second, residual, scale):
        return residual_block(norm, jnp.concatenate([first, second], -1), residual, scale)

    arrays = draw(*[(*X[:3], n) for n in (32, 32, 64)], (64,))
    assert {"concatenate", "max pool"} <= {*words_of(function, *arrays)}
    check(function, *arrays, implementation=path)


@pytest.mark.parametrize("name", ["vmap of grad", "checkpoint", "jvp", "second derivatives"])
@pytest.mark.parametrize("pooling", [largest(), lambda y: y.mean((1, 2))], ids=["max", "mean"])
def test_transforms(path, name, pooling):
    def function(norm, x, residual, scale):
        return (pooling(normalized(norm, "batch", x + residual, scale)),)

    shape = (2, 2, 5, 4, 8)[name != "vmap of grad" :]
    check(
        function, *draw(shape, shape, (8,)), implementation=path, wrap=WRAPS[name], tolerance=1e-4
    )


@pytest.mark.parametrize("pooling", [largest(), lambda y: y.mean((1, 2))], ids=["max", "mean"])
def test_synced_over_vmap(path, pooling):
    def pooled(line, x, scale):
        def one(x):
            return pooling(jax_norm.batch_norm(x, scale, axis_name="i", implementation=path)[0])

        return jax.vmap(line(one), axis_name="i")(x)

    arrays = draw((3, *X), S)
    given = draw_gradients(functools.partial(pooled, jax_norm.fuse), arrays)
    actual, expected = (
        jax.jit(functools.partial(step, functools.partial(pooled, line)))(arrays, given)
        for line in (jax_norm.fuse, lambda f: f)
    )
    assert_close(tuple(jax.tree.leaves(actual)), tuple(jax.tree.leaves(expected)), 2e-5)


@pytest.mark.parametrize("spec", [P("a"), P(None, "a")], ids=["batch", "height"])
@pytest.mark.parametrize("pooling", [largest(), lambda y: y.mean((1, 2))], ids=["max", "mean"])
def test_sharded(spec, pooling):
    mesh = jax.make_mesh((4,), ("a",), (AxisType.Auto,), devices=jax.devices("cpu"))
    x, scale = draw((4, 8, 6, 16), S)
    with partitioning.recording() as verdicts:
        check(before(pooling), jax.device_put(x, NamedSharding(mesh, spec)), scale)
    assert verdicts and all(verdict.shard for verdict in verdicts) == (spec == P("a"))


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("kind", ["batch", "group"])
@pytest.mark.parametrize("name", ["overlapping maxima, SAME on an odd size", "a mean, and y"])
def test_every_plan(kind, name):
    """Small devices take several rounds, or split the passes."""
    for device in (None, (2, 99), (16, 227, False, False)):
        with pretending(*device) if device else contextlib.nullcontext():
            arrays = draw((5, 37, 40, 96), (96,))
            check(before(TAKEN[name], kind), *arrays, implementation="cuda", tolerance=1e-4)


@pytest.mark.parametrize(
    ("implementation", "seed"),
    [(None, seed) for seed in range(4)]
    + [pytest.param("cuda", seed, marks=pytest.mark.gpu) for seed in range(16)],
)
def test_random_windows(implementation, seed):
    rng = np.random.default_rng(seed)
    window, kind = rng.integers(2, 5, 2), ["batch", "group", "instance"][seed % 3]
    strides = [int(rng.integers(math.ceil(size / 3), size + 1)) for size in window]
    padding = [tuple(map(int, rng.integers(size // 2 + 1, size=2))) for size in window]
    pooling = (largest, average)[seed % 2](tuple(map(int, window)), tuple(strides), padding)
    shape = int(rng.integers(1, 5)), *map(int, rng.integers(4, 30, 2)), 8 * int(rng.integers(1, 9))
    arrays = draw(shape, shape[-1:])
    check(before(pooling, kind), *arrays, implementation=implementation, tolerance=1e-4)
