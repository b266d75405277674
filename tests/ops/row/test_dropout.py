"""The mask depends on the key alone: not on the platform, dtype, sharding or mapping."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracles.batch import assert_close, bf16, f32
from oracles.row import SEED, kept, philox
from support.regions import is_generated

import jax_norm


def mask_of(x, key, implementation=None, rate=0.3):
    _, total = jax_norm.add_rms_norm(
        x, None, dropout_rate=rate, dropout_key=key, implementation=implementation
    )
    return total != 0


def test_the_oracle_is_philox():
    """The known answer of Random123 for a zero counter and key."""
    assert list(philox(0, 0, 0, 0)) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.parametrize("dtype", [f32, bf16])
@pytest.mark.parametrize("width", [5, 36, 267, 1024, 20_002])
def test_the_mask_is_the_documented_one(implementation, width, dtype):
    mask = jax.jit(mask_of, static_argnums=2)
    actual = mask(jnp.ones((3, 7, width), dtype), jax.random.key(SEED), implementation)
    np.testing.assert_array_equal(actual, kept((3, 7, width), 0.3))


def test_masks_look_independent():
    x = jnp.ones((1000, 1000))
    first, other_key = (np.array(mask_of(x, jax.random.key(seed))) for seed in (0, 1))
    _, both = jax_norm.add_rms_norm(
        x, None, parallel_x=2 * x, dropout_rate=0.3, dropout_key=jax.random.key(0)
    )
    other_branch = np.array(both) > 2
    others = [
        other_key,
        other_branch,
        np.roll(first, 1, 0),
        *(np.roll(first, n, 1) for n in (1, 8)),
    ]
    # Five standard deviations.
    assert abs(first.mean() - 0.7) < 0.0023 and abs(other_branch.mean() - 0.7) < 0.0023
    assert all(abs((first & other).mean() - 0.49) < 0.0032 for other in others)


def test_every_kind_of_key():
    x = jnp.ones((6, 64))
    np.testing.assert_array_equal(mask_of(x, jax.random.PRNGKey(SEED)), kept(x.shape, 0.3))
    first, second = (mask_of(x, jax.random.key(seed, impl="rbg")) for seed in (1, 2))
    assert (first != second).any()


@pytest.mark.parametrize("rate", [1e-9, 1 - 1e-9])
def test_extreme_rates(implementation, rate):
    mask = mask_of(jnp.ones((100, 100)), jax.random.key(0), implementation, rate)
    assert abs(mask.mean() - (1 - rate)) < 1e-3


def test_vmap_is_a_loop_and_equals_a_call_with_all_keys(implementation):
    x, keys = jnp.ones((4, 5, 40)), jax.random.split(jax.random.key(0), 4)
    looped = np.stack([mask_of(x[0], key, implementation) for key in keys])
    mapped = jax.vmap(lambda x, key: mask_of(x, key, implementation))
    np.testing.assert_array_equal(mapped(x, keys), looped)
    np.testing.assert_array_equal(mask_of(x, keys, implementation), looped)
    one_key = jax.vmap(lambda x: mask_of(x, keys[0], implementation))(x)
    np.testing.assert_array_equal(one_key, looped[[0, 0, 0, 0]])


def test_pmap_and_shard_map_equal_a_call_with_all_keys():
    devices = jax.devices("cpu")
    x, keys = jnp.ones((4, 5, 40)), jax.random.split(jax.random.key(0), 4)
    whole = mask_of(x, keys)
    np.testing.assert_array_equal(jax.pmap(mask_of, devices=devices)(x, keys), whole)
    mesh = jax.make_mesh((2,), ("d",), (AxisType.Auto,), devices=devices[:2])
    sharded = jax.shard_map(mask_of, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    np.testing.assert_array_equal(jax.jit(sharded)(x, keys), whole)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P("a"), P(None, "b"), P("a", "b"), P("a", None, "b")], ids=str)
def test_sharding_does_not_change_the_mask(spec, axis_type):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2, devices=jax.devices("cpu"))
    x = jax.device_put(np.ones((4, 6, 48), f32), NamedSharding(mesh, spec))
    with jax.set_mesh(mesh):
        np.testing.assert_array_equal(jax.jit(mask_of)(x, jax.random.key(SEED)), kept(x.shape, 0.3))


@pytest.mark.parametrize("dtype", [f32, bf16])
@pytest.mark.parametrize("width", [5, 36, 267, 1024, 20_002])
@pytest.mark.arithmetic
def test_a_generated_kernel_draws_the_same_masks(path, width, dtype):
    def block(implementation, x, other, gate):
        y, total = jax_norm.add_layer_norm(
            x,
            None,
            parallel_x=other,
            dropout_rate=0.3,
            parallel_dropout_rate=0.6,
            dropout_key=jax.random.key(SEED),
            implementation=implementation,
        )
        return y * gate, total

    arrays = np.random.default_rng(0).normal(size=(3, 3, 7, width)).astype(dtype)
    ours = jax_norm.fuse(functools.partial(block, path))
    assert is_generated(ours, *arrays)
    actual, expected = (
        jax.jit(lambda *arrays, f=f: (f(*arrays), jax.vjp(f, *arrays)[1](arrays[:2])))(*arrays)
        for f in (ours, functools.partial(block, "xla"))
    )
    assert_close(actual, jax.device_get(expected), 1e-4 if dtype == f32 else 3e-2)
    np.testing.assert_array_equal(actual[1][0] != 0, kept(arrays[0].shape, 0.3))
