"""With `implementation=None`, a norm takes the path that the cost model expects to be fastest."""

import itertools
import pathlib
import re
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles.batch import assert_close, bf16, f32, lower_for_cuda
from oracles.region import check, formula, fused
from support.spellings import SPELLINGS

import jax_norm
import jax_norm.linen
from jax_norm._cost.estimates import RowSizes

sys.path.insert(0, str(pathlib.Path(__file__).parents[2]))
from benchmarks.cost.calls import CLIFFS, Call, draw_calls
from benchmarks.cost.run import step_of
from benchmarks.layers.cases import SUITE

pytestmark = pytest.mark.weighs


def text_of(call, implementation=None, function=None):
    x = jax.ShapeDtypeStruct(call.shape, call.dtype)
    parameters = (jax.ShapeDtypeStruct((call.channels,), f32),) * 2 * call.has_parameters
    return lower_for_cuda(step_of(function or call.function(implementation)), x, x, parameters)


@pytest.mark.parametrize("call", CLIFFS, ids=str)
def test_a_cliff_runs_as_rows_or_as_xlas_own_program(call):
    text = text_of(call)
    if call.norm != "batch" and (call.axis == 1 or call.groups == 1):
        assert text.count("@jax_norm_row_") == text.count("@jax_norm_") == 2
    else:
        assert text == text_of(call, "xla") and "@jax_norm_" in text_of(call, "cuda")


@pytest.mark.parametrize(
    "call",
    [
        Call("rms", (8, 32, 12)),
        Call("rms", (72, 2, 40), "float16", has_parameters=True),
        Call("layer", (102, 32313, 13), "float32", has_parameters=True),
        Call("instance", (216984, 28, 4), "float32", axis=1, has_parameters=True),
        Call("group", (212, 73, 4), "float16", axis=1, groups=1, has_parameters=True),
        Call("group", (6, 2461, 2178), "float16", groups=1),
        Call("group", (77, 15100, 35), axis=1, groups=5),
        Call("group", (32, 1000, 1096), "float16", axis=1, groups=4),
        Call("group", (4, 436, 6056), "float16", axis=1, groups=2, has_parameters=True),
        Call("group", (30, 2, 56), "float16", groups=2, has_parameters=True),
        Call("rms", (32, 6524, 20)),
        Call("rms", (12, 16, 15264), "float16", has_parameters=True),
        Call("batch", (10593, 88, 31), "float16", axis=1),
        Call("batch", (16, 8, 5), "float16"),
        Call("batch", (3, 16, 6), "float32", has_parameters=True),
        Call("batch", (458, 280, 17), "float32", axis=1, has_parameters=True),
    ],
    ids=str,
)
def test_calls_that_were_measured_to_lose_are_left_to_xla(call):
    assert text_of(call) == text_of(call, "xla")


@pytest.mark.parametrize("case", SUITE, ids=str)
def test_real_layers_keep_their_kernels(case):
    groups, axis = case.groups * (case.norm == "group"), 1 if case.channels_first else -1
    text = text_of(Call(case.norm, case.shape, case.dtype, axis, groups, has_parameters=True))
    family = "row" if case.norm in ("layer", "rms") else case.norm
    assert text.count(f"@jax_norm_{family}_") == 2


@pytest.mark.parametrize("function", SPELLINGS)
def test_small_layers_of_a_usual_shape_keep_their_kernels(function):
    x, parameter = np.ones((4, 6, 8, 64), bf16), np.ones(64, f32)
    assert [row.path for row in jax_norm.explain(function, x, parameter, parameter).rows] == [
        "kernel"
    ]


def test_a_cliff_behind_a_jit_is_caught_while_lowering():
    one = Call("batch", (64, 16), has_parameters=True)
    assert "@jax_norm_" in text_of(one)
    many = one._replace(shape=(32768, 64, 16))
    assert "@jax_norm_" not in text_of(
        many, function=jax.vmap(jax.jit(one.function(None)), (0, None))
    )


