"""Whole models with `accelerate`, under the shardings that people train with."""

import functools
import math
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support.hlo import QUICK_COMPILING, compiled_text, kernel_calls, moved_bytes, on

import jax_norm
from benchmarks.models import zoo
from benchmarks.models.training import draw_batch, draw_like, loss_of, step_of
from jax_norm._primitive import partitioning

CASES = [
    (name, how) for name in ("resnet50", "convnext", "qwen3", "dit") for how in ("data", "fsdp")
]
CASES += [("qwen3", "tensor")]
DEVICES = {"data": [8], "fsdp": [64], "tensor": [8, 64]}
TENSOR_PARALLEL = 4


def mesh_shape(how, devices):
    return (devices // TENSOR_PARALLEL, TENSOR_PARALLEL) if how == "tensor" else (devices, 1)


def spec_of(how, mesh, path, array):
    if how == "fsdp" and array.shape[-1] % mesh.size == 0:
        return P(*[None] * (array.ndim - 1), "a")
    if how == "tensor" and path[-1].key == "kernel":
        ends_a_branch = path[-2].key in ("Dense_3", "Dense_4")
        return P(None, "b") if ends_a_branch else P(None, None, "b")
    return P()


def text_of(name, how, mesh, line):
    entry = zoo.ZOO[name]
    model = entry.model(zoo.Norms())
    # With fewer samples, XLA would take some of a shard's forward calls for being small.
    x = jax.ShapeDtypeStruct((256, *entry.shape[1:]), entry.dtype)
    variables = jax.tree.map_with_path(
        lambda path, array: on(mesh, array, spec_of(how, mesh, path, array)),
        jax.eval_shape(model.init, jax.random.key(0), x),
    )
    places = jax.tree.map(lambda array: array.sharding, variables)
    step = jax.jit(
        step_of(line(functools.partial(loss_of, model.apply))), out_shardings=(places, None)
    )
    batch = (on(mesh, array, P("a")) for array in (x, jax.ShapeDtypeStruct(x.shape[:1], jnp.int32)))
    return compiled_text(step, variables, *batch)


def count_outputs(text):
    """The calls that write more than statistics, so not the first of two split kernels."""
    results = (re.search(r'results = "(.*?)"', call[2])[1].split() for call in kernel_calls(text))
    only_sums = re.compile(r"mean|var|dscale|dbias|workspace|node\d+")  # A generated one has nodes.
    return sum(not all(map(only_sums.fullmatch, names)) for names in results)


@functools.cache
def count_on_one_device(name, mesh):
    return count_outputs(text_of(name, "data", mesh, jax_norm.accelerate))


@pytest.mark.parametrize(
    ("name", "how", "devices"),
    [(name, how, devices) for name, how in CASES for devices in DEVICES[how]],
)
def test_every_kernel_stays_and_no_more_is_communicated(h100s, name, how, devices):
    mesh = h100s(*mesh_shape(how, devices))
    stock, ours = (text_of(name, how, mesh, line) for line in (lambda f: f, jax_norm.accelerate))
    before, after = moved_bytes(stock), moved_bytes(ours)
    print(f"{name} {how} {devices}: {count_outputs(ours)} calls, {sum(after) / sum(before):.4f}")
    assert count_outputs(ours) == count_on_one_device(name, h100s(1)) > 0
    assert sum(after) <= 1.05 * sum(before)
    # That is less than any activation of these models' shards, but for the last few. Sizes count
    # once, because XLA groups the gradients' collectives differently in each program.
    before, after = ({size for size in sizes if size >= 2**20} for sizes in (before, after))
    assert len(after) <= len(before)


@pytest.mark.parametrize("name", dict(CASES))
def test_eight_cpu_devices_train_as_one(name):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "XLA_FLAGS": QUICK_COMPILING}
    subprocess.run([sys.executable, __file__, name], env=environment, check=True)


def compare_on_cpus(name):
    """In float32. A deep random network magnifies rounding, so the measure is what XLA's does."""
    zoo.BF16 = jnp.float32
    for layer in (zoo.Dense, zoo.Linear, zoo.Conv):
        layer.keywords["dtype"] = jnp.float32
    entry = zoo.ZOO[name]
    model = entry.model(zoo.Norms())
    shape = (16, 32, 32, 3) if len(entry.shape) == 4 else (8, 8, entry.shape[-1])
    batch = draw_batch(shape, jnp.float32)
    variables = draw_like(jax.eval_shape(model.init, jax.random.key(0), batch[0]))

    def change(line, *arguments):
        new, loss = jax.jit(step_of(line(functools.partial(loss_of, model.apply))))(*arguments)
        pairs = zip(*map(jax.tree.leaves, (new, variables)), strict=True)
        return float(loss), np.concatenate([np.ravel(a) - np.ravel(b) for a, b in pairs])

    alone = change(lambda f: f, variables, *batch)
    for how in (how for its_name, how in CASES if its_name == name):
        arguments = sharded(how, variables, batch)
        stock = change(lambda f: f, *arguments)
        with partitioning.recording() as choices:
            ours = change(jax_norm.accelerate, *arguments)
        # At these sizes FSDP's weights outweigh some activations, so XLA shards their channels.
        assert (any if how == "fsdp" else all)(shard for *_, shard in choices) and choices
        noise, error = (
            np.linalg.norm(step - alone[1]) / np.linalg.norm(alone[1]) for _, step in (stock, ours)
        )
        print(f"{name} {how}: the step is off by {error:.1e}, and XLA's own by {noise:.1e}")
        assert math.isclose(ours[0], alone[0], rel_tol=1e-4) and error <= 1e-4 + 4 * noise


def sharded(how, variables, batch):
    mesh = jax.make_mesh(mesh_shape(how, 8), ("a", "b"), (AxisType.Auto,) * 2)
    places = jax.tree.map_with_path(
        lambda path, array: jax.NamedSharding(mesh, spec_of(how, mesh, path, array)), variables
    )
    return jax.device_put(variables, places), *jax.device_put(
        batch, jax.NamedSharding(mesh, P("a"))
    )


if __name__ == "__main__":
    compare_on_cpus(*sys.argv[1:])
