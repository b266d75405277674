"""`explain` says what is really lowered."""

import collections
import contextlib
import inspect
import math
import pathlib
import re
from xml.etree import ElementTree

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracles.batch import bf16, custom_calls
from support.fuse_cases import R, S, X, batch, block, layer

import jax_norm
from jax_norm import explain
from jax_norm._backends.codegen import attributes
from jax_norm._cost import decision

ROOT = pathlib.Path(__file__).parents[2]


def test_the_table(monkeypatch):
    monkeypatch.setattr(decision.Estimate, "of", lambda _: decision.Estimate(kernels=100, xla=500))
    monkeypatch.setenv("COLUMNS", "80")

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
    assert str(report).splitlines() == [
        "count  norm        shape  dtype     path    saves",
        "3      batch_norm  32x8   bfloat16  kernel  1.2 ms",
        f"       where: test_explain.py:{first}",
        "       fused: relu",
        "       ends at: another norm",
        "1      layer_norm  32x8   bfloat16  JAX",
        f"       where: test_explain.py:{first + 1}",
        "       reason: implementation='xla'",
        "1      near miss   32x8   bfloat16  JAX",
        f"       where: test_explain.py:{first + 2}",
        "       reason: stop_gradient cuts the gradient of one of its steps",
        "With a gradient, 3 of 4 norms reached a kernel.",
        "Without one, 3 did.",
        "The kernels save an estimated 1.2 ms in a training step.",
        "Near misses, which XLA runs as they are written: 1.",
    ]