def by_hand(x):
    centered = x - x.mean(0)
    return jnp.tanh(centered * jax.lax.rsqrt(jnp.square(centered).mean(0) + 1e-5))


def test_the_line_leaves_a_loser_exactly_as_it_was_and_says_why():
    x = jax.ShapeDtypeStruct((2, 4_000_000), f32)
    programs = (str(jax.make_jaxpr(f)(x)) for f in (by_hand, jax_norm.accelerate(by_hand)))
    assert len({*programs}) == 1
    (row,) = jax_norm.explain(by_hand, x).rows
    assert (row.norm, row.path, row.reason) == ("batch_norm", "JAX", "XLA is faster for this shape")


@pytest.mark.parametrize("inside", [True, False], ids=["inside the line", "around the line"])
def test_vmaps_count(inside):
    line = (
        jax_norm.accelerate(jax.vmap(by_hand)) if inside else jax.vmap(jax_norm.accelerate(by_hand))
    )
    for shape, is_taken in [((2, 64, 16), True), ((32768, 64, 16), False)]:
        assert (
            "jax_norm" in str(jax.make_jaxpr(line)(jax.ShapeDtypeStruct(shape, f32)))
        ) == is_taken


def test_given_statistics_stay_with_xla_under_the_line():
    model, x = nn.BatchNorm(use_running_average=True), jax.ShapeDtypeStruct((64, 56, 56, 256), bf16)
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    apply = jax_norm.linen.accelerate(model.apply)
    (row,) = jax_norm.explain(apply, variables, x).rows
    assert row.path == "JAX" and "given statistics" in row.reason
    assert "@jax_norm_" not in lower_for_cuda(apply, variables, x)


def test_a_loss_that_xla_would_never_write_is_not_taken():
    def loss(x, target):
        return jnp.square(jax.nn.gelu(jax_norm.layer_norm(x)).astype(f32) - target).mean()

    x = jax.ShapeDtypeStruct((4096, 512), bf16)
    (row,) = jax_norm.explain(loss, x, x).rows
    assert row.fused == ("gelu",)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((64, 12, 5), {"axis": 1, "groups": 3}),
        ((64, 5, 12), {"groups": 1}),
        ((64, 6, 7), {"axis": 1, "groups": 6}),
    ],
)
@pytest.mark.parametrize(
    ("activation", "calls"),
    [(jax.nn.silu, ["forward", "backward"]), (jax.nn.gelu, ["region"] * 2)],
    ids=["built", "generated"],
)
def test_groups_as_rows_against_float64(monkeypatch, path, shape, options, activation, calls):
    monkeypatch.setattr(RowSizes, "on_kernels", lambda _: 0)
    rng = np.random.default_rng(0)
    x, parameters = (
        rng.normal(size=shape).astype(f32),
        rng.normal(size=(2, shape[options.get("axis", -1)])).astype(f32),
    )

    def function(norm, *arrays):
        return activation(norm("group", *arrays, **options))

    check(function, x, *parameters, implementation=path)
    step = jax.value_and_grad(lambda *arrays: fused(function, path)(*arrays).sum())
    assert re.findall(r"@jax_norm_row_(\w+)", lower_for_cuda(step, x, *parameters)) == calls


@pytest.mark.arithmetic
def test_random_calls_against_the_formula():
    calls = (
        call for call in draw_calls(7) if 2000 < np.prod(call.shape) < 100_000 and not call.mapped
    )
    for call in itertools.islice(calls, 12):
        rng = np.random.default_rng(0)
        x, (scale, bias) = (
            rng.normal(size=call.shape).astype(f32),
            rng.normal(size=(2, call.channels)).astype(f32),
        )
        expected = formula(call.norm, x, scale, bias, axis=call.axis, groups=call.groups)
        assert_close(
            jax.jit(call.function(None))(x, (scale, bias)), jax.tree.leaves(expected)[0], 1e-3
        )
