"""A list of custom calls that let commit 415a145 export a program still does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from support.hlo import allow

import jax_norm

pytestmark = pytest.mark.weighs

ROW, BATCH, GROUP = ([f"{kind}_forward", f"{kind}_backward"] for kind in ("row", "batch", "group"))
SPLIT = ["batch_stats", "batch_apply", "batch_backward_reduce", "batch_backward_apply"]
IMAGES = (16, 32, 32, 256)


def with_gelu(norm):
    return jax_norm.fuse(lambda x: jax.nn.gelu(norm(x)))


def synced(x):
    mesh = jax.make_mesh((1,), ("devices",), (jax.sharding.AxisType.Auto,))
    norm = with_gelu(lambda x: jax_norm.batch_norm(x, axis_name="devices")[0])
    return jax.shard_map(norm, mesh=mesh, in_specs=P("devices"), out_specs=P("devices"))(x)


def inference(x):
    ones = jnp.ones(x.shape[-1])
    return jax_norm.batch_norm_inference(x, ones, ones, implementation="cuda")


def group(count, **options):
    return lambda x: jax_norm.group_norm(x, num_groups=count, **options)


def masked(norm, **options):
    return lambda x: jax.tree.leaves(norm(x, mask=x > -1, **options))[0]


# The function, x's shape, and the names that the release needed.
CASES = {
    "layer": (with_gelu(jax_norm.layer_norm), IMAGES, ROW),
    "batch": (with_gelu(lambda x: jax_norm.batch_norm(x)[0]), IMAGES, BATCH),
    "synced": (synced, IMAGES, SPLIT),
    "inference": (with_gelu(inference), IMAGES, ["batch_apply", "batch_backward"]),
    "group": (with_gelu(group(32)), IMAGES, GROUP),
    "wide group": (with_gelu(group(1, implementation="cuda")), (2, 65536, 320), SPLIT),
    "tiny samples": (group(1), (65536, 4, 16), GROUP),
    "tiny samples, wide group": (group(1), (65536, 1, 256), SPLIT),
    "masked layer": (masked(jax_norm.layer_norm), IMAGES, []),
    "masked batch": (masked(jax_norm.batch_norm), IMAGES, []),
    "masked group": (masked(jax_norm.group_norm, num_groups=32), IMAGES, []),
}


def step_of(function):
    return jax.jit(jax.value_and_grad(lambda x: jnp.sin(function(x)).sum()))


def exported(function, shape, names):
    export = jax.export.export(step_of(function), platforms=["cuda"], disabled_checks=allow(*names))
    return export(jax.ShapeDtypeStruct(shape, jnp.float32))


@pytest.mark.parametrize("name", CASES)
def test_the_list_is_still_enough(name):
    function, shape, names = CASES[name]
    assert ("@jax_norm_" in exported(function, shape, names).mlir_module()) == bool(names)


def test_a_masked_norm_can_demand_its_kernel():
    function = masked(jax_norm.layer_norm, implementation="cuda")
    assert exported(function, IMAGES, ROW).mlir_module().count("@jax_norm_") == 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_the_export_computes_the_same_as_jit(name):
    function, shape, names = CASES[name]
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    _, actual = exported(function, shape, names).call(x)
    np.testing.assert_allclose(actual, step_of(function)(x)[1], atol=1e-3)
