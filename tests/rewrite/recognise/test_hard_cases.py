"""Faults that users have reported against other fusing compilers, on norms written by hand."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from oracles.as_written import accelerated, check, found_in, kernels_of, run
from oracles.batch import assert_close, f32
from support.regions import is_generated

import jax_norm

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(f32)


def mean(x, axes=-1):
    return x.mean(axes, keepdims=True)


def rms(x, epsilon=1e-6):
    return x * lax.rsqrt(mean(x * x) + epsilon)


def layer(x, axes=-1):
    return (x - mean(x, axes)) * lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)


def batch(x):
    return layer(x, tuple(range(x.ndim - 1)))


def group(x):
    return layer(x.reshape(x.shape[0], -1, 2, x.shape[-1] // 2), (1, 3)).reshape(x.shape)


OTHER_AXES = {
    "no keepdims": lambda x: (x - x.mean(-1)) * lax.rsqrt(x.var(-1) + 1e-5),
    "only the mean": lambda x: (x - x.mean(-1)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5),
    "mean and variance": lambda x: (x - mean(x, 0)) * lax.rsqrt(x.var(1, keepdims=True) + 1e-5),
    "transposed x": lambda x: x.T * lax.rsqrt(mean(x * x) + 1e-5),
    "x times its transpose": lambda x: x * lax.rsqrt(mean(x * x.T) ** 2 + 1e-5),
    "strided groups": lambda x: layer(x.reshape(2, 16, 8, 4), (1, 2)).reshape(x.shape),
    "tiled statistics": lambda x: x * jnp.tile(lax.rsqrt((x * x).reshape(32, 4, 8).mean(-1)), 8),
    "reshaped statistics": lambda x: x.reshape(16, 64) * lax.rsqrt(mean(x * x))[::2],
}


@pytest.mark.parametrize("name", OTHER_AXES)
def test_a_statistic_that_comes_back_along_another_axis(platform, name):
    check(OTHER_AXES[name], normal(32, 32))


EPSILONS = {
    "on the sum": lambda x: x * lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6),
    "outside the root": lambda x: x / (jnp.sqrt(mean(x * x)) + 1e-5),
    "a floor": lambda x: x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-3),
    "on an n-1 variance": lambda x: (x - mean(x)) / jnp.sqrt(x.var(-1, None, None, 1, True) + 1e-6),
    "on an n-1 deviation": lambda x: (x - mean(x)) / (x.std(-1, ddof=1, keepdims=True) + 1e-5),
    "on each square": lambda x: x * lax.rsqrt(mean(x * x + 1e-6)),
    "by einsum": lambda x: (
        x * lax.rsqrt(jnp.einsum("ij,ij->i", x, x, precision="highest") + 1e-6)[:, None]
    ),
}


@pytest.mark.parametrize("magnitude", [1e-3, 3e-5])
@pytest.mark.parametrize("name", EPSILONS)
def test_the_place_of_epsilon(platform, name, magnitude):
    x = normal(8, 128) * f32(magnitude)
    assert found_in(EPSILONS[name], x) in (["rms_norm"], ["layer_norm"])
    check(EPSILONS[name], x)


def test_a_traced_epsilon_gets_its_gradient(platform):
    x, epsilon = normal(8, 128) * f32(1e-2), f32(1e-4)
    assert kernels_of(rms, x, epsilon) == ["row_region"] * 2
    check(rms, x, epsilon)


@pytest.mark.parametrize("axes", [-1, (0, 1)], ids=["layer", "batch"])
@pytest.mark.parametrize("name", ["total", "average", "centered", "variance", "factor"])
def test_an_inner_value_with_another_use(platform, name, axes):
    def function(x, residual, scale):
        total = x + residual
        average = mean(total, axes)
        centered = total - average
        variance = mean(centered**2, axes)
        factor = lax.rsqrt(variance + 1e-5)
        return centered * factor * scale, locals()[name]

    arrays = normal(3, 5, 16), normal(3, 5, 16), normal(16)
    is_taken = axes != -1 or name in ("total", "average", "centered")
    assert (found_in(function, *arrays) != ["near miss"]) == is_taken
    check(function, *arrays)


def test_an_output_that_the_caller_drops_is_no_use():
    @jax.jit
    def block(x):
        y = batch(x @ x.T)
        return jax.nn.relu(y), y, y.var()

    (row,) = jax_norm.explain(lambda x: block(x)[0], normal(8, 16)).rows
    assert row.fused == ("relu",)


def with_jvp(function):
    custom = jax.custom_jvp(function)
    custom.defjvp(lambda xs, ts: (function(*xs), 0.5 * jax.jvp(function, xs, ts)[1]))
    return custom


def with_vjp(function):
    custom = jax.custom_vjp(function)
    custom.defvjp(lambda x: (function(x), x), lambda x, g: jax.vjp(function, x)[1](0.5 * g))
    return custom


@pytest.mark.parametrize("part", ["mean", "square", "variance", "factor", "whole"])
@pytest.mark.parametrize(
    "change",
    [with_jvp, with_vjp, lambda f: lambda x: lax.stop_gradient(f(x))],
    ids=["jvp", "vjp", "stop_gradient"],
)
def test_a_gradient_that_is_cut_or_replaced(platform, change, part):
    def step(name, function):
        return change(lambda x: function(x)) if name == part else function

    def norm(x):
        centered = x - step("mean", mean)(x)
        variance = step("variance", mean)(step("square", jnp.square)(centered))
        return centered * step("factor", lax.rsqrt)(variance + 1e-5)

    check(lambda x, scale: step("whole", norm)(x) * scale, normal(6, 16), normal(16))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
@pytest.mark.parametrize("is_before", [True, False], ids=["before", "after"])
def test_a_gate_with_groups(platform, is_before, wrap):
    @wrap
    def function(x, gate, scale):
        x = x * jax.nn.silu(gate) if is_before else x
        y = rms(x.reshape(2, 5, 4, 48)).reshape(x.shape) * scale
        return y if is_before else y * jax.nn.silu(gate)

    x = normal(2, 5, 192) * np.repeat(f32([1, 10, 0.1, 100]), 48)
    arrays = x, normal(2, 5, 192), normal(192)
    (row,) = jax_norm.explain(function, *arrays).rows
    assert row.path == "kernel" and "silu" in row.fused
    check(function, *arrays)


@pytest.mark.parametrize("clips", [True, False])
@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_fp8_saturates_only_where_the_function_clips(platform, dtype, clips):
    limit = float(jnp.finfo(dtype).max)

    def function(x, scale):
        y = rms(x) * scale
        return (jnp.clip(y, -limit, limit) if clips else y).astype(dtype)

    x = np.sign(normal(4, 64)) * f32([[0], [1], [2], [4]])  # No value lies near a rounding tie.
    scale = np.repeat(f32([1, 3, 0.5, 4 * limit]), 16)
    assert found_in(function, x, scale) == ["rms_norm"]
    assert is_generated(accelerated(function), x, scale)  # No built kernel writes FP8.
    actual = np.asarray(jax.jit(accelerated(function))(x, scale)).astype(f32)
    with jax.default_device(jax.devices("cpu")[0]):  # On a GPU, XLA's fusion saturates regardless.
        expected = np.asarray(function(x, scale)).astype(f32)
    assert np.isfinite(expected).all() == clips
    np.testing.assert_array_equal(actual, expected)


ACTIVATIONS = {
    **{name: getattr(jax.nn, name) for name in ("softplus", "mish", "gelu", "silu", "elu")},
    "exact gelu": lambda y: jax.nn.gelu(y, approximate=False),
}


@pytest.mark.parametrize("norm", [layer, pytest.param(batch, marks=pytest.mark.arithmetic)])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_that_could_overflow(platform, name, norm):
    def function(x, scale):
        return ACTIVATIONS[name](norm(x) * scale)

    check(function, normal(8, 32), np.linspace(-200, 200, 32, dtype=f32), tolerance=1e-4)


CAPTURED = np.linspace(1, 2, 16, dtype=f32)


def variant(epsilon=1e-6, slope=0.1, captured=CAPTURED):
    return lambda x: jax.nn.leaky_relu(rms(x, epsilon) * captured, slope)


VARIANTS = [variant(), variant(epsilon=0.5), variant(slope=0.2), variant(captured=-CAPTURED)]


def test_programs_that_differ_in_one_number(platform):
    for function in VARIANTS:
        check(function, normal(4, 16))


@pytest.mark.once
def test_two_processes_lower_those_programs_alike_and_apart(tmp_path):
    """The text is the key of JAX's persistent cache. The second process reads our own cache."""
    script = f"""if True:
        import hashlib, runpy, numpy as np, jax
        from oracles.batch import lower_for_cuda
        tests = runpy.run_path({__file__!r})
        for f in [*tests["VARIANTS"], tests["EPSILONS"]["a floor"]]:
            text = lower_for_cuda(tests["accelerated"](f), np.ones((2**13, 16), "f4"))
            print(hashlib.sha256(text.encode()).hexdigest(), "jax_norm_row_region" in text)
    """
    shared = {"JAX_NORM_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script],
            env=os.environ | shared | {"PYTHONHASHSEED": seed},
            text=True,
        ).splitlines()
        for seed in "12"
    )
    assert first == second and len(set(first)) == 5 and all("True" in line for line in first)


