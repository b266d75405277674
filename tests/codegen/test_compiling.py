"""Generated kernels compile side by side, and for any GPU. Most of this needs none."""

import concurrent.futures
import functools
import subprocess
import sys
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from oracles.batch import f32, lower_for_cuda
from oracles.random_regions import random_region
from oracles.region import draw_gradients, fused, step

import jax_norm
from jax_norm._primitive import upcoming
from jax_norm._runtime import compiler, extension


@pytest.mark.once
@pytest.mark.parametrize("seed", range(4))
def test_random_regions_for_an_unknown_gpu_have_ptx(seed, monkeypatch, real_target_of):
    monkeypatch.setattr(extension, "target_of", real_target_of)
    function, arrays = random_region(seed)
    ours = fused(function, "cuda")
    text = lower_for_cuda(functools.partial(step, ours), arrays, draw_gradients(ours, arrays))
    assert text.count("@jax_norm_row_region") == text.count(".target sm_80") >= 2


def test_a_programs_kernels_compile_side_by_side(monkeypatch):
    monkeypatch.setattr(extension, "target_of", lambda _: extension.Target((90,), False))

    def function(norm, x):
        for k in range(3):
            x = jnp.cumsum(jnp.sin(norm("rms", x)) * (k + 0.123), 0)
        return x.sum()

    for wrap, count in ((lambda f: f, 3), (jax.value_and_grad, 6)):
        all_started = threading.Barrier(count)
        upcoming.start_all(None)
        monkeypatch.setattr(
            compiler, "start", functools.cache(functools.partial(wait, all_started))
        )
        lower_for_cuda(wrap(fused(function, "cuda")), np.ones((4, 8), f32))


def test_a_note_from_inside_a_shard_map_is_not_run_outside_it():
    def synced(x):
        return jax_norm.batch_norm(x, axis_name="a", activation=jax.nn.gelu)[0]

    def function(x):
        y = jax_norm.layer_norm(x, activation=jax.nn.gelu)
        return jax.shard_map(synced, mesh=mesh, in_specs=P("a"), out_specs=P("a"))(y)

    mesh = jax.make_mesh((2,), ("a",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    assert "jax_norm_slab_region" in lower_for_cuda(function, np.ones((64, 32), f32))


def tanh_of_a_norm(x):
    return jax_norm.rms_norm(x, activation=jnp.tanh, implementation="cuda")


@pytest.mark.parametrize(
    ("chips", "expected"),
    [
        ((86,), [(86, "cubin")]),
        ((80, 90), [(90, "cubin"), (80, "ptx")]),
        ((91,), [(90, "cubin"), (80, "ptx")]),
        ((990,), [(max(compiler.architectures()), "cubin"), (80, "ptx")]),
    ],
    ids=str,
)
def test_a_gpu_that_nvrtc_does_not_know_gets_ptx(monkeypatch, chips, expected):
    upcoming.start_all(None)
    monkeypatch.setattr(extension, "target_of", lambda _: extension.Target(chips, False))
    with mock.patch.object(compiler, "start", wraps=compiler.start) as start:
        text = lower_for_cuda(lambda x: tanh_of_a_norm(x), np.ones((4, 8), f32))
    assert {call.args[2:] for call in start.call_args_list} == {*expected}
    assert (".target sm_80" in text) == (len(expected) == 2)


@pytest.mark.gpu
def test_a_program_for_this_gpu_needs_no_ptx():
    text = jax.jit(tanh_of_a_norm).lower(np.ones((4, 8), f32)).as_text()
    assert "cubin = " in text and ".target" not in text


def wait(barrier, *_):
    """A future that only ends once all have started."""
    pool = concurrent.futures.ThreadPoolExecutor(1)
    return pool.submit(lambda: bytes([barrier.wait(timeout=20)]))


THREADS = """
import concurrent.futures, sys, time
from jax_norm._runtime import compiler

def finds_all_of_it(delay):
    time.sleep(delay / 50)
    compiler.require()
    return hasattr(sys.modules["cuda.core"], "Program")

with concurrent.futures.ThreadPoolExecutor(32) as pool:
    assert all(pool.map(finds_all_of_it, range(32)))
"""


@pytest.mark.once
def test_threads_that_start_together_wait_for_the_compiler_to_load():
    subprocess.run([sys.executable, "-c", THREADS], check=True)
