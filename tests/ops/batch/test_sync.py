"""Synced batch norm equals batch norm of the whole batch on one device."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from oracles.batch import (
    Case,
    assert_close,
    bf16,
    check,
    custom_calls,
    f32,
    lower_for_cuda,
    pull_back,
)

import jax_norm
from jax_norm._region import varying

CASE = Case((16, 3, 8), activation="relu", residual=True)
ROWS = ("x", "residual", "y")
GROUPS = [[3, 0], [1, 2]]
on_cpu = pytest.mark.parametrize("implementation", ["xla", None])


def mesh_of(count=4, shape=None, names=("i",), **more):
    return Mesh(np.reshape(jax.devices("cpu")[:count], shape or count), names, **more)


def shard_map(check_vma):
    def mapped(function):
        def body(blocks):
            return jax.tree.map(lambda a: a[None], function(jax.tree.map(lambda a: a[0], blocks)))

        def run(arrays):
            spec, mesh = PartitionSpec("i"), mesh_of(len(jax.tree.leaves(arrays)[0]))
            return jax.shard_map(
                body, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=check_vma
            )(arrays)

        return run

    return mapped


def pmap(function):
    return jax.pmap(function, "i", backend="cpu")


def vmap(function):
    return jax.vmap(function, axis_name="i")


MAPS = {"pmap": pmap, "shard_map": shard_map(True), "unchecked": shard_map(False), "vmap": vmap}
maps = pytest.mark.parametrize("mapper", MAPS.values(), ids=MAPS)


def split(arrays, count, share=1):
    """A slice of the rows for each device, and a copy of the rest."""
    return {
        name: np.stack(np.split(a, count) if name in ROWS else [a / share] * count).astype(a.dtype)
        for name, a in arrays.items()
    }


def check_synced(case, implementation, mapper, groups, grad_inside, inputs=None, **more):
    """Each group has a batch of its own, and each device a share of the moments' gradient."""
    count, size = np.size(groups), len(groups[0])
    order = np.argsort(np.ravel(groups))

    def on_devices(by_group, share=1):
        parts = [split(arrays, size, share) for arrays in by_group]
        return {name: np.concatenate([p[name] for p in parts])[order] for name in parts[0]}

    batches = [inputs or case.draw(seed) for seed in range(len(groups))]
    outputs, given, gradients = zip(*map(case.expect, batches), strict=True)
    index_groups = groups if size < count else None
    synced = case.function(implementation, axis_name="i", axis_index_groups=index_groups)

    def norm(inputs):
        return varying.unify(synced(inputs))  # So that devices may give the moments any gradient.

    arrays = on_devices(batches), on_devices(given, share=size)
    if grad_inside:
        actual = jax.jit(mapper(lambda arrays: pull_back(norm, *arrays)))(arrays)
    else:
        actual = jax.jit(lambda arrays: pull_back(mapper(norm), *arrays))(arrays)

    assert_close(actual[0], on_devices(outputs), **more)
    for group, expected in zip(groups, gradients, strict=True):
        parts = {name: np.asarray(array)[group] for name, array in actual[1].items()}
        whole = {name: np.concatenate(p) if name in ROWS else p.sum(0) for name, p in parts.items()}
        assert_close(whole, expected, **more)
    return actual


@on_cpu
@maps
@pytest.mark.parametrize("grad_inside", [True, False], ids=["grad-inside", "grad-outside"])
@pytest.mark.parametrize("groups", [[[0, 1, 2, 3]], GROUPS], ids=["all", "groups"])
@pytest.mark.arithmetic
def test_devices(implementation, mapper, groups, grad_inside):
    check_synced(CASE, implementation, mapper, groups, grad_inside)


# This is not in the sanitizer's subset, because compute-sanitizer's own process sometimes crashes
# during it, with no error reported. tests/device/test_batch.py has the same split kernels there.
@pytest.mark.parametrize(
    ("case", "groups"),
    [
        (CASE, GROUPS),
        (Case((8000, 24), dtype=bf16, activation="relu", residual=True), [[0, 1, 2, 3]]),
        (Case((8, 5, 900), (1,), activation="silu", residual=True), [[0, 1]]),
        (Case((600, 7), dtype=bf16, activation="relu", residual=True), [[0, 1, 2]]),
        (Case((80, 16), residual=True), [list(range(40))]),
        (Case((60, 16), activation="relu"), [list(range(20)), list(range(20, 40))]),
        (Case((9, 4)), [[0]]),
    ],
    ids=lambda value: str(value) if isinstance(value, Case) else "",
)
def test_vmap_axis(implementation, case, groups):
    check_synced(case, implementation, vmap, groups, grad_inside=len(groups) == 1)


