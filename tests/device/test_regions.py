"""What only a GPU can show of generated kernels: plans, saved programs, the handler's checks."""

import contextlib
import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles.batch import assert_close, bf16, f32
from oracles.random_regions import random_region
from oracles.region import (
    cast,
    check,
    draw_gradients,
    fused,
    rope,
    turn_halves,
)
from support.devices import KINDS, pretending, repeated

from jax_norm._backends.codegen import attributes
from jax_norm._runtime import extension

pytestmark = pytest.mark.gpu

EACH = 5  # Regions in one test.


@pytest.mark.parametrize("first", range(100, 400, EACH))
def test_random_regions(first):
    for seed in range(first, first + EACH):
        rng = np.random.default_rng([seed, 1])
        width = int(2 ** rng.uniform(1, 12)) * (1, 4, 8)[seed % 3]
        function, arrays = random_region(seed, int(2 ** rng.uniform(8, 17)), [width])
        device = [None, None, (2, 99), (7, 163)][rng.integers(4)]
        try:
            with pretending(*device) if device else contextlib.nullcontext():
                check(function, *arrays, implementation="cuda")
        except Exception as error:
            error.add_note(f"seed {seed}, device {device}: {[(a.shape, a.dtype) for a in arrays]}")
            raise


def everything(norm, x, r, keep, gain, first, second, third, angles):
    x, r = cast(x, f32), cast(r, f32)
    total = jnp.where(keep, r, 0.5) + gain * norm("rms", jnp.exp(x / 4), first)
    y = norm("layer", total, second, third)
    if y.shape[-1] % 8 == 0:
        y = rope(turn_halves, y, *jax.lax.stop_gradient((jnp.sin(angles), jnp.cos(angles))))
    return cast(y, bf16), jax.lax.stop_gradient(y.max())


def arrays_for(rows, width):
    rng = np.random.default_rng(0)
    x, r = rng.standard_normal((2, 2, rows, width), f32).astype(bf16)
    smaller = [(2, rows, 1), width, width, width, (rows, width // 16 * 8)]
    return x, r, rng.random(x.shape) < 0.9, *(rng.standard_normal(own, f32) for own in smaller)


@pytest.mark.sanitize
@pytest.mark.parametrize("more", [0, 4, 1])
@pytest.mark.parametrize("kind", KINDS)
def test_every_plan(kind, more):
    width, device = KINDS[kind]
    with pretending(*device):
        arrays = arrays_for(max(60_000 // width, 3) | 1, width // 8 * 8 + more)
        check(everything, *arrays, implementation="cuda")


@pytest.mark.parametrize("width", [64, 67])
def test_operands_that_start_anywhere(width):
    def function(norm, *parents):
        cuts = (parent[1:].reshape(own.shape) for parent, own in zip(parents, arrays, strict=True))
        return everything(norm, *cuts)

    arrays = arrays_for(256, width)
    check(function, *(np.pad(array.ravel(), (1, 0)) for array in arrays), implementation="cuda")


def test_results_repeat_bit_for_bit_with_and_without_graphs():
    x, r, keep, *others = arrays_for(2000, 1024)
    function = fused(everything, "cuda")
    given = draw_gradients(function, (x, r, keep, *others))
    repeated(lambda arrays: list(function(*arrays[:2], keep, *arrays[2:])), (x, r, *others), given)


def test_the_driver_compiles_the_ptx_that_is_for_another_gpu(monkeypatch):
    monkeypatch.setattr(extension, "target_of", lambda _: extension.Target((80,), True))
    jax.clear_caches()
    check(everything, *arrays_for(3, 12_000), implementation="cuda")


CACHED = """
import jax, numpy as np, jax_norm
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
x = np.linspace(-1, 2, 64, dtype=np.float32).reshape(2, 32)
y = jax.jit(lambda x: jax_norm.rms_norm(x, activation=jax.nn.elu, implementation="cuda"))(x)
z = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)
np.testing.assert_allclose(y, np.where(z > 0, z, np.expm1(z)), 1e-5)
print(any(hits))
"""


def test_the_persistent_cache_hits_in_a_second_process(tmp_path):
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    run = functools.partial(subprocess.check_output, env=environment, text=True)
    assert [run([sys.executable, "-c", CACHED]).strip() for _ in range(2)] == ["False", "True"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"abi": np.int32(0)}, "abi is not this release's"),
        ({"architecture": np.int32(70), "digest": "other"}, "compiled for another kind of GPU"),
        ({"roles": np.array([1])}, "roles must have an entry for each buffer"),
        ({"roles": np.array([1, 1, 5])}, "buffer 1 does not fit its role"),
        ({"element_bytes": np.array([2, 4, 4])}, "buffer 0 does not fit its role"),
        ({"vector_size": np.int32(8)}, "vector_size does not fit the width"),
        ({"shared_sums": np.int32(1)}, "shared_sums is out of range"),
    ],
)
def test_the_handler_checks_again(monkeypatch, fault, message):
    start, x = attributes.start, np.ones((4, 12), f32)

    def run():
        function = fused(lambda norm, x, s: jnp.tanh(norm("rms", x, s)), "cuda")
        jax.clear_caches()
        return np.asarray(jax.jit(function)(x, x[0]))

    with monkeypatch.context() as patch, pytest.raises(Exception, match=f"jax_norm: .*{message}"):
        patch.setattr(attributes, "start", lambda *args: lambda: start(*args)() | fault)
        run()
    assert_close(run(), np.tanh(x))
