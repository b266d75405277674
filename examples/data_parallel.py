"""Trains a small model on all devices with `accelerate`: under sharded `jit`, and under `pmap`.

Its batch norm is written by hand. Both ways take the same steps, so their losses agree.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jax_norm

STEPS, WIDTH = 40, 64


def loss_of(params: Any, x: jax.Array, targets: jax.Array, axis_name: str | None) -> jax.Array:
    def average(values: jax.Array) -> jax.Array:
        """Over the whole batch. Under sharded `jit`, that is the array's own axis."""
        return jax.lax.pmean(values.mean(0), axis_name) if axis_name else values.mean(0)

    hidden = x @ params["first"]
    centered = hidden - average(hidden)
    normalized = centered * jax.lax.rsqrt(average(centered**2) + 1e-5)
    hidden = jax.nn.relu(normalized * params["scale"] + params["bias"])
    return jnp.square(hidden @ params["last"] - targets).mean()


def step(params: Any, x: jax.Array, targets: jax.Array, axis_name: str | None = None) -> Any:
    loss, grads = jax.value_and_grad(jax_norm.accelerate(loss_of))(params, x, targets, axis_name)
    if axis_name:
        loss, grads = jax.lax.pmean((loss, grads), axis_name)
    return jax.tree.map(lambda p, g: p - 0.05 * g, params, grads), loss


def train_with_jit(params: Any, *batch: np.ndarray) -> list[float]:
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    sharded = jax.device_put(batch, NamedSharding(mesh, PartitionSpec("data")))
    params = jax.device_put(params, NamedSharding(mesh, PartitionSpec()))
    print(jax_norm.explain(loss_of, params, *sharded, None))
    run, losses = jax.jit(step), []
    for _ in range(STEPS):
        params, loss = run(params, *sharded)
        losses.append(float(loss))
    return losses


def train_with_pmap(params: Any, *batch: np.ndarray) -> list[float]:
    devices = jax.device_count()
    shards = [array.reshape(devices, -1, *array.shape[1:]) for array in batch]
    params = jax.tree.map(lambda p: np.stack([p] * devices), params)
    run, losses = jax.pmap(functools.partial(step, axis_name="data"), "data"), []
    for _ in range(STEPS):
        params, loss = run(params, *shards)
        losses.append(float(np.mean(loss)))
    return losses


def main() -> None:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((128 * jax.device_count(), 16), np.float32)
    targets = np.abs(x[:, 0]) + x[:, 1]
    params = {
        "first": rng.standard_normal((16, WIDTH), np.float32) / 4,
        "scale": np.ones(WIDTH, np.float32),
        "bias": np.zeros(WIDTH, np.float32),
        "last": np.zeros(WIDTH, np.float32),
    }
    for name, train in (("jit", train_with_jit), ("pmap", train_with_pmap)):
        losses = train(params, x, targets)
        print(f"{name} on {jax.device_count()} devices: loss {losses[0]:.5f} -> {losses[-1]:.5f}")


if __name__ == "__main__":
    main()