@pytest.mark.gpu
def test_pmap_and_shard_map_on_the_gpus_at_hand():
    count = jax.local_device_count()
    case = dataclasses.replace(CASE, shape=(4 * count, 3, 8))
    check_synced(case, "cuda", lambda f: jax.pmap(f, "i"), [list(range(count))], grad_inside=True)
    rows = PartitionSpec("i")
    function = jax.shard_map(
        case.function("cuda", axis_name="i"),
        mesh=Mesh(jax.local_devices(), "i"),
        in_specs=(specs_for(case.draw(), rows),),
        out_specs=specs_for(["y", "mean", "var"], rows),
    )
    check(case, "cuda", function=function)


@pytest.mark.parametrize("count", [4, 32])
def test_large_mean(implementation, count):
    case = Case((256, 8))
    x = (1e4 + np.random.default_rng(0).normal(size=case.shape)).astype(f32)
    outputs, _ = check_synced(
        case, implementation, vmap, [list(range(count))], True, {"x": x}, tolerance=1e-3
    )
    np.testing.assert_allclose(outputs["var"][0], x.astype(np.float64).var(0), rtol=1e-3)


def specs_for(names, rows):
    return {name: rows if name in ROWS else PartitionSpec() for name in names}


@on_cpu
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("names", [("i",), ("i", "j")], ids=str)
def test_replicated_parameters_and_moments(implementation, names, check_vma):
    rows = PartitionSpec(names)
    function = jax.shard_map(
        CASE.function(implementation, axis_name=names),
        mesh=mesh_of(shape=(2, 2), names=("i", "j")),
        in_specs=(specs_for(CASE.draw(), rows),),
        out_specs=specs_for(["y", "mean", "var"], rows),
        check_vma=check_vma,
    )
    check(CASE, None, function=function)


@on_cpu
def test_a_mesh_axis_and_a_vmap_axis_together(implementation):
    norm = CASE.function(implementation, axis_name=("i", "v"))

    def body(inputs):
        axes = {name: 0 if name in ROWS else None for name in inputs}
        halves = {n: a.reshape(2, -1, 3, 8) if n in ROWS else a for n, a in inputs.items()}
        out_axes = {"y": 0, "mean": None, "var": None}
        outputs = jax.vmap(norm, (axes,), out_axes, axis_name="v")(halves)
        return outputs | {"y": outputs["y"].reshape(-1, 3, 8)}

    rows = PartitionSpec("i")
    function = jax.shard_map(
        body,
        mesh=mesh_of(),
        in_specs=(specs_for(CASE.draw(), rows),),
        out_specs=specs_for(["y", "mean", "var"], rows),
        check_vma=False,  # With it, JAX has no psum over a vmap axis.
    )
    check(CASE, None, function=function)


@maps
def test_without_an_axis_name_devices_are_independent(mapper):
    case = dataclasses.replace(CASE, shape=(4, 3, 8))
    batches = [case.draw(seed) for seed in range(4)]
    outputs = mapper(case.function(None))(jax.tree.map(lambda *a: np.stack(a), *batches))
    assert_close(outputs["y"], [case.expect(batch)[0]["y"] for batch in batches])


@maps
def test_forward_mode_and_second_derivatives(mapper):
    case = Case((16, 8), activation="silu")
    inputs = case.draw()

    def derivatives(norm, x):
        def grad(x):
            return jax.grad(lambda x: jnp.sin(norm(inputs | {"x": x})["y"]).sum())(x)

        slope = jax.jvp(lambda x: norm(inputs | {"x": x})["y"], (x,), (jnp.cos(x),))[1]
        return slope, jax.grad(lambda x: jnp.square(grad(x)).sum())(x)

    synced = mapper(lambda x: derivatives(case.function(None, axis_name="i"), x))
    actual = jax.jit(synced)(inputs["x"].reshape(4, 4, 8))
    for got, expected in zip(actual, derivatives(case.function("xla"), inputs["x"]), strict=True):
        assert_close(got.reshape(16, 8), expected)


def conditional_loss(implementation):
    """Of one device, whose scale and bias are its own."""
    norm = Case((4, 8), activation="silu").function(implementation, axis_name="i")
    return lambda inputs: sum(jnp.sin(output).sum() for output in norm(inputs).values())


def check_conditional(gradients_of):
    inputs = jax.tree.map(lambda *a: np.stack(a), *map(Case((4, 8)).draw, range(4)))

    def whole(inputs):
        x = inputs["x"]
        mean, var = x.mean((0, 1)), x.var((0, 1))
        z = (x - mean) / jnp.sqrt(var + 1e-5) * inputs["scale"][:, None] + inputs["bias"][:, None]
        return jnp.sin(jax.nn.silu(z)).sum() + 4 * (jnp.sin(mean) + jnp.sin(var)).sum()

    with jax.enable_x64():
        expected = jax.device_get(jax.grad(whole)(jax.tree.map(np.float64, inputs)))
    assert_close(gradients_of(inputs), expected)


