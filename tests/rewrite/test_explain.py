"""`explain` says what is really lowered."""

import collections
import inspect
import math
import pathlib
import re

import jax
import jax.numpy as jnp
import pytest
from oracles.batch import bf16, custom_calls
from support.fuse_cases import R, S, X, batch, block, layer

import jax_norm
from jax_norm import explain
from jax_norm._backends.codegen import attributes

ROOT = pathlib.Path(__file__).parents[2]


def test_the_table():
    def model(x, s):
        for _ in range(3):
            x = jax.nn.relu(jax_norm.batch_norm(x)[0])
        x = jax_norm.layer_norm(x, s, implementation="xla")
        return x * jax.lax.stop_gradient(jax.lax.rsqrt(jnp.mean(x * x)))

    first = inspect.getsourcelines(model)[1] + 2
    report = explain(model, jax.ShapeDtypeStruct((32, 8), bf16), s=S)
    assert [(row.file, row.line - first) for row in report.rows] == [
        (__file__, offset) for offset in (0, 0, 0, 1, 2)
    ]
    *table, summary = (re.split(r"  +", line) for line in str(report).splitlines())
    places = [f"test_explain.py:{first + offset}" for offset in range(3)]
    cut = "stop_gradient cuts the gradient of one of its steps"
    assert table == [
        ["count", "norm", "shape", "dtype", "path", "fused", "where", "reason"],
        ["3", "batch_norm", "32x8", "bfloat16", "kernel", "relu", places[0]],
        ["1", "layer_norm", "32x8", "bfloat16", "JAX", "-", places[1], "implementation='xla'"],
        ["1", "near miss", "32x8", "bfloat16", "JAX", "-", places[2], cut],
    ]
    assert re.fullmatch(r"3 of 4 norms reached a kernel\. Near misses.*: 1\.", *summary)


def test_no_norm():
    assert "No norm" in str(explain(jnp.sin, X))


@pytest.mark.parametrize("norm", [lambda x: block(x, R, S), jax.nn.standardize])
def test_a_gradient_inside(norm):
    assert "put grad around fuse" in str(explain(jax.grad(lambda x: jnp.sin(norm(x)).sum()), X))


@pytest.mark.parametrize("norm", [lambda x: batch(x, S), jax.nn.standardize])
def test_a_norm_inside_a_custom_vjp_is_not_called_fused(norm):
    def inner(x):
        return jax.nn.relu(norm(x))

    function = jax.custom_vjp(inner)
    function.defvjp(lambda x: (inner(x), x), lambda x, g: jax.vjp(inner, x)[1](g))
    (row,) = explain(function, X).rows
    assert row.fused == () and "inside a custom_vjp" in row.reason


def test_a_norm_whose_result_is_dropped_has_no_row():
    assert len(explain(lambda x: (layer(x, S), batch(x, S))[1], X).rows) == 1


def test_an_empty_array_reaches_no_kernel():
    assert not custom_calls(lambda x: layer(x, S), X[:0])
    assert [row.path for row in explain(layer, X[:0], S).rows] == ["JAX"]


def calls_in(module):
    """Our custom calls in a lowered program, each as often as `main` reaches it."""
    bodies = dict(re.findall(r"(?s)func\.func \w+ @(\w+)(.*?)(?=\n  func\.func |\Z)", module))

    def reached(name):
        for line in bodies[name].splitlines():
            if callee := re.search(r"(?<!_)call @(\w+)", line):
                yield from reached(callee[1])
            elif "custom_call @jax_norm_" in line:
                yield line

    return [*reached("main")]


ZOO = [
    *("resnet50", "mobilenet_v2", "unet3d", "diffusion_unet", "convnext", "bert", "dit", "qwen3"),
    *("gemma3", "gated_mixer", "pairformer", "graph_net", "critic", "resnet50_inference"),
    "gemma3_prefill",
]


@pytest.mark.once
@pytest.mark.filterwarnings("ignore:.*found no norm")
@pytest.mark.parametrize("name", ZOO)
def test_the_zoo_is_lowered_as_explained(monkeypatch, name):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setattr(attributes, "start", lambda *_: dict)  # The kernels' code plays no part.
    from benchmarks import zoo_models

    assert [*zoo_models.ZOO] == ZOO
    entry = zoo_models.ZOO[name]
    model = entry.model(zoo_models.Norms(train=entry.train))
    x = jax.ShapeDtypeStruct(entry.shape, entry.dtype)
    variables = jax.eval_shape(model.init, jax.random.key(0), x)

    def apply(variables, x):
        return model.apply(variables, x, mutable="batch_stats", rngs={"dropout": jax.random.key(0)})

    def forward(variables, x):
        line = jax_norm.accelerate(apply)
        return jax.vjp(line, variables, x) if entry.train else line(variables, x)

    rows = explain(apply, variables, x).rows
    assert bool(rows) == (name != "resnet50_inference")  # With given statistics, XLA is faster.
    assert all(row.path == "kernel" for row in rows)
    expected = collections.Counter(
        (math.prod(row.shape), "relu" in row.fused and "batch" in row.norm)
        for row in rows
        if "row above" not in row.reason
        if entry.train or "XLA takes" not in row.reason
    )
    lowered = jax.jit(forward).trace(variables, x).lower(lowering_platforms=("cuda",))
    actual = collections.Counter(
        (size_of_x(line), 'activation = "relu"' in line and "jax_norm_batch" in line)
        for line in calls_in(lowered.as_text())
        if 'results = "y' in line
    )
    assert actual == expected


def size_of_x(line):
    return math.prod(map(int, re.search(r": \(tensor<([\dx]+)x", line)[1].split("x")))
