"""Generated slab regions compose with JAX's transforms, and share statistics between devices."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracles.batch import assert_close, f32, lower_for_cuda
from oracles.region import WRAPS, check, formula, fused, gradient
from support.regions import is_generated

from jax_norm._primitive import partitioning

RNG = np.random.default_rng(0)
X, R = RNG.normal(size=(2, 4, 4, 6, 16)).astype(f32)
S = RNG.normal(size=16).astype(f32)


def batch_block(norm, x, r, s, **options):
    y, mean, variance = norm("batch", x * s, s, **options)
    return jax.nn.leaky_relu(y + r) * jax.nn.sigmoid(s), r * mean + variance


def group_block(norm, x, r, s):
    total = x + (r + s)
    return jax.nn.silu(norm("group", total, s, groups=4)), total


def masked_block(norm, x, r, s, **options):
    return batch_block(norm, x, r, s, mask=r[..., :1] > -0.5, **options)


def modulated_block(norm, x, r, s, **options):
    y, mean, variance = norm("batch", x, s, **options)
    return jnp.tanh(y * r.mean(range(1, r.ndim - 1), keepdims=True)), x * mean + variance


@pytest.mark.parametrize("name", WRAPS)
@pytest.mark.parametrize(
    "block",
    [
        batch_block,
        *(pytest.param(b, marks=pytest.mark.arithmetic) for b in (group_block, modulated_block)),
    ],
)
def test_around_fuse(path, block, name):
    shape = {"vmap twice": (2, 2, 4, 2, 3, 16), "vmap of the scale": (4, 24, 16)}.get(name, X.shape)
    x, r = X.reshape(shape), R.reshape(shape)
    check(block, x, r, S, implementation=path, wrap=WRAPS[name], tolerance=2e-4)


@pytest.mark.parametrize("block", [batch_block, group_block])
def test_vmap_inside_fuse(path, block):
    def function(norm, *arrays):
        return jax.vmap(functools.partial(block, norm), (0, 0, None))(*arrays)

    assert is_generated(fused(function), X, R, S)
    check(function, X, R, S, implementation=path, tolerance=1e-4)


def mesh_of(kind=AxisType.Auto):
    return jax.make_mesh((4,), ("i",), (kind,), devices=jax.devices("cpu"))


def in_parts(mapper):
    def wrap(function):
        def run(x, r, s):
            parts = (array.reshape(2, 2, *array.shape[1:]) for array in (x, r))
            return [
                y.reshape(x.shape)
                for y in mapper(function, in_axes=(0, 0, None), axis_name="i")(*parts, s)
            ]

        return run

    return wrap


def shard_map(check_vma):
    specs = {"in_specs": (P("i"), P("i"), P()), "out_specs": P("i"), "check_vma": check_vma}
    return lambda function: jax.shard_map(function, mesh=mesh_of(), **specs)


MAPS = {
    "shard_map": shard_map(True),
    "unchecked": shard_map(False),
    "vmap": in_parts(jax.vmap),
    "pmap": in_parts(functools.partial(jax.pmap, backend="cpu")),
}


def both_results(function):
    return jax.value_and_grad(
        lambda *args: sum(jnp.sin(y).sum() for y in function(*args)), (0, 1, 2)
    )


def check_synced(block, wrap, implementation=None, **options):
    synced = fused(functools.partial(block, axis_name="i", **options), implementation)
    assert is_generated(both_results(wrap(synced)), X, R, S)
    return jax.jit(both_results(wrap(synced)))(X, R, S)


@pytest.mark.filterwarnings("ignore:.*pmap")
@pytest.mark.parametrize("name", MAPS)
@pytest.mark.parametrize(
    "block",
    [
        batch_block,
        *(pytest.param(b, marks=pytest.mark.arithmetic) for b in (masked_block, modulated_block)),
    ],
)
def test_synced_equals_the_whole_batch(block, name):
    assert_close(
        check_synced(block, MAPS[name]),
        both_results(functools.partial(block, formula))(X, R, S),
        1e-4,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("block", [batch_block, masked_block, modulated_block])
def test_synced_on_the_kernels(block):
    expected = both_results(functools.partial(block, formula))(X, R, S)
    # With groups the split kernels run. Without, vmap's axis joins the batch.
    for groups in (None, [[0, 1]]):
        assert_close(
            check_synced(block, MAPS["vmap"], "cuda", axis_index_groups=groups), expected, 1e-4
        )


@pytest.mark.parametrize("name", ["shard_map", "vmap"])
def test_groups_of_devices(name):
    def halves(x, r, s):
        parts = (batch_block(formula, x[own], r[own], s) for own in (slice(2), slice(2, 4)))
        return [*map(jnp.concatenate, zip(*parts, strict=True))]

    groups = [[0], [1]] if name == "vmap" else [[0, 1], [2, 3]]
    actual = check_synced(batch_block, MAPS[name], axis_index_groups=groups)
    assert_close(actual, both_results(halves)(X, R, S), 1e-4)


def test_an_epilogue_adds_no_collective():
    def collectives(activation):
        def block(norm, x, r, s):
            return [activation(norm("batch", x, s, axis_name="i")[0] + r)]

        text = lower_for_cuda(both_results(MAPS["unchecked"](fused(block, "cuda"))), X, R, S)
        return re.findall(r"stablehlo\.(all_\w+|collective\w+)", text), "slab_region" in text

    built, generates = collectives(jax.nn.relu)
    assert built and not generates and collectives(jax.nn.gelu) == (built, True)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("block", [batch_block, group_block, masked_block, modulated_block])
def test_sharded_jit(block, kind):
    mesh, expected = mesh_of(kind), gradient(functools.partial(block, formula))(X, R, S)
    with jax.set_mesh(mesh), partitioning.recording() as choices:
        arrays = jax.device_put(
            [X, R, S], [NamedSharding(mesh, own) for own in (P("i"), P("i"), P())]
        )
        assert_close(jax.jit(gradient(fused(block)))(*arrays), expected, 1e-4)
    assert len(choices) >= 2 and all(shard and shard != shape for _, shape, shard in choices)
