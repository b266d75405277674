"""A slab's first pass leaves a costly value on chip for the second, and loses no accuracy."""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles.batch import bf16, f16, f32, lower_for_cuda
from oracles.region import cast, check, draw_gradients, fused, step
from support.devices import pretending

from jax_norm._backends.slab import printer
from jax_norm._primitive import upcoming
from jax_norm._runtime import compiler


def after(activation, kind="batch", axis=-1):
    def function(norm, x, scale, bias):
        y = norm(kind, x, scale, bias, axis=axis, groups=4 if kind == "group" else None)
        return activation(jax.tree.leaves(y)[0])

    return function


def before(norm, x, scale, bias):
    return norm("batch", cast(jax.nn.gelu(cast(x, f32)), x.dtype), scale, bias)[0]


def in_float32(activation):
    return lambda y: cast(activation(cast(y, f32)), y.dtype)


def draw(shape, dtype, axis=-1):
    rng = np.random.default_rng(0)
    return rng.normal(size=shape).astype(dtype), *rng.normal(size=(2, shape[axis])).astype(f32)


def carriers(function, arrays):
    """How each of forward and backward writes what it carries."""
    upcoming.start_all(None)
    ours, code = fused(function, "cuda"), mock.Mock(result=lambda: b"")
    with mock.patch.object(compiler, "start", return_value=code) as start:
        lower_for_cuda(functools.partial(step, ours), arrays, draw_gradients(ours, arrays))
    sources = sorted({call.args[0] for call in start.call_args_list}, key=lambda s: "Sums" in s)
    return ["".join(re.findall(r"if \(carries\) (?:slab::)?([\w<>]+)", s)) for s in sources]


@pytest.mark.parametrize(
    ("function", "dtype", "expected"),
    [
        (after(jax.nn.mish), bf16, ["", "CarriedVector"]),
        (after(jax.nn.mish), f32, ["", "carry<float>"]),
        (after(jax.nn.mish), f16, ["", ""]),
        (after(in_float32(jax.nn.mish)), bf16, ["", ""]),
        (after(jax.nn.leaky_relu), bf16, ["", ""]),
        (before, bf16, ["carry<bfloat16>", ""]),
    ],
    ids=["bfloat16", "float32", "float16", "exact steps", "cheap steps", "a rounded input"],
)
def test_what_is_carried(function, dtype, expected):
    assert carriers(function, draw((4, 64, 32), dtype)) == expected


# On a real GPU all tiles stay on chip, and on these devices only some.
DEVICES = [(2, 99), (7, 163)]
LAYOUTS = [((4, 3000, 64), -1), ((4, 16, 12_000), 1), ((5, 8, 10_001), 1)]


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "axis"), LAYOUTS, ids=str)
@pytest.mark.parametrize("kind", ["batch", "group"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(f32, 2e-5), (bf16, 1e-3)], ids=["f32", "bf16"])
def test_a_carried_gradient(kind, shape, axis, dtype, tolerance):
    function, arrays = after(jax.nn.gelu, kind, axis), draw(shape, dtype, axis)
    check(function, *arrays, implementation="cuda", tolerance=tolerance)
    for device in DEVICES:
        with pretending(*device):
            check(function, *arrays, implementation="cuda", tolerance=tolerance)


@pytest.mark.gpu
@pytest.mark.sanitize
def test_carrying_a_gradient_does_not_round_it():
    """One more rounding to bfloat16 would change about a quarter of the results."""
    ours, arrays = fused(after(jax.nn.mish), "cuda"), draw((4, 3000, 64), bf16)
    given = draw_gradients(ours, arrays)

    def dx():
        return np.asarray(jax.jit(functools.partial(step, ours))(arrays, given)[1][0], f32)

    with mock.patch.object(printer, "choose_carried", return_value=None):
        printer.source_of.cache_clear()
        jax.clear_caches()
        computed_twice = dx()
    printer.source_of.cache_clear()
    jax.clear_caches()
    assert 0 < np.mean(dx() != computed_twice) < 0.02


@pytest.mark.gpu
def test_a_carried_input():
    x, scale, bias = draw((4, 3000, 64), bf16)
    rounded = jax.nn.gelu(x.astype(f32)).astype(bf16)
    expected = jax.jit(fused(after(lambda y: y), "cuda"))(rounded, scale, bias)
    for device in DEVICES:
        with pretending(*device):
            actual = jax.jit(fused(before, "cuda"))(x, scale, bias)
        assert jnp.mean(actual != expected) < 0.01


def test_a_carried_input_that_is_also_a_result(path):
    def function(norm, x, other, scale, bias):
        total = jax.nn.gelu(x) + other
        return norm("batch", total, scale, bias)[0], total

    x, scale, bias = draw((4, 64, 32), bf16)
    ours, arrays = fused(function, "cuda"), (x, x[::-1], scale, bias)
    assert carriers(function, arrays)[0] == "carry<bfloat16>"
    assert "@jax_norm_slab_region" in lower_for_cuda(ours, *arrays)
    check(function, *arrays, implementation=path, tolerance=1e-2)
