"""A region with moves composes with every transform."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from oracles.batch import assert_close, lower_for_cuda
from oracles.region import WRAPS, check, formula, fused, left_to_xla
from support.moves import draw, moved_in, normalized

import jax_norm
from jax_norm._primitive import lowering

ARRAYS = draw((4, 4, 6, 4, 64), (4, 4, 6, 4, 64), (64,))


def block(kind, norm, x, other, scale):
    """Its results have its arguments' shapes, for any leading axes."""
    whole = jnp.concatenate(jnp.broadcast_arrays(x, other), -2)
    return tuple(jnp.split(normalized(norm, kind, whole, scale), 2, -2))


@pytest.mark.parametrize("kind", ["layer", "batch"])
@pytest.mark.parametrize("name", [name for name in WRAPS if name != "vmap of the scale"])
def test_around_fuse(path, name, kind):
    function = functools.partial(block, kind)
    assert moved_in(fused(function), *ARRAYS) == [(1, 1)]
    check(function, *ARRAYS, implementation=path, wrap=WRAPS[name], tolerance=1e-4)


def loss_of(function):
    return lambda *arrays: sum(jnp.sin(y).sum() for y in function(*arrays))


def test_a_vmap_keeps_the_moves_in_the_kernels():
    mapped = jax.vmap(fused(functools.partial(block, "layer"), "cuda"), (0, 0, None))

    def step(*arrays):
        results, pull_back = jax.vjp(mapped, *arrays)
        return results, pull_back(results)

    assert not left_to_xla(lower_for_cuda(step, *ARRAYS), ARRAYS[0].size)


def test_eagerly_and_inside_another_accelerate():
    function = functools.partial(block, "group")
    expected = jax.grad(loss_of(functools.partial(function, formula)))(*ARRAYS)
    assert_close(jax.grad(jax_norm.accelerate(loss_of(fused(function))))(*ARRAYS), expected, 1e-4)


def mesh_of_two(axis_type=AxisType.Auto):
    return jax.make_mesh((2,), ("a",), (axis_type,), devices=jax.devices("cpu")[:2])


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_arrays_on_a_mesh_keep_their_moves_outside(axis_type):
    with jax.set_mesh(mesh_of_two(axis_type)):
        x, other = jax.device_put(ARRAYS[:2], P("a"))
        assert moved_in(fused(functools.partial(block, "layer")), x, other, ARRAYS[2]) == [(0, 0)]


@pytest.mark.parametrize("axis", [0, 3], ids=["the batch", "the moved axis"])
def test_a_sharding_that_no_type_shows(axis):
    function, mesh = functools.partial(block, "layer"), mesh_of_two()
    split = jax.NamedSharding(mesh, P(*[None] * axis, "a"))
    ours = jax.jit(jax.grad(loss_of(fused(function))), out_shardings=split)
    with mock.patch.object(lowering, "run_on_wholes", wraps=lowering.run_on_wholes) as on_wholes:
        actual = ours(*ARRAYS)
    assert on_wholes.call_count == 2
    assert_close(actual, jax.grad(loss_of(functools.partial(function, formula)))(*ARRAYS), 1e-4)


def test_a_slice_of_an_array_of_a_symbolic_size():
    def function(x):
        return jax_norm.layer_norm(jax.lax.slice_in_dim(x, x.shape[1] - 2, x.shape[1], axis=1))

    x = ARRAYS[0]
    shape = jax.export.symbolic_shape("4, n, 6, 4, 64", constraints=["n >= 2"])
    exported = jax.export.export(jax.jit(jax_norm.fuse(function)))(
        jax.ShapeDtypeStruct(shape, x.dtype)
    )
    assert_close(exported.call(x), function(x))


@pytest.mark.parametrize("outer", ["shard_map", "vmap"])
def test_a_synced_batch_norm(outer):
    def on_a_shard(x, other, scale):
        y, _ = jax_norm.batch_norm(jnp.concatenate([x, other], -2), scale, axis_name="a")
        return tuple(jnp.split(jnp.tanh(y), 2, -2))

    if outer == "vmap":
        ours = jax.vmap(jax_norm.fuse(on_a_shard), (0, 0, None), axis_name="a")
    else:
        specs = {"in_specs": (P("a"), P("a"), P()), "out_specs": P("a")}
        ours = jax.shard_map(jax_norm.fuse(on_a_shard), mesh=mesh_of_two(), **specs)
    assert moved_in(ours, *ARRAYS) == [(1, 1)]
    check(functools.partial(block, "batch"), *ARRAYS, program=ours, tolerance=1e-4)


@pytest.mark.parametrize("is_inside", [True, False], ids=["inside", "around"])
def test_the_zeros_of_a_pad_vary_in_a_shard_map(is_inside):
    def padded(x, scale):
        return jax_norm.layer_norm(jnp.pad(x, [(0, 0), (1, 0), *[(0, 0)] * 3]), scale) + 1

    def mapped(function):
        return jax.shard_map(function, mesh=mesh_of_two(), in_specs=(P("a"), P()), out_specs=P("a"))

    ours = mapped(jax_norm.fuse(padded)) if is_inside else jax_norm.fuse(mapped(padded))
    assert moved_in(ours, *ARRAYS[1:]) == [(1, 0)]
    actual, expected = (jax.jit(jax.grad(loss_of(f), (0, 1)))(*ARRAYS[1:]) for f in (ours, padded))
    assert_close(actual, expected, 1e-4)


def test_a_named_value_stays_whole():
    def function(x):
        return checkpoint_name(jax_norm.rms_norm(x), "y").swapaxes(0, 1)

    assert moved_in(jax_norm.fuse(function), ARRAYS[0]) == [(0, 0)]


def test_an_export_is_plain():
    function = functools.partial(block, "layer")
    exported = jax.export.export(jax.jit(fused(function)), platforms=["cpu", "cuda"])(*ARRAYS)
    assert "jax_norm_row" not in exported.mlir_module()
    assert_close(exported.call(*ARRAYS), function(formula, *ARRAYS))
