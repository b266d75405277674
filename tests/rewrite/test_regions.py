"""Layer and RMS norm take any element-wise neighbours, and only rounding changes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles.batch import bf16, f32
from oracles.random_regions import random_region
from oracles.region import ROPES, assert_takes_all, cast, check, check_all_taken, fused, rope
from support.regions import is_generated

import jax_norm
from jax_norm._runtime import extension

RNG = np.random.default_rng(0)
X, R = RNG.normal(size=(2, 3, 5, 4, 16)).astype(f32)
S, B = RNG.normal(size=(2, 16)).astype(f32)


@pytest.mark.arithmetic
@pytest.mark.parametrize("seed", range(24))
def test_random_regions(seed):
    function, arrays = random_region(seed)
    with jax.enable_checks():
        check(function, *arrays)


def test_random_regions_are_generated():
    cases = [random_region(seed) for seed in range(24)]
    assert sum(is_generated(fused(function), *arrays) for function, arrays in cases) >= 20


ACTIVATIONS = [
    "celu",
    "elu",
    "gelu",
    "hard_sigmoid",
    "hard_silu",
    "hard_tanh",
    "leaky_relu",
    "log_sigmoid",
    "mish",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "soft_sign",
    "softplus",
    "sparse_plus",
    "sparse_sigmoid",
    "squareplus",
    "tanh",
    "log1mexp",
]


@pytest.mark.parametrize("name", [*ACTIVATIONS, "exact gelu"])
def test_every_activation_of_jax_nn_also_where_it_overflows(path, name):
    activation = getattr(jax.nn, name, functools.partial(jax.nn.gelu, approximate=False))

    def function(norm, x, scale):
        y = norm("layer", x, scale)
        return 2 * activation(1 + jnp.abs(y) if name == "log1mexp" else y)

    scale = np.geomspace(0.1, 200, 16, dtype=f32)
    check_all_taken(function, X, scale, implementation=path, tolerance=1e-4)


@pytest.mark.parametrize(
    "shape",
    [(), (16,), (4, 16), (3, 1, 1, 16), (3, 1, 4, 16), (5, 1, 16), (3, 5, 4, 1), (3, 1, 1, 1)],
    ids=str,
)
@pytest.mark.arithmetic
def test_operands_of_every_broadcast_kind(path, shape):
    def function(norm, x, before, after, mask, scale):
        return jnp.where(mask, norm("layer", x * before, scale) * after, 0.5)

    before, after, mask = np.random.default_rng(2).uniform(0.5, 2, (3, *shape)).astype(f32)
    check_all_taken(function, X, before, after, mask > 0.8, S, implementation=path, tolerance=1e-4)


@pytest.mark.parametrize("columns", [16, 8])
@pytest.mark.parametrize("spelling", ROPES)
def test_rope(path, spelling, columns):
    def function(norm, x, scale, sines, cosines):
        return rope(spelling, norm("rms", x, scale), sines, cosines)

    tables = np.random.default_rng(2).normal(size=(2, 5, 1, columns // 2)).astype(f32)
    check_all_taken(function, X, S, *tables, implementation=path)


def two_norms(norm, x, r, s, b):
    total = r + norm("rms", x, 1 + s)
    return norm("layer", total, b, s), total


def inner_values(norm, x, r, s, b):
    total = x * jnp.tanh(r) + r
    y = norm("layer", total, s, b)
    return total, y, jax.nn.gelu(y), y * total


def gate_with_groups(norm, x, r, s, b):
    gated = (x * jax.nn.silu(r)).reshape(3, 5, 4, 4, 4)
    return norm("rms", gated).reshape(x.shape) * s * jax.nn.silu(r)


def late_operand(norm, x, r, s, b):
    y = norm("layer", x, s)
    return y * jnp.exp(jnp.cumsum(b) / 8)


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), *tangents))

TAKEN = {
    "two norms": two_norms,
    "inner values": inner_values,
    "gate with groups": gate_with_groups,
    "late operand": late_operand,
    "two axes": lambda norm, x, r, s, b: jnp.sin(norm("layer", x + r, s, axis=(2, 3)) * b),
    "siblings": lambda norm, x, r, s, b: (norm("layer", t := x + r, s), norm("rms", t, b)),
    "its own scale": lambda norm, x, r, s, b: norm("layer", t := x + r, t),
    "a cut gradient": lambda norm, x, r, s, b: jax.lax.stop_gradient(y := norm("rms", x, s)) * y,
    "a rule of the user's": lambda norm, x, r, s, b: straight_through(3 * norm("layer", x, s)),
    "a tie": lambda norm, x, r, s, b: jnp.maximum(norm("layer", x, 0 * s), 0),
    "a maximum's gradient": lambda norm, x, r, s, b: (y := norm("rms", x, s) * r, jnp.abs(y).max()),
    "no gradient at all": lambda norm, x, r, s, b: norm("rms", x, s) * (r > 0),
}


@pytest.mark.parametrize("name", TAKEN)
def test_taken(path, name):
    check_all_taken(TAKEN[name], X, R, S, B, implementation=path)


@pytest.mark.parametrize("function", [gate_with_groups, two_norms])
def test_under_checkpoint(path, function):
    check(function, X, R, S, B, implementation=path, wrap=jax.checkpoint)


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, gradient: (-gradient,))


def many_arrays(norm, x, r, s, b):
    y = norm("layer", x, s)
    for k in range(12):
        y = y * jnp.roll(r, k, -1) / 2 + jnp.roll(b, k)
    return y


def mask_used_outside(norm, x, r, s, b):
    y = 2 * norm("layer", x, s)
    return jnp.where(y > 0, y, r) + jnp.cumsum(y > 0, 0)


PARTLY_TAKEN = {
    "an unknown primitive": lambda norm, x, r, s, b: jax.lax.digamma(2 + norm("rms", x, s) ** 2),
    "a custom_vjp": lambda norm, x, r, s, b: jnp.sin(reversed_gradient(2 * norm("rms", x, s))),
    "a cycle": lambda norm, x, r, s, b: (y := 2 * norm("layer", x, s)) / (9 + y.mean(0)),
    "a half that leaves": lambda norm, x, r, s, b: (2 * norm("rms", x, s))[..., :8] * s[:8],
    "a gated linear unit": lambda norm, x, r, s, b: jax.nn.glu(2 * norm("rms", x, s)),
    "columns that are no pairs": lambda norm, x, r, s, b: jnp.concatenate(
        jnp.split(2 * norm("rms", x, s), [3], -1)[::-1], -1
    ),
    "a broadcast": lambda norm, x, r, s, b: 2 * norm("rms", x[:1], s) + r,
    "integers": lambda norm, x, r, s, b: 2 * norm("rms", x, s) + (4 * r).astype(jnp.int32),
    "a mask used outside": mask_used_outside,
    "three norms": lambda norm, x, r, s, b: norm("rms", norm("layer", 2 * norm("rms", x), s), b),
    "too many arrays": many_arrays,
}


@pytest.mark.parametrize("name", PARTLY_TAKEN)
def test_what_a_region_cannot_hold_ends_it(path, name):
    function = PARTLY_TAKEN[name]
    assert jax_norm.explain(fused(function), X, R, S, B).rows[0].fused
    check(function, X, R, S, B, implementation=path, tolerance=1e-4)


@pytest.mark.parametrize("width", [1, 5, 37, 130])
@pytest.mark.parametrize("function", [jnp.exp, jnp.reciprocal, jnp.log])
@pytest.mark.arithmetic
def test_nothing_outside_the_row_enters_a_sum(path, function, width):
    def region(norm, x, r, scale, gain):
        return norm("layer", function(x), scale, epsilon=0.1) * function(r) * gain

    rng = np.random.default_rng(2)
    x, r = rng.uniform(0.5, 2, (2, 7, width)).astype(f32)
    check(region, x, r, x[0], f32(0.7) * np.ones((), f32), implementation=path)


@pytest.mark.parametrize(
    "function",
    [
        lambda y: jnp.maximum(y, 0.5),
        lambda y: jnp.clip(y, -1, 1),
        lambda y: jnp.where(y > 0, 1, y),
        jax.nn.relu6,
    ],
)
def test_a_nan_spoils_its_row_and_no_other(path, function):
    x = X.copy()
    x[1, 2, 3, 4] = np.nan
    region = fused(lambda norm, x: (y := function(norm("layer", function(x))), y.max()), path)
    y, largest = jax.jit(region)(x)
    assert np.isnan(y[1, 2, 3]).all() and np.isnan(y).sum() == 16 and np.isnan(largest)


@pytest.mark.parametrize(
    "value", [np.nan, np.inf, -np.inf, -0.0, 1e-30, np.float32(1 / 3)], ids=str
)
def test_constants_are_exact(path, value):
    region = fused(lambda norm, x: jnp.where(norm("rms", x) > 0, value, f32(1)), path)
    expected = np.where(X > 0, f32(value), f32(1))
    assert np.asarray(jax.jit(region)(X)).tobytes() == expected.astype(f32).tobytes()


@pytest.mark.gpu
@pytest.mark.parametrize("chip", [None, 80], ids=["this GPU", "sm_80's PTX"])
@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2])
@pytest.mark.parametrize("width", [256, 255])
def test_fp8_rounds_and_overflows_as_jax_does(monkeypatch, chip, dtype, width):
    """A norm of zeros is its bias, which here has every bfloat16."""
    values = np.arange(256 * width, dtype=np.uint16).view(bf16).reshape(256, width)
    limit = float(jnp.finfo(dtype).max)

    def function(norm, x, values):
        y = norm("rms", x) + values.astype(f32)
        return y.astype(dtype), jnp.clip(y, -limit, limit).astype(dtype)

    if chip:  # Before sm_89, the conversion is done in software.
        monkeypatch.setattr(extension, "target_of", lambda _: extension.Target((chip,), True))
    results = jax.jit(fused(function, "cuda"))(np.zeros(values.shape, f32), values)
    with np.errstate(invalid="ignore", over="ignore"):
        wide = values.astype(f32)
        for actual, own in zip(results, (wide, np.clip(wide, -limit, limit)), strict=True):
            np.testing.assert_array_equal(
                np.asarray(actual).astype(f32), own.astype(dtype).astype(f32)
            )


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_fp8_with_its_maximum_and_gradients(path, dtype):
    def function(norm, x, scale, step):
        y = norm("rms", x, scale)
        return jnp.clip(y / step, -448, 448).astype(dtype), jnp.abs(y).max()

    def step(function):
        results, pull_back = jax.vjp(function, x, S, f32(0.004))
        return results, pull_back((R.astype(dtype), f32(3)))

    x = X.copy()
    x[0, 0, 0] = 0
    assert_takes_all(function, x, S, f32(0.004))
    actual = jax.jit(lambda: step(fused(function, path)))()
    expected = step(
        functools.partial(function, lambda _, *a: jax_norm.rms_norm(*a, implementation="xla"))
    )
    for own, other in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        other = np.asarray(other).astype(f32)
        np.testing.assert_allclose(
            np.asarray(own).astype(f32), other, 1e-4, 1e-5 * abs(other).max()
        )


def test_half_precision_arithmetic_only_loses_rounding(path):
    def function(norm, x, r, s):
        total = r + x * jax.nn.silu(r)
        return jax.nn.gelu(norm("layer", total, s)) / (2 + jnp.tanh(r)), cast(total, f32)

    check(function, X.astype(bf16), R.astype(bf16), S, implementation=path, tolerance=2e-2)


def test_programs_that_differ_in_one_number_do_not_share_a_kernel(path):
    for epsilon, slope, captured in [(1e-5, 0.1, S), (0.5, 0.1, S), (0.5, 0.3, S), (0.5, 0.3, B)]:

        def function(norm, x, epsilon=epsilon, slope=slope, captured=captured):
            return jax.nn.leaky_relu(norm("layer", x, epsilon=epsilon) * captured, slope)

        check(function, X, implementation=path)
