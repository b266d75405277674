"""Where a rounding, an overflow or a NaN decides something, the user's code has the last word."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles.as_written import accelerated
from oracles.batch import assert_close, bf16, f16, f32
from oracles.step_by_step import by_hand, check

import jax_norm

pytestmark = pytest.mark.usefixtures("platform")

RNG = np.random.default_rng(0)
X, R = RNG.normal(size=(2, 4, 32, 64)).astype(f32)
S, B = RNG.normal(size=(2, 64)).astype(f32)

rms, layer, batch = (functools.partial(by_hand, kind) for kind in ("rms", "layer", "batch"))
both_skeletons = pytest.mark.parametrize("norm", [rms, batch], ids=["row", "slab"])


def with_values(array, index, value):
    array = array.copy()
    array[index] = value
    return array


GUARDS = {
    "nan_to_num": jnp.nan_to_num,
    "isinf": lambda v: jnp.where(jnp.isinf(v), 0, v),
    "isfinite": lambda v: jnp.where(jnp.isfinite(v), v, 1),
    "after a further step": lambda v: jnp.where(jnp.isfinite(v / 4), v / 4, 1),
    "after a cast": lambda v: jnp.nan_to_num(v.astype(f32), posinf=0).astype(f16),
    "clip": lambda v: jnp.clip(v / 1024, -100, 100),
}


@both_skeletons
@pytest.mark.parametrize("guard", GUARDS)
def test_a_guard_sees_a_float16_overflow(norm, guard):
    x, r = (with_values(array.astype(f16), (0, 0, 0), 4e4) for array in (X, R))
    values, _ = check(lambda x, r: norm(GUARDS[guard](x + r)), x, r, tolerance=1e-2)
    assert values == 1


def test_a_guard_after_a_norm_sees_a_float16_overflow():
    def function(x, s):
        return jnp.nan_to_num(jax_norm.layer_norm(x, s) * 4e4, posinf=0, neginf=0) / 4e4

    check(function, X.astype(f16), S, outliers=1e-3, gradients=False)


SENTINELS = {
    "traced": lambda x, missing: x == missing.astype(bf16),
    "rounded twice": lambda x, missing: x == missing.astype(f16).astype(bf16),
    "an integer in a jit": lambda x, _: jax.jit(lambda x, n: x == n)(x, -9999),
    "a float in a jit": lambda x, _: jax.jit(lambda x, n: x == n)(x, -9999.0),
    "for each channel": lambda x, missing: x == (missing + 0 * S).astype(bf16),
}


@both_skeletons
@pytest.mark.parametrize("name", SENTINELS)
def test_a_small_operand_is_rounded_at_its_cast(norm, name):
    def function(x, missing):
        return norm(jnp.where(SENTINELS[name](x, missing), 0, x))

    check(function, with_values(X, (..., slice(0, 32, 3), 5), -9999).astype(bf16), f32(-9999))


def test_a_weakly_typed_operand_is_rounded():
    def function(x, missing):
        return rms(jnp.where(x == missing, 0, x))

    x = jnp.asarray(with_values(X, (..., 5), -9999), bf16)
    assert_close(jax.jit(accelerated(function))(x, -9999.0), function(x, -9999.0), 1e-2)


def straight_through(function):
    own = jax.custom_jvp(function)
    own.defjvp(lambda primals, tangents: (own(*primals), tangents[0]))
    return own


DECISIONS = {
    "floor": lambda v: jnp.floor(v * 100),
    "fraction": lambda v: v * 100 - jnp.floor(v * 100),
    "round": lambda v: jnp.round(v * 7 + 0.3),
    "equal": lambda v: jnp.where(v * 3 + 100 == 100, 50, v),
    "sign": lambda v: jnp.sign(jnp.abs(v + 64) - 64),  # Without `abs`, XLA cancels the constants.
    "to bool": lambda v: (v + 300 - 300).astype(bool).astype(v.dtype),
    "in a custom_jvp": straight_through(lambda v: jnp.round(v * 100) % 2 + jnp.floor(v * 90)),
    "only in a custom_jvp": straight_through(lambda v: jnp.floor(v * 100) - jnp.floor(v * 99)),
    "the edge of a domain": lambda v: jnp.sqrt(1 - (jnp.sign(v) * (1 + jnp.abs(v) / 4096))) + v,
}


@both_skeletons
@pytest.mark.parametrize("name", DECISIONS)
@pytest.mark.arithmetic
def test_all_that_leads_to_a_decision_is_rounded(norm, name):
    def function(x, r):
        return norm(DECISIONS[name](x * r))

    check(function, X.astype(bf16), R.astype(bf16), gradients="domain" not in name)


def own_norm(kind):
    if kind == "batch":
        return lambda *arrays: jax_norm.batch_norm(*arrays)[0]
    if kind == "group":
        return functools.partial(jax_norm.group_norm, num_groups=4)
    return getattr(jax_norm, f"{kind}_norm")


@pytest.mark.parametrize("dtype", [bf16, f16])
@pytest.mark.parametrize("kind", ["layer", "batch", "group"])
@pytest.mark.parametrize(
    "make", [own_norm, lambda k: functools.partial(by_hand, k)], ids=["own", "found"]
)
@pytest.mark.arithmetic
def test_a_cast_there_and_back_stays(make, kind, dtype):
    def rounded(array):
        return array.astype(dtype).astype(f32)

    def run(function):
        # With excess precision, XLA drops such casts itself, where no kernel has taken them.
        options = {"xla_allow_excess_precision": False}
        return np.asarray(jax.jit(jax_norm.accelerate(function), compiler_options=options)(X, S, B))

    norm = make(kind)
    for before in (
        lambda x, s, b: norm(rounded(x), s, b),
        lambda x, s, b: norm(x, rounded(s), rounded(b)),
    ):
        assert_close(run(before), before(X, S, B), 1e-5)
    for after in (
        lambda x, s, b: rounded(norm(x, s, b)),
        lambda x, s, b: rounded(norm(x)) * 2,
        lambda x, s, b: norm(x.astype(dtype), s, b).astype(f32),
    ):
        y = run(after)
        np.testing.assert_array_equal(y, rounded(y))
        assert np.mean(y != after(X, S, B)) < 0.01


def test_a_cast_inside_a_norm_stays():
    def function(x):
        factor = jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5)
        return x * factor.astype(bf16).astype(f32)

    (row,) = jax_norm.explain(function, X).rows
    assert row.path == "JAX" and "a cast rounds" in row.reason


def test_a_comparison_of_rounded_statistics_stays_with_xla():
    def function(x):
        q = jnp.sum(x * x, -1, keepdims=True)
        return x * jnp.where(jnp.isfinite(q), jax.lax.rsqrt(q + 1), 0.5)

    assert [row.path for row in jax_norm.explain(function, X).rows] == ["kernel"]
    check(function, with_values(X, (0, 0), 200).astype(f16), has_kernel=False, gradients=False)


def squares(x):
    return jnp.sum(x * x, -1, keepdims=True)


ZERO_ROWS = {
    "where above 0": lambda x, q: x / (jnp.sqrt(jnp.where(q > 0, q, 0)) + 1e-6),
    "where up to 0": lambda x, q: x / (jnp.sqrt(jnp.where(q <= 0, 0, q)) + 1e-6),
    "two wheres": lambda x, q: x / (jnp.where(q == 0, 0, jnp.sqrt(jnp.where(q == 0, 1, q))) + 1e-6),
    **{
        f"epsilon {eps:.0e}": lambda x, q, eps=eps: x / jnp.sqrt(q + eps)
        for eps in (1e-24, 1e-30, float(np.finfo(f32).tiny))
    },
    "a mean and a tiny epsilon": lambda x, q: jnp.tanh(x / jnp.sqrt(q / 64 + 1e-30)),
}


@pytest.mark.parametrize("name", ZERO_ROWS)
def test_a_row_of_zeros(name):
    x = with_values(X, (0, 0), 0)
    assert check(lambda x: ZERO_ROWS[name](x, squares(x)), x) == (1, 1)


def test_a_where_stops_a_nan_in_the_statistics():
    def function(x):
        return x * jax.lax.rsqrt(jnp.where(squares(x) >= 0, squares(x), 0) + 1)

    values, _ = check(function, with_values(X, (0, 0, 0), np.nan), has_kernel=False)
    assert values > 0.999


@pytest.mark.parametrize("activation", [lambda y: y, jnp.tanh], ids=["built", "generated"])
@pytest.mark.parametrize("axes", [-1, (0, 1), 1], ids=["layer", "batch", "instance"])
def test_a_tiny_epsilon_and_a_variance_of_zero(axes, activation):
    def function(x):
        centered = x - x.mean(axes, keepdims=True)
        return activation(
            centered / jnp.sqrt(jnp.square(centered).mean(axes, keepdims=True) + 1e-30)
        )

    assert check(function, with_values(with_values(X, (0, 0), 0), (..., 0), 0)) == (1, 1)


FACTORS = {
    "a temperature of 0": (lambda n, x, t: jax.nn.sigmoid((n(x) - 0.5) / t), X, 0.0),
    "an infinite gain": (lambda n, x, g: jnp.tanh((n(x) + 1) * g), X, np.inf),
    "a huge gain": (lambda n, x, g: jnp.tanh((n(x, S, B) + 1) * g), X / 100, 1e37),
    "a huge scale": (lambda n, x, g: n(x, g), X / 100, 1e37),
    "a huge scale and ReLU": (lambda n, x, g: jax.nn.relu(n(x, g)), X / 100, 1e37),
    "a tiny scale": (lambda n, x, g: n(x, g), X * 1e15, 1e-30),
    "two scales": (lambda n, x, g: jnp.tanh(n(x) * g * g), with_values(X * 0, (0, 0, 0), 1), 1e25),
    "a traced factor before": (lambda n, x, t: n(x * t, epsilon=1), X * 1e20, 1e-20),
    "a constant factor before": (lambda n, x, _: n(x * 1e-20), X * 1e20, 0.0),
    "a huge factor before": (lambda n, x, t: n(x * t, epsilon=1), X * 1e-25, 1e25),
    "squares that overflow": (lambda n, x, _: n(x, S, B), X * 1e30, 0.0),
}


@pytest.mark.parametrize("kind", ["layer", "batch", "group"])
@pytest.mark.parametrize("name", FACTORS)
def test_factors_stay_where_they_are(kind, name):
    function, x, factor = FACTORS[name]
    norm = functools.partial(by_hand, kind)
    values, _ = check(functools.partial(function, norm), x, np.full(64, factor, f32))
    assert values == 1


@pytest.mark.parametrize("kind", ["batch", "instance", "layer"])
def test_a_product_with_a_large_mean_is_rounded_once(kind):
    check(lambda x, s: by_hand(kind, x * s), X + 3e3, S, tolerance=3e-3, gradients=False)


def test_a_constant_stays_inside_the_squares():
    def function(x):
        centered = x - x.mean(-1, keepdims=True)
        variance = jnp.square(centered * 1e-20).mean(-1, keepdims=True)
        return centered * 1e-20 * jax.lax.rsqrt(variance + 1e-5)

    assert check(function, X * 1e20, has_kernel=False) == (1, 1)


@pytest.mark.parametrize("kind", ["batch", "group", "instance"])
def test_the_nan_gate_of_a_masked_sample_reaches_no_gradient(kind):
    def function(x, bias, gate, keep):
        return jnp.where(keep, by_hand(kind, x, S, bias), 0) * gate

    gate, keep = np.array([np.nan, 1, 2, 3], f32), np.array([False, True, True, True])
    _, gradients = check(function, X, B, gate.reshape(4, 1, 1), keep.reshape(4, 1, 1))
    assert gradients == 1


@both_skeletons
@pytest.mark.parametrize("shape", [(64,), (4, 32, 1), X.shape], ids=["channels", "rows", "whole"])
@pytest.mark.parametrize(("factor", "divisor"), [(3e37, 1e38), (1e-37, 2e-39)])
def test_a_quotient_at_the_ends_of_the_range(platform, norm, shape, factor, divisor):
    if platform == "cpu" and divisor < 1e-38:
        pytest.skip("XLA's CPU code takes subnormal numbers for 0")
    d = (divisor * RNG.uniform(1, 2, shape)).astype(bf16)
    values, _ = check(lambda x, d: norm(x) * factor / d, X.astype(bf16), d, gradients=False)
    assert values == 1
