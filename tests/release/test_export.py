"""`jax.export` gives plain StableHLO, unless `implementation="cuda"` demands a built kernel."""

import functools
import pickle
import re
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles.batch import assert_close
from support.hlo import allow

import jax_norm

X = np.random.default_rng(0).standard_normal((4, 6, 6, 16), np.float32)

BUILT = {
    "row": jax_norm.layer_norm,
    "batch": lambda x, **options: jax_norm.batch_norm(x, **options)[0],
    "group": functools.partial(jax_norm.group_norm, num_groups=2),
}
GENERATED = {
    "activation": functools.partial(jax_norm.layer_norm, activation=jax.nn.gelu),
    "mask": lambda x, **options: jax_norm.batch_norm(x, mask=x > -1, **options)[0],
    "neighbours": jax_norm.fuse(lambda x, **options: jnp.tanh(jax_norm.rms_norm(x, **options))),
}

LOAD = """
import pickle, sys
sys.modules["jax_norm"] = None
import jax, numpy as np
data, arrays, expected = pickle.load(sys.stdin.buffer)
for actual, right in zip(jax.export.deserialize(data).call(*arrays), expected, strict=True):
    np.testing.assert_allclose(actual, right, 1e-3, 1e-4)
"""


class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.BatchNorm(use_running_average=False)(x) + x)
        return nn.gelu(nn.LayerNorm()(nn.silu(nn.GroupNorm(2)(x))))


def step_of(norm, implementation=None):
    return jax.jit(
        jax.value_and_grad(lambda x: jnp.sin(norm(x, implementation=implementation)).sum())
    )


@pytest.mark.parametrize("device_kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_accelerated_training_step_loads_without_jax_norm(device_kind):
    variables = Model().init(jax.random.key(0), X)
    leaves, tree = jax.tree.flatten(variables)

    def loss(leaves, x):
        y, state = Model().apply(tree.unflatten(leaves), x, mutable=["batch_stats"])
        return jnp.square(y - x).mean(), state

    def step(loss):
        return jax.jit(lambda *args: jax.tree.leaves(jax.value_and_grad(loss, has_aux=True)(*args)))

    assert [row.path for row in jax_norm.explain(loss, leaves, X).rows] == ["kernel"] * 3
    exported = jax.export.export(step(jax_norm.accelerate(loss)), platforms=["cpu", "cuda"])(
        leaves, X
    )
    assert "custom_call" not in exported.mlir_module()
    data = exported.serialize(), *jax.device_get(((leaves, X), step(loss)(leaves, X)))
    subprocess.run([sys.executable, "-c", LOAD], input=pickle.dumps(data), check=True)


@pytest.mark.parametrize("name", [*BUILT, *GENERATED])
def test_a_norm_exports_as_plain_jax(name):
    norm = (BUILT | GENERATED)[name]
    exported = jax.export.export(step_of(norm), platforms=["cpu", "cuda"])(X)
    assert "custom_call" not in exported.mlir_module()
    assert_close(exported.call(X), jax.device_get(step_of(norm, "xla")(X)), 1e-4)


def export_built(name):
    allowed = allow(f"{name}_forward", f"{name}_backward")
    step = step_of(BUILT[name], "cuda")
    return jax.export.export(step, platforms=["cuda"], disabled_checks=allowed)(X)


@pytest.mark.parametrize("name", BUILT)
def test_a_built_kernel_can_be_demanded(name):
    calls = re.findall(r"custom_call @jax_norm_(\w+)", export_built(name).mlir_module())
    assert sorted(calls) == [f"{name}_backward", f"{name}_forward"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", BUILT)
def test_a_saved_built_kernel_runs(name):
    loaded = jax.export.deserialize(export_built(name).serialize())
    assert_close(loaded.call(X), jax.device_get(step_of(BUILT[name], "xla")(X)), 1e-4)


@pytest.mark.parametrize("name", GENERATED)
def test_a_generated_kernel_cannot_be_demanded(name):
    with pytest.raises(ValueError, match=r"cannot save a generated kernel.*Leave `implementation`"):
        jax.export.export(step_of(GENERATED[name], "cuda"), platforms=["cuda"])(X)