@on_cpu
@maps
def test_parameters_that_differ_between_devices(implementation, mapper):
    losses = mapper(conditional_loss(implementation))
    check_conditional(jax.jit(jax.grad(lambda inputs: losses(inputs).sum())))


@pytest.mark.parametrize("inner", [lambda f: f, jax.jit, jax.checkpoint], ids=["", "jit", "remat"])
def test_grad_after_the_vmap_has_returned(implementation, inner):
    losses = jax.jit(vmap(inner(conditional_loss(implementation))))
    check_conditional(jax.grad(lambda inputs: losses(inputs).sum()))


@pytest.mark.parametrize("inner", [lambda f: f, jax.jit, jax.checkpoint], ids=["", "jit", "remat"])
@pytest.mark.parametrize("between", [lambda f: f, jax.jit], ids=["", "jit"])
def test_grad_after_nested_vmaps_have_returned(implementation, between, inner):
    losses = jax.jit(vmap(between(jax.vmap(inner(conditional_loss(implementation))))))
    check_conditional(
        jax.grad(lambda inputs: losses(jax.tree.map(lambda a: a[:, None], inputs)).sum())
    )


@maps
@pytest.mark.arithmetic
def test_uneven_shards(mapper):
    x, mask = np.array([[0, 0, 0], [4, 9, 9]], f32), np.array([[1, 1, 1], [1, 0, 0]])
    moments = mapper(lambda a: jax_norm.batch_norm(a[0], mask=a[1], axis_name="i")[1])(
        (x[..., None], mask[..., None])
    )
    np.testing.assert_array_equal(np.squeeze(moments), [[1, 1], [3, 3], [4, 4]])


@maps
def test_an_empty_shard(mapper):
    case = Case((8, 3), parameters=())
    mask = (np.arange(8) < 4)[:, None]

    def shard(arrays):
        return case.function(None, mask=arrays[1], axis_name="i")({"x": arrays[0]})

    def whole(inputs):
        outputs = mapper(shard)((inputs["x"].reshape(2, 4, 3), mask.reshape(2, 4, 1)))
        return {name: a.reshape(8, 3) if name == "y" else a[1] for name, a in outputs.items()}

    check(case, None, function=whole, mask=mask)


def test_count_covers_the_group(implementation):
    def count(x):
        sync = dict(axis_name="i", axis_index_groups=GROUPS, implementation=implementation)
        return jax_norm.batch_norm(x, **sync)[1].count

    np.testing.assert_array_equal(vmap(count)(jnp.ones((4, 5, 3))), 10)


@pytest.mark.parametrize("mapper", [pmap, shard_map(True)], ids=["pmap", "shard_map"])
def test_one_small_collective_a_direction(mapper):
    norm = CASE.function(None, axis_name="i")
    step = mapper(jax.grad(lambda inputs: jnp.sin(norm(inputs)["y"]).sum()))
    text = lower_for_cuda(step, split(CASE.draw(), 4))
    sizes = re.findall(r"stablehlo.all_reduce.*?\}\) : \(tensor<(\w+)xf32>", text, re.DOTALL)
    assert sorted(size.replace("x1", "") for size in sizes) == ["2x8", "4x3x8"]
    calls = re.findall(r"@jax_norm_batch_(\w+)", text)
    assert sorted(calls) == ["apply", "backward_apply", "backward_reduce", "stats"]


@pytest.mark.parametrize("name", ["shard_map", "vmap", "groups of one"])
def test_an_axis_of_one_device_takes_the_fused_kernels(name, implementation):
    groups = {"axis_index_groups": [[0]]} if name == "groups of one" else {}
    norm, inputs = CASE.function(implementation, axis_name="i", **groups), CASE.draw()

    def synced(inputs):
        if name != "shard_map":
            stacked = jax.tree.map(lambda array: array[None], inputs)
            return jax.tree.map(lambda array: array[0], jax.vmap(norm, axis_name="i")(stacked))
        device = jax.config.jax_default_device
        mesh = jax.make_mesh((1,), ("i",), (jax.sharding.AxisType.Auto,), devices=[device])
        specs = {
            key: PartitionSpec("i") if a.shape == CASE.shape else PartitionSpec()
            for key, a in inputs.items()
        }
        out = {"y": PartitionSpec("i"), "mean": PartitionSpec(), "var": PartitionSpec()}
        return jax.shard_map(norm, mesh=mesh, in_specs=(specs,), out_specs=out)(inputs)

    check(CASE, implementation, function=synced)
    calls = custom_calls(jax.grad(lambda inputs: jnp.sin(synced(inputs)["y"]).sum()), inputs)
    assert [call[0] for call in calls] == ["forward", "backward"] * (implementation != "xla")
