"""Float64 runs on generated kernels, with float64 statistics, constants and functions."""

import contextlib
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracles import as_written, long_double
from oracles.batch import bf16, f32, lower_for_cuda
from oracles.long_double import assert_within
from oracles.random_regions import random_region, random_slab_region
from oracles.region import WRAPS, check, draw_gradients, fused, our_norm, step
from oracles.step_by_step import by_hand
from support.devices import KINDS as ROW_PLANS
from support.devices import pretending
from support.moves import KINDS, draw, moved_in, random_moves

import jax_norm
from jax_norm._region.elementwise import TABLE

f64 = np.float64


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64():
        yield


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) for shape in shapes]


def values_and_gradients(function, given, *arrays):
    y, pull_back = jax.vjp(function, *arrays)
    return y, *pull_back(given)


def check_family(implementation, kind, shape, axis=-1, groups=2, mean=0.0, tolerance=1e-13):
    x, given, scale, bias = normal(shape, shape, shape[-1:], shape[-1:])
    options = {"groups": groups} if kind == "group" else {}

    def norm(x, *parameters):
        y = our_norm(implementation)(kind, x.swapaxes(axis, -1), *parameters, axis=axis, **options)
        return jax.tree.leaves(y)[0].swapaxes(axis, -1)

    actual = jax.jit(functools.partial(values_and_gradients, norm))(given, x + mean, scale, bias)
    assert_within(
        tolerance, actual, long_double.norm(kind, x + mean, scale, bias, given, **options)
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(3, 50, 24), (3, 21, 6)], ids=str)
def test_each_family(path, kind, shape):
    check_family(path, kind, shape)


@pytest.mark.parametrize("kind", ["layer", "batch"])
def test_a_large_mean(path, kind):
    check_family(path, kind, (2, 300, 200), mean=1e6, tolerance=1e-9)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("plan", ROW_PLANS)
