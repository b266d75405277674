"""`accelerate` finds norms inside JAX's control flow and transforms, and over several devices."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from oracles.as_written import accelerated, check, found_in
from oracles.batch import assert_close, f32

import jax_norm

RNG = np.random.default_rng(0)
X = RNG.normal(size=(4, 6, 5, 8)).astype(f32) + np.arange(4, dtype=f32).reshape(4, 1, 1, 1)
S = RNG.normal(size=8).astype(f32)


def block(x, scale):
    return jax.nn.relu(jax.nn.standardize(x, -1, epsilon=1e-5) * scale)


def on_two_devices(kind=AxisType.Auto):
    return jax.make_mesh((2,), ("a",), (kind,), devices=jax.devices("cpu")[:2])


def sharded(function, check_vma=True, out_specs=P("a")):  # noqa: B008
    specs = {"in_specs": (P("a"), P()), "out_specs": out_specs}
    return jax.shard_map(function, mesh=on_two_devices(), **specs, check_vma=check_vma)


WRAPPERS = {
    "jit": lambda f: jax.jit(lambda x, s: f(jnp.cumsum(x, 0), s)),
    "scan": lambda f: lambda x, s: lax.scan(lambda x, k: (f(x, s * k), None), x, s[:2])[0],
    "cond": lambda f: lambda x, s: lax.cond(s[0] < 100, f, lambda x, s: x, x, s),
    "checkpoint": jax.checkpoint,
    "vmap": lambda f: jax.vmap(f, (1, None), 1),
    "vmap of the scale": lambda f: lambda x, s: jax.vmap(f)(x, s * x[:, 0, 0]),
    "shard_map": sharded,
    "shard_map without vma": lambda f: sharded(f, check_vma=False),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_inside(name):
    function = WRAPPERS[name](block)
    (row,) = jax_norm.explain(function, X, S).rows
    assert (row.norm, row.path) == ("layer_norm", "kernel") and "relu" in row.fused
    check(function, X, S)


@pytest.mark.parametrize("name", WRAPPERS)
def test_around(name):
    check(block, X, S, wrap=WRAPPERS[name])


def test_inside_while_loop():
    def function(x, s):
        return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, block(c[1], s)), (0, x))[1]

    assert found_in(function, X, S) == ["layer_norm"]
    assert_close(jax.jit(accelerated(function))(X, S), function(X, S), 2e-5)


@pytest.mark.parametrize("policy", [None, jax.checkpoint_policies.save_only_these_names("y")])
def test_inside_checkpoint_under_remat3(policy):
    def named(x, s):
        return jax.ad_checkpoint.checkpoint_name(block(x, s), "y") * x

    before = jax.config.values["jax_remat3"]
    jax.config.update("jax_remat3", True)
    try:
        function = jax.checkpoint(named, policy=policy)
        assert found_in(function, X, S) == ["layer_norm"]
        check(function, X, S)
    finally:
        jax.config.update("jax_remat3", before)


def test_not_inside_a_pallas_kernel():
    from jax.experimental import pallas

    def kernel(x, s, y):
        y[...] = block(x[...], s[...])

    function = pallas.pallas_call(kernel, jax.ShapeDtypeStruct(X.shape, f32), interpret=True)
    assert found_in(function, X, S) == []


def test_second_derivatives_and_forward_mode():
    def derivatives(function):
        gradient = jax.grad(lambda x: jnp.sin(function(x, S)).sum())
        return jax.jit(lambda x: jax.jvp(gradient, (x,), (jnp.cos(x),)))(X)

    assert_close(derivatives(accelerated(block)), derivatives(block), 1e-4)


def two_passes(x, scale, groups=None):
    def average(v):
        return lax.pmean(v.mean((0, 1)), "a", axis_index_groups=groups)

    mean = average(x)
    variance = average(jnp.square(x - mean))
    return (x - mean) * lax.rsqrt(variance + 1e-5) * scale, mean, variance


def flax(x, scale, groups=None):
    layer = nn.BatchNorm(False, use_bias=False, axis_name="a", axis_index_groups=groups, momentum=0)
    state = {"mean": jnp.zeros(8), "var": jnp.ones(8)}
    variables = {"params": {"scale": scale}, "batch_stats": state}
    y, new = layer.apply(variables, x, mutable="batch_stats")
    return y, new["batch_stats"]["mean"], new["batch_stats"]["var"]


SYNCS = {
    "pmap": lambda f: jax.pmap(f, "a", in_axes=(0, None), devices=jax.devices("cpu")),
    "vmap": lambda f: jax.vmap(f, (0, None), axis_name="a"),
    "shard_map": lambda f: sharded(lambda x, s: f(x[0], s), out_specs=(P("a"), P(), P())),
    "shard_map without vma": lambda f: sharded(lambda x, s: f(x[0], s), False),
}


@pytest.mark.parametrize("is_around", [False, True], ids=["inside", "around"])
@pytest.mark.parametrize("sync", SYNCS)
@pytest.mark.parametrize("norm", [two_passes, flax])
def test_moments_that_pass_through_pmean_make_a_synced_batch_norm(norm, sync, is_around):
    mapped = SYNCS[sync](jax_norm.accelerate(norm) if is_around else norm)
    rewritten = jax.make_jaxpr(mapped if is_around else jax_norm.accelerate(mapped))(X, S)
    assert "Region(batch_norm" in str(rewritten) and "reduce_sum" not in str(rewritten)
    if is_around:
        check(norm, X, S, wrap=SYNCS[sync])
    else:
        check(mapped, X, S)


@pytest.mark.parametrize("norm", [two_passes, flax])
def test_groups_of_devices(norm):
    function = SYNCS["pmap"](lambda x, scale: norm(x, scale, [[0, 3], [1, 2]]))
    assert found_in(function, X, S) == ["batch_norm"]
    check(function, X, S)


def test_a_local_mean_with_a_shared_variance_is_left():
    def norm(x, scale):
        mean = x.mean((0, 1))
        variance = lax.pmean(jnp.square(x - mean).mean((0, 1)), "a")
        return (x - mean) * lax.rsqrt(variance + 1e-5) * scale

    assert {*found_in(SYNCS["pmap"](norm), X, S)} == {"near miss"}
    check(SYNCS["pmap"](norm), X, S)


@pytest.mark.parametrize(
    ("spec", "path"), [(P("a"), "kernel"), (P(None, None, None, "a"), "JAX")], ids=str
)
def test_explicit_axes(spec, path):
    with jax.set_mesh(on_two_devices(AxisType.Explicit)):
        x = jax.device_put(X, spec)
        assert [row.path for row in jax_norm.explain(block, x, S).rows] == [path]
        y = jax.jit(accelerated(block))(x, S)
        assert y.sharding.is_equivalent_to(x.sharding, 4)
    assert_close(y, block(X, S), 2e-5)
