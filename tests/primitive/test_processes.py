"""Several hosts, and programs that outlive their process."""

import json
import os
import socket
import subprocess
import sys
import uuid
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_norm
from jax_norm._primitive import partitioning

DEVICES = 4  # In all processes together.


def train(mode):
    """Each step's loss, and then the parameters and the last batch's variance."""
    rng = np.random.default_rng(0)
    batches = rng.normal(1, 2, (4, 16, 8)).astype(np.float32)
    params = {name: rng.normal(size=8).astype(np.float32) for name in ("gain", "scale", "bias")}
    axis_name = "devices" if mode == "pmap" else None

    def step(params, x):
        def loss_of(params):
            arrays = jnp.tanh(x * params["gain"]), params["scale"], params["bias"]
            y, moments = jax_norm.batch_norm(*arrays, activation="silu", axis_name=axis_name)
            return jnp.square(y - x).mean(), moments.var

        (loss, var), grads = jax.value_and_grad(loss_of, has_aux=True)(params)
        loss, grads = jax.lax.pmean((loss, grads), axis_name) if axis_name else (loss, grads)
        return jax.tree.map(lambda p, g: p - 0.5 * g, params, grads), loss, var

    mesh = jax.make_mesh((jax.device_count(),), ("devices",), (AxisType.Auto,))
    history = []
    for batch in batches:
        own = np.split(batch, jax.process_count())[jax.process_index()]
        if mode == "pmap":
            run = jax.pmap(step, axis_name, in_axes=(None, 0))
            results = jax.device_get(run(params, own.reshape(jax.local_device_count(), -1, 8)))
            params, loss, var = jax.tree.map(lambda copies: copies[0], results)
        elif mode == "jit":
            x = jax.make_array_from_process_local_data(NamedSharding(mesh, P("devices")), own)
            run = jax.jit(step, out_shardings=NamedSharding(mesh, P()))
            params, loss, var = jax.device_get(run(params, x))
        else:
            params, loss, var = jax.device_get(jax.jit(step)(params, batch))
        history.append(loss)
    return np.concatenate([history, *params.values(), var]).tolist()


def start(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, __file__, *map(str, arguments)],
        env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(*processes):
    try:
        outputs = [process.communicate(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert all(process.returncode == 0 for process in processes), outputs
    return [json.loads(stdout.splitlines()[-1]) for stdout, _ in outputs]


def test_two_processes_train_as_one():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    expected = train("alone")
    for results in finish(*(start("host", port, index) for index in range(2))):
        for mode in ("pmap", "jit"):
            np.testing.assert_allclose(results[mode], expected, rtol=1e-4, atol=1e-5)


def test_the_persistent_cache_hits_in_a_second_process(tmp_path):
    (first,), (second,) = (finish(start("cache", tmp_path)) for _ in range(2))
    assert first["misses"] > 0 and second["misses"] == 0 and second["hits"] > 0
    assert first["results"] == second["results"]


def run_host(port, index):
    jax.config.update("jax_num_cpu_devices", DEVICES // 2)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        int(index),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    assert jax.device_count() == DEVICES
    return {mode: train(mode) for mode in ("pmap", "jit")}


def run_with_cache(folder):
    jax.config.update("jax_num_cpu_devices", DEVICES)
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    events = []
    jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split("_")[-1]))
    return {"results": train("jit"), "hits": events.count("hits"), "misses": events.count("misses")}


if __name__ == "__main__":
    with partitioning.recording(), mock.patch.object(uuid, "uuid4", str):  # As for CUDA.
        print(json.dumps({"host": run_host, "cache": run_with_cache}[sys.argv[1]](*sys.argv[2:])))