@pytest.mark.parametrize("norm", [layer, batch, group])
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_symbolic_batch(where, norm):
    def function(x):
        return jax.nn.relu(norm(x))

    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 6, 6, 32"), f32)
    exported = jax.export.export(jax.jit(accelerated(function)), platforms=[where])(like)
    for x in (normal(1, 6, 6, 32), normal(5, 6, 6, 32)):
        assert_close(exported.call(x), function(x))


@pytest.mark.parametrize("norm", [layer, batch, group])
@pytest.mark.parametrize(
    "after",
    [jax.nn.relu, lambda y: jnp.clip(y, -1, 1), lambda y: jnp.where(y > 0, y, 0.1 * y)],
    ids=["max", "clip", "where"],
)
def test_a_nan_spoils_its_own_row_channel_or_group(platform, after, norm):
    x = normal(3, 4, 8)
    x[1, 2, 3] = np.nan
    actual, expected = (
        run(f, [x], [np.ones_like(x)])
        for f in (accelerated(lambda x: after(norm(x))), lambda x: after(norm(x)))
    )
    assert 0 < np.isnan(expected[0]).sum() < x.size
    assert_close(tuple(actual), tuple(expected))


@pytest.mark.parametrize("width", [7, 333])
@pytest.mark.parametrize("before", [jnp.exp, jnp.reciprocal, jnp.log], ids=["exp", "1 / x", "log"])
def test_nothing_outside_a_row_enters_its_sums(platform, before, width):
    def function(x, scale):
        return jnp.exp(layer(before(x)) * scale)

    arrays = np.abs(normal(5, width)) + f32(0.5), normal(width) / 4
    (row,) = jax_norm.explain(function, *arrays).rows
    assert row.path == "kernel" and row.fused[-1] == "exp"
    check(function, *arrays)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, p: rms(x) + 0 * p,
        lambda x, p: x * (lax.rsqrt(mean(x * x)) + p - p),
        lambda x, p: x * lax.rsqrt(mean(x * x) + 0 * p[0]),
    ],
)
def test_a_nan_in_a_term_that_cancels_is_kept(function):
    assert np.isnan(accelerated(function)(normal(4, 8), np.full(8, np.nan, f32))).all()


def test_a_step_in_float64_keeps_its_precision():
    def function(x):
        return x * lax.rsqrt(mean(jnp.square(x).astype(jnp.float64))).astype(f32)

    with jax.enable_x64():
        assert found_in(function, normal(4, 8)) in ([], ["near miss"])