@pytest.mark.parametrize("odd", [0, 1], ids=["even", "odd"])
def test_every_row_plan(plan, odd):
    width, device = ROW_PLANS[plan]
    with pretending(*device):
        check_family("cuda", "layer", (2, 3 + 30_000 // width, width // 2 + odd))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "shape", "axis", "groups"),
    [
        pytest.param("batch", (8, 3000, 40), -1, 0, marks=pytest.mark.sanitize),
        ("batch", (8, 3000, 7), -1, 0),
        ("batch", (8, 3000, 40), 1, 0),
        pytest.param("batch", (8, 1001, 6), 1, 0, marks=pytest.mark.sanitize),
        ("batch", (300, 3, 50), 1, 0),
        ("instance", (4, 4000, 18), -1, 0),
        ("group", (4, 4000, 60), -1, 6),
        ("group", (4, 999, 60), 1, 4),
        ("group", (2, 500, 128), -1, 2),
        ("group", (2, 500, 66), -1, 2),
        ("group", (2, 500, 45), -1, 3),
        ("group", (2, 100, 512), 1, 2),
    ],
    ids=str,
)
def test_every_slab_plan(kind, shape, axis, groups):
    for device in (None, (2, 99), (7, 163), (16, 227, False, False)):
        with pretending(*device) if device else contextlib.nullcontext():
            check_family("cuda", kind, shape, axis, groups)


@pytest.mark.parametrize("width", [7, 200, 2501])
def test_softmax_and_cross_entropy(path, width):
    (x, given), labels = normal((2, 6, width))[0], np.arange(6) * 997 % width
    softmax = functools.partial(jax_norm.softmax, implementation=path)
    loss = functools.partial(jax_norm.cross_entropy, labels=labels, implementation=path)
    assert_within(
        1e-13, values_and_gradients(softmax, given, 4 * x), long_double.softmax(4 * x, given)
    )
    expected = long_double.cross_entropy(4 * x, labels, given[:, 0])
    assert_within(1e-13, values_and_gradients(loss, given[:, 0], 4 * x), expected)


def test_synced_batch_norm(path):
    x, given, scale, bias = normal((4, 30, 8), (4, 30, 8), (8,), (8,))

    def norm(x, scale, bias):
        groups = {"axis_name": "i", "axis_index_groups": [[0, 1, 2, 3]], "implementation": path}
        return jax.vmap(lambda x: jax_norm.batch_norm(x, scale, bias, **groups)[0], axis_name="i")(
            x
        )

    actual = jax.jit(functools.partial(values_and_gradients, norm))(given, x, scale, bias)
    assert_within(1e-13, actual, long_double.norm("batch", x, scale, bias, given))


@pytest.mark.parametrize("name", WRAPS)
@pytest.mark.parametrize("kind", ["layer", "group"])
def test_transforms(path, name, kind):
    def function(norm, x, residual, scale):
        total = x + residual
        return jax.nn.silu(norm(kind, total, scale, groups=2 if kind == "group" else None)), total

    shape = (3, 4, 8) if name == "vmap of the scale" else (2, 3, 4, 5, 8)
    arrays = normal(shape, shape, (8,))
    check(function, *arrays, implementation=path, wrap=WRAPS[name], tolerance=1e-12)


def test_dropout_and_mixed_dtypes(path):
    x, residual, scale = normal((40, 37), (40, 37), (37,))
    arrays = x, residual.astype(f32), scale.astype(bf16)

    def norm(implementation, *arrays):
        options = {"dropout_rate": 0.2, "dropout_key": jax.random.key(0), "dtype": f32}
        return jax_norm.add_layer_norm(*arrays, **options, implementation=implementation)

    given = draw_gradients(functools.partial(norm, "xla"), arrays)
    actual, expected = (step(functools.partial(norm, i), arrays, given) for i in (path, "xla"))
    for own, other in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert own.dtype == other.dtype
        tolerance = 1e-13 + float(jnp.finfo(own.dtype).eps)
        np.testing.assert_allclose(own.astype(f64), other.astype(f64), tolerance, 1e-13)


@pytest.mark.parametrize(
    ("implementation", "seed"),
    [(None, seed) for seed in range(2)]
    + [pytest.param("cuda", seed, marks=pytest.mark.gpu) for seed in range(24)],
)
@pytest.mark.parametrize("random", [random_region, random_slab_region, random_moves])
def test_random_regions(implementation, random, seed):
    function, arrays = random(seed)
    arrays = [a if a.dtype == bool else a.astype(f64) * (1 + 1e-9) for a in arrays]
    check(function, *arrays, implementation=implementation, tolerance=1e-12)


def test_every_function_of_the_table(path):
    names = [name for name, row in TABLE.items() if "{1}" not in row.code and not row.param]
    functions = [TABLE[name].function for name in names if name not in ("not", "acosh")]

    def function(norm, x):
        y = jax.nn.sigmoid(norm("rms", x))
        return sum(f(y).astype(f64) for f in functions) + jnp.arccosh(2 + y**y)

    (x,) = normal((8, 16))
    assert [e.primitive.name for e in jax.make_jaxpr(fused(function))(x).eqns] == ["jax_norm"]
    check(function, x, implementation=path, tolerance=1e-13)


@pytest.mark.parametrize(
    "move",
    [lambda y: nn.max_pool(y, (3, 3), (2, 2)), lambda y: y.mean((1, 2))],
    ids=["max", "mean"],
)
def test_pooling(path, move):
    def function(norm, x):
        return move(norm("instance", x) + x)

    check(function, *normal((2, 7, 9, 8)), implementation=path, tolerance=1e-13)


def test_a_turned_array(path):
    def function(norm, x):
        return norm("layer", x.mT).mT

    assert moved_in(fused(function), *normal((2, 36, 40))) == [(1, 1)]
    check(function, *normal((2, 36, 40)), implementation=path, tolerance=1e-13)


def loss(x, _):
    return optax.softmax_cross_entropy_with_integer_labels(0.1 * x, jnp.full(x.shape[:-1], 3))


FOUND = {
    **{f"{kind}_norm": functools.partial(by_hand, kind) for kind in ("layer", "rms", "batch")},
    "group_norm": lambda x, s: nn.GroupNorm(4, use_bias=False).apply({"params": {"scale": s}}, x),
    "softmax": lambda x, scale: jax.nn.softmax(x * scale),
    "cross_entropy": loss,
}


@pytest.mark.parametrize("name", FOUND)
def test_accelerate_finds_it(platform, name):
    def function(x, scale):
        return jax.nn.gelu(FOUND[name](x, scale))

    arrays = normal((3, 10, 24), (24,))
    (row,) = jax_norm.explain(function, *arrays).rows
    assert (row.norm, row.dtype, row.path) == (name, "float64", "kernel")
    as_written.check(function, *arrays, tolerance=1e-13)


def test_a_constant_within_a_float32s_rounding_of_one_is_kept():
    def function(x):
        return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-5) * (1 + 1e-9)

    assert as_written.found_in(function, *normal((4, 24))) == ["rms_norm"]
    as_written.check(function, *normal((4, 24)), tolerance=1e-14)


def test_float32_norms_stay_float32():
    def function(x, gain):
        y = by_hand("layer", x, gain.astype(f32))
        return jnp.where(y > 0, y, 0.1).astype(f64) * gain

    x, gain = draw((2048, 64))[0], normal((64,))[0]
    (row,) = jax_norm.explain(function, x, gain).rows
    assert (row.dtype, row.path, row.ends_at) == ("float32", "kernel", ("cast",))
    assert "is_double = false" in lower_for_cuda(jax_norm.accelerate(function), x, gain)


@pytest.mark.parametrize("kind", ["layer", "batch"])
def test_it_compiles(kind):
    def function(x, mask, scale):
        y = our_norm("cuda")(kind, x, scale, mask=mask, activation=jax.nn.gelu)
        return jax.tree.leaves(y)[0].sum()

    x, scale = normal((64, 50, 25), (25,))
    text = lower_for_cuda(jax.grad(function, (0, 2)), x, x > 0, scale)
    assert text.count("is_double = true") == 2