def rms(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def abstract(*shape):
    return jax.ShapeDtypeStruct(shape, bf16)


def test_it_fits_a_terminal_and_a_notebook(monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    report = explain(jax.grad(lambda x: jnp.sin(rms(x)).sum()), X)
    assert len(report.rows[0].reason) > 60 >= max(map(len, str(report).splitlines()))

    def model(x):
        with jax.named_scope("<b>"):
            return rms(x)

    page = ElementTree.fromstring(
        f"<div>{explain(model, X)._repr_html_()}</div>".replace("<br>", "")
    )
    headings, cells = ([cell.text for cell in line] for line in page.iter("tr"))
    assert dict(zip(headings, cells, strict=True))["where"].startswith("<b>, test_explain.py")


@pytest.mark.weighs
@pytest.mark.parametrize("rows", [256, 8192])
@pytest.mark.parametrize("has_gradient", [False, True])
def test_the_summary_is_true_with_and_without_a_gradient(rows, has_gradient):
    x, ours = abstract(rows, 1, 4096), jax_norm.accelerate(rms)
    lowered = custom_calls(lambda x: jax.vjp(ours, x) if has_gradient else ours(x), x)
    pattern = r"With a gradient, (\d) of 1" if has_gradient else r"Without one, (\d) did"
    assert int(re.search(pattern, str(explain(rms, x)))[1]) == len(lowered)
    assert len(lowered) == (has_gradient or rows == 8192)


@pytest.mark.parametrize("is_set", [False, True], ids=["named", "set_mesh"])
@pytest.mark.parametrize(("spec", "path"), [(P("a"), "kernel"), (P(None, "a"), "JAX")])
def test_a_sharding_that_only_the_function_has(spec, path, is_set):
    mesh = jax.make_mesh((4,), ("a",), (AxisType.Auto,), devices=jax.devices("cpu"))
    sharding = spec if is_set else NamedSharding(mesh, spec)
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        report = explain(
            lambda x: rms(jax.lax.with_sharding_constraint(x, sharding)), abstract(64, 256)
        )
    assert [row.path for row in report.rows] == [path]


@pytest.mark.parametrize("names", ["batch", ("hosts", "local.devices")], ids=str)
def test_an_axis_name_that_nothing_binds(names):
    def by_hand(x):
        mean, square = jax.lax.pmean((x.mean(0), (x * x).mean(0)), names)
        return (x - mean) * jax.lax.rsqrt(square - mean**2 + 1e-5)

    for norm in (by_hand, lambda x: jax_norm.batch_norm(x, axis_name=names)[0]):
        (row,) = explain(norm, jnp.ones((64, 32))).rows
        assert (row.norm, row.path) == ("batch_norm", "kernel")


def test_the_saving_counts_each_turn_of_a_scan_and_one_devices_share():
    def saving(function, x):
        return explain(function, x).rows[0].saving

    def scanned(x):
        return jax.lax.scan(lambda x, _: (rms(x), None), x, length=12)[0]

    mesh = jax.make_mesh((4,), ("a",), (AxisType.Auto,), devices=jax.devices("cpu"))
    x = abstract(8192, 1024)
    sharded = jax.ShapeDtypeStruct((4 * 8192, 1024), bf16, sharding=NamedSharding(mesh, P("a")))
    assert saving(scanned, x) == pytest.approx(12 * saving(rms, x))
    assert saving(rms, sharded) == pytest.approx(saving(rms, x)) != 0


def test_the_functions_own_errors_pass():
    with pytest.raises(NameError, match="undefined"):
        explain(lambda x: undefined, X)  # noqa: F821


@pytest.mark.parametrize("dtype", [np.int32, bool])
def test_numpy_arrays_are_traced_as_by_jit(dtype):
    assert explain(lambda a, x: rms(x) * a.at[0].set(0)[0], np.ones(4, dtype), X).rows


def test_the_shape_is_the_one_that_is_normalized():
    x = abstract(8, 32, 24, 64)
    for norm in (lambda x: rms(x.reshape(8, 32, -1)), lambda x: jax.nn.standardize(x, (2, 3))):
        (row,) = explain(lambda x, y, norm=norm: norm(x * y), x, x).rows
        assert row.shape == (8, 32, 1536)


def test_the_obstacle_of_weight_standardization_is_its_factor():
    def standardize(w):
        w = w - w.mean((0, 1, 2))
        return w / (w.std((0, 1, 2)) + 1e-5)

    (row,) = explain(standardize, jnp.ones((3, 3, 8, 8))).rows
    assert "a factor other than" in row.reason


def modulated(x):
    return jax.nn.standardize(x) * (1 + x[:, :1]) + x[:, 1:2]


def dropped(x):
    return nn.Dropout(0.1, deterministic=False).apply({}, rms(x), rngs=jax.random.key(0))


@pytest.mark.parametrize(
    ("function", "fused"),
    [
        (lambda x: jax.nn.gelu(rms(x)), ("gelu",)),
        (lambda x: jax.nn.gelu(rms(x), approximate=False), ("gelu",)),
        (lambda x: jnp.tanh(jax.nn.leaky_relu(rms(x))), ("leaky_relu", "tanh")),
        (modulated, ("scale", "shift")),
        (dropped, ("dropout",)),
    ],
)
def test_neighbours_have_the_users_names(function, fused):
    assert explain(function, jnp.ones((4, 32, 16))).rows[0].fused == fused


@pytest.mark.parametrize(
    ("after", "ends_at"),
    [
        (lambda y: y, ("the end of its function",)),
        (lambda y: jax.nn.gelu(y).reshape(-1, 4) @ jnp.ones((4, 4)), ("matrix product",)),
        (lambda y: (jnp.cumsum(y), y), ("the end of its function", "cumsum")),
    ],
)
def test_what_ends_a_region(after, ends_at):
    assert explain(lambda x: after(rms(x)), jnp.ones((32, 16))).rows[0].ends_at == ends_at


def test_modules_tell_norms_of_one_class_apart():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.LayerNorm()(x) @ jnp.eye(16)

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            for name in (None, None, "second"):
                x = Block(name=name)(x)
            return x

    x = jnp.ones((32, 16))
    report = explain(jax.jit(Model().apply), Model().init(jax.random.key(0), x), x)
    blocks = "Block_0", "Block_1", "second"
    assert [row.module for row in report.rows] == [f"Model/{b}/LayerNorm_0" for b in blocks]
    assert "where: Model/Block_*/LayerNorm_0," in str(report)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
@pytest.mark.parametrize("ones", [jnp.ones, np.ones, lambda n: abstract(n)])
def test_without_modules_a_norm_has_its_scales_path(wrap, ones):
    def model(x, params):
        for layer_params in params["layers"]:
            x = (rms(x) * (1 + layer_params["gain"])) @ jnp.eye(16)
        return x

    params = {"layers": [{"gain": ones(16)} for _ in range(2)]}
    rows = explain(wrap(model), jnp.ones((32, 16)), params).rows
    assert [row.module for row in rows] == ["layers/0/gain", "layers/1/gain"]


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
    from benchmarks.models import zoo

    assert [*zoo.ZOO] == ZOO
    entry = zoo.ZOO[name]
    model = entry.model(zoo.Norms(train=entry.train))
    x = jax.ShapeDtypeStruct(entry.shape, entry.dtype)
    variables = jax.eval_shape(model.init, jax.random.key(0), x)

    def apply(variables, x):
        return model.apply(variables, x, mutable="batch_stats", rngs={"dropout": jax.random.key(0)})

    def forward(variables, x):
        line = jax_norm.accelerate(apply)
        return jax.vjp(line, variables, x) if entry.train else line(variables, x)

    def has_a_built_relu(row):
        return (
            "batch" in row.norm
            and "relu" in row.fused
            and not {"pad", "max pool", "mean"} & {*row.fused}
        )

    rows = explain(apply, variables, x).rows
    assert {row.path for row in rows} == {"folded" if name == "resnet50_inference" else "kernel"}
    expected = collections.Counter(
        (math.prod(row.shape), has_a_built_relu(row))
        for row in rows
        if "row above" not in row.reason and row.path == "kernel"
        if entry.train or not row.needs_gradient
    )
    lowered = jax.jit(forward).trace(variables, x).lower(lowering_platforms=("cuda",))
    actual = collections.Counter(
        (size_of_x(line), 'activation = "relu"' in line and "jax_norm_batch" in line)
        for line in calls_in(lowered.as_text())
        if re.search('results = "(y|pooled)', line)
    )
    assert actual == expected


def size_of_x(line):
    return math.prod(map(int, re.search(r": \(tensor<([\dx]+)x", line)[1].split("x")))
