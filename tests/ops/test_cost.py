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
from jax.interpreters import partial_eval as pe
from oracles.batch import assert_close, bf16, f32, lower_for_cuda
from oracles.region import check, formula, fused
from support.spellings import SPELLINGS

import jax_norm
import jax_norm.linen
from jax_norm._cost import decision

sys.path.insert(0, str(pathlib.Path(__file__).parents[2]))
from benchmarks.cost.calls import CLIFFS, Call, draw_bare_calls
from benchmarks.cost.run import step_of, step_types
from benchmarks.layers.cases import SUITE

pytestmark = pytest.mark.weighs


def text_of(call, implementation=None, function=None):
    return lower_for_cuda(step_of(function or call.function(implementation)), *step_types(call))


@pytest.mark.parametrize("call", CLIFFS, ids=str)
def test_a_cliff_runs_as_rows_or_as_xlas_own_program(call):
    text = text_of(call)
    runs_as_rows = text.count("@jax_norm_row_") == text.count("@jax_norm_") == 2
    assert runs_as_rows or text == text_of(call, "xla")
    assert "@jax_norm_" in text_of(call, "cuda")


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
    one = Call("batch", (128, 8), has_parameters=True)
    assert "@jax_norm_" in text_of(one)
    many = one._replace(shape=(32768, 128, 8))
    assert "@jax_norm_" not in text_of(
        many, function=jax.vmap(jax.jit(one.function(None)), (0, None))
    )


def standardized(x):
    return (x - x.mean(0)) * jax.lax.rsqrt(x.var(0) + 1e-5)


def by_hand(x):
    return jnp.tanh(standardized(x))


def test_accelerate_leaves_a_loser_exactly_as_it_was_and_says_why():
    x = jax.ShapeDtypeStruct((2, 4_000_000), f32)
    programs = (str(jax.make_jaxpr(f)(x)) for f in (by_hand, jax_norm.accelerate(by_hand)))
    assert len({*programs}) == 1
    (row,) = jax_norm.explain(by_hand, x).rows
    assert (row.norm, row.path, row.reason) == ("batch_norm", "JAX", "XLA is faster for this shape")


def test_a_norm_that_loses_only_with_its_neighbours_is_left_as_it_was(monkeypatch):
    def estimate(work):
        return decision.Estimate(kernels=100 * (work.instructions > 30), xla=90)

    monkeypatch.setattr(decision.Estimate, "of", estimate)

    def model(x):
        return jax.nn.gelu(by_hand(x)), standardized(2 * x[:32]).T @ x[:32]

    x = jax.ShapeDtypeStruct((64, 16), f32)
    assert [row.path for row in jax_norm.explain(model, x).rows] == ["kernel", "JAX"]
    first = [jax.make_jaxpr(lambda x, f=f: f(x)[0])(x) for f in (model, jax_norm.accelerate(model))]
    stock, ours = (str(pe.dce_jaxpr(closed.jaxpr, True)[0]) for closed in first)
    assert stock == ours


@pytest.mark.parametrize(("activation", "second"), [(jax.nn.silu, "JAX"), (jax.nn.relu, "kernel")])
def test_a_shortcuts_norm_is_left_where_its_output_would_be_kept(activation, second):
    def block(x, shortcut):
        return activation(standardized(x) + standardized(shortcut))

    x = jax.ShapeDtypeStruct((65536, 256), f32)
    rows = jax_norm.explain(block, x, x).rows
    assert [row.path for row in rows] == ["kernel", second]
    assert ("would keep its output" in rows[1].reason) == (second == "JAX")


@pytest.mark.parametrize("inside", [True, False], ids=["inside accelerate", "around accelerate"])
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


def test_a_softmax_whose_weights_xla_would_never_write_is_not_taken():
    x = jax.ShapeDtypeStruct((64, 2048, 128), f32)
    (row,) = jax_norm.explain(lambda x: jax.nn.silu(jax.nn.softmax(x)).mean(1), x).rows
    assert row.path == "JAX" and "never writes" in row.reason


def test_a_cast_that_xla_would_fuse_into_a_segment_sum_is_not_taken():
    def messages(x, receivers):
        y = jax_norm.layer_norm(x)
        return x + y, jax.ops.segment_sum(y.astype(f32), receivers, 100)

    x, receivers = jax.ShapeDtypeStruct((4096, 512), bf16), np.zeros(4096, np.int32)
    assert jax_norm.explain(messages, x, receivers).rows[0].fused == ("add",)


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
    monkeypatch.setattr(
        decision.Estimate, "of", lambda work: decision.Estimate(1 - work.as_rows, 1)
    )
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
        call
        for call in draw_bare_calls(7)
        if 2000 < np.prod(call.shape) < 100_000 and not call.mapped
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
