"""Under a sharded jit, the kernels' stages run on each shard, and no activation moves."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from oracles.batch import Case, assert_close, lower_for_cuda, pull_back
from oracles.group import GroupCase
from oracles.row import RowCase
from support.sharded_cases import BATCH, BOTH, GROUP, ROWS, SPLIT, collectives, shardings, step_of

import jax_norm
from jax_norm._primitive import lowering, partitioning

axis_types = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


def mesh_of(kind):
    return jax.make_mesh((2, 2), BOTH, (kind, kind), devices=jax.devices("cpu"))


@pytest.fixture(autouse=True)
def choices():
    """While this records them, the CPU partitions each call as a GPU does."""
    with partitioning.recording() as recorded:
        yield recorded


def are_all_taken(choices):
    return bool(choices) and all(shard and shard != shape for _, shape, shard in choices)


def run_sharded(case, kind, spec, parameters=P(), wrap=lambda norm: norm):  # noqa: B008
    """Compares with one device. Returns the collectives, and the CUDA lowering."""
    inputs, mesh = case.draw(), mesh_of(kind)
    expected = jax.device_get(step_of(case.function("xla"))(inputs))
    with jax.set_mesh(mesh):
        arrays = jax.device_put(inputs, shardings(inputs, mesh, spec, parameters))
        step = step_of(wrap(case.function(None)))
        compiled = step.lower(arrays).compile()
        actual = compiled(arrays)
        text = lower_for_cuda(step, arrays)
    assert_close(actual, expected, 3e-5)
    return collectives(compiled.as_text()), text


@axis_types
@pytest.mark.parametrize(
    "parameters",
    [pytest.param(P(), marks=pytest.mark.arithmetic), P("a")],
    ids=["replicated", "fsdp"],
)
@pytest.mark.parametrize("name", SPLIT)
def test_nothing_large_moves(name, parameters, kind, choices):
    case, spec = SPLIT[name]
    moves, _ = run_sharded(case, kind, spec, parameters)
    assert are_all_taken(choices)
    assert max(size for _, size in moves) <= np.prod(case.shape) / 16
    if parameters == P():
        assert {kind for kind, _ in moves} == {"all-reduce"}


@axis_types
def test_a_fused_shortcut(kind, choices):
    def block(inputs):
        parameters = inputs["scale"], inputs["bias"]
        y, _ = jax_norm.batch_norm(inputs["x"], *parameters)
        shortcut, moments = jax_norm.batch_norm(inputs["residual"], *parameters[::-1])
        return {"y": jax.nn.relu(y + shortcut), "var": moments.var}

    case, spec = SPLIT["batch tiled"]
    inputs, mesh = case.draw(), mesh_of(kind)
    expected = jax.device_get(step_of(block)(inputs))
    with jax.set_mesh(mesh):
        arrays = jax.device_put(inputs, shardings(inputs, mesh, spec))
        step = step_of(jax_norm.fuse(block))
        assert "shortcut's norm" in str(jax.make_jaxpr(jax_norm.fuse(block))(arrays))
        compiled = step.lower(arrays).compile()
        assert_close(compiled(arrays), expected, 3e-5)
    assert are_all_taken(choices)
    assert {kind for kind, _ in collectives(compiled.as_text())} == {"all-reduce"}


def test_batch_norm_runs_the_split_stages_with_three_all_reduces(monkeypatch):
    stages, run = set(), lowering.run_in_jax

    def noting(call, *arrays):
        if call.is_arranged:
            stages.add((call.task.is_backward, call.task.slabs.stage.name))
        return run(call, *arrays)

    monkeypatch.setattr(lowering, "run_in_jax", noting)
    inputs, mesh = BATCH.draw(), mesh_of(AxisType.Auto)
    arrays = jax.device_put(inputs, shardings(inputs, mesh, P(BOTH)))

    def step(inputs):
        return pull_back(lambda inputs: BATCH.function(None)(inputs)["y"], inputs, inputs["x"])

    moves = collectives(jax.jit(step).lower(arrays).compile().as_text())
    assert moves == [("all-reduce", 32), ("all-reduce", 64), ("all-reduce", 64)]
    assert stages == {(back, stage) for back in (False, True) for stage in ("REDUCE", "APPLY")}


@pytest.mark.parametrize("case", [ROWS, GROUP], ids=["layer", "group"])
def test_the_other_norms_forward_needs_no_collective(case):
    inputs = case.draw()
    arrays = jax.device_put(inputs, shardings(inputs, mesh_of(AxisType.Auto), P(BOTH)))
    assert collectives(jax.jit(case.function(None)).lower(arrays).compile().as_text()) == []


@axis_types
@pytest.mark.parametrize(
    ("case", "spec"),
    [
        (BATCH, P("a", None, "b")),
        (GROUP, P(None, None, "a")),
        (ROWS, P("a", None, "b")),
    ],
    ids=["batch-channels", "group-channels", "layer-width"],
)
def test_other_shardings_are_left_to_xla_and_gather_nothing(case, spec, kind, choices):
    moves, text = run_sharded(case, kind, spec)
    assert "custom_call @jax_norm" not in text and not any(shard for *_, shard in choices)
    assert all(size < np.prod(case.shape) / 4 for _, size in moves)


@axis_types
@pytest.mark.parametrize(
    "case", [Case((4, 6, 32), activation="relu"), GROUP], ids=["batch", "group"]
)
def test_a_sharded_spatial_axis_gathers_nothing(case, kind, choices):
    moves, _ = run_sharded(case, kind, P(None, "a"))
    assert are_all_taken(choices) == (kind == AxisType.Auto)
    assert all(size < np.prod(case.shape) / 2 for _, size in moves)


def test_a_part_of_a_mesh_axis_on_each_of_two_axes(choices):
    def norm(x):
        return jax_norm.rms_norm(x.reshape(2, 4, 16))

    x = np.random.default_rng(0).normal(size=(8, 16)).astype(np.float32)
    mesh = jax.make_mesh((4,), ("a",), (AxisType.Auto,), devices=jax.devices("cpu"))
    assert_close(jax.jit(norm)(jax.device_put(x, jax.NamedSharding(mesh, P("a")))), norm(x))
    assert [shard for *_, shard in choices] == [(1, 2, 16)]


@pytest.mark.parametrize("case", [Case((7, 3, 8), activation="relu"), ROWS, GROUP], ids=str)
def test_uneven_shards(case):
    def uneven(norm):
        def run(inputs):
            spec = P(None, BOTH) if case is not ROWS else P(BOTH)
            return norm(inputs | {"x": jax.lax.with_sharding_constraint(inputs["x"], spec)})

        return run

    case = type(case)(**vars(case) | {"shape": (7, 5, case.shape[-1])})
    run_sharded(case, AxisType.Auto, P(), wrap=uneven)


def assert_only_small_sums(moves, largest, kind):
    if kind == AxisType.Explicit and jax.__version_info__ < (0, 11):
        pytest.skip("the values are right, but this JAX gathers for any function on such a mesh")
    assert all(name == "all-reduce" and size <= largest for name, size in moves)


@axis_types
@pytest.mark.parametrize("check_vma", [True, False])
def test_a_partly_manual_mesh(kind, check_vma):
    def wrap(_):
        specs = dict(x=P("a"), residual=P("a"), scale=P(), bias=P())
        return jax.shard_map(
            BATCH.function(None, axis_name="a"),
            in_specs=(specs,),
            out_specs=dict(y=P("a"), mean=P(), var=P()),
            axis_names={"a"},
            check_vma=check_vma,
        )

    moves, text = run_sharded(BATCH, kind, P(BOTH), wrap=wrap)
    assert "custom_call @jax_norm" not in text
    assert_only_small_sums(moves, 256, kind)


@axis_types
@pytest.mark.parametrize("case", [RowCase((8, 64, 16)), GroupCase((8, 40, 16), groups=2)], ids=str)
def test_the_other_norms_on_a_partly_manual_mesh(case, kind):
    def wrap(norm):
        specs = dict(x=P("a"), scale=P(), bias=P())
        return jax.shard_map(norm, in_specs=(specs,), out_specs=P("a"), axis_names={"a"})

    moves, _ = run_sharded(case, kind, P(BOTH), wrap=wrap)
    assert_only_small_sums(moves, 32, kind)


@axis_types
def test_vmap_over_a_sharded_axis(kind, choices):
    case = RowCase((8, 64, 16))

    def wrap(_):
        one = RowCase((64, 16)).function(None)
        return jax.vmap(one, (dict(x=0, scale=None, bias=None),))

    moves, _ = run_sharded(case, kind, P(BOTH), wrap=wrap)
    assert are_all_taken(choices) and all(size <= 32 for _, size in moves)


@pytest.mark.parametrize("is_abstract", [True, False], ids=["types", "arrays"])
@pytest.mark.parametrize(
    ("spec", "paths"),
    [
        (P(BOTH), ["kernel"] * 2),
        (P("a", None, "b"), ["JAX"] * 2),
        (P(None, "a"), ["kernel"] * 2),
    ],
    ids=["batch", "channels", "positions"],
)
def test_explain_knows_what_auto_axes_do(spec, paths, is_abstract):
    def function(x):
        return jax.nn.gelu(jax.nn.standardize(x)), jax_norm.instance_norm(x)

    sharding = jax.NamedSharding(mesh_of(AxisType.Auto), spec)
    x = jax.ShapeDtypeStruct((8, 4, 16), np.float32, sharding=sharding)
    x = x if is_abstract else jax.device_put(np.ones(x.shape, x.dtype), sharding)
    rows = jax_norm.explain(function, x).rows
    assert [row.path for row in rows] == paths
    assert all(("sharding" in row.reason) == (row.path == "JAX") for row in rows)


def test_an_export_for_several_devices_is_plain_jax():
    inputs = ROWS.draw()
    arrays = jax.device_put(inputs, shardings(inputs, mesh_of(AxisType.Auto), P(BOTH)))
    step = step_of(ROWS.function(None))
    exported = jax.export.export(step, platforms=["cpu", "cuda"])(arrays)
    assert "@jax_norm" not in exported.mlir_module()
    assert_close(exported.call(arrays), jax.device_get(step(inputs)), 3e-5)
