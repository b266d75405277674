"""Generated kernels compile, spill nothing, and leave XLA no work. This needs no GPU."""

import concurrent.futures
import functools
import math
import pathlib
import re
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles.batch import f32, lower_for_cuda
from oracles.random_regions import random_region
from oracles.region import draw_gradients, fused, left_to_xla, step
from support.hlo import allow
from support.machine_code import cuobjdump

from jax_norm._codegen import compiler
from jax_norm._primitive import upcoming

sys.path.insert(0, str(pathlib.Path(__file__).parents[2]))
from benchmarks import neighbours
from benchmarks.regions import REGIONS


@pytest.fixture
def compiled(monkeypatch):
    """The kernels that are lowered meanwhile, as futures."""
    upcoming.start_all(None)  # Other tests' notes.
    futures, start = {}, compiler.start

    def record(source, *target):
        return futures.setdefault(source, start(source, *target))

    monkeypatch.setattr(compiler, "start", record)
    return futures


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.arithmetic] * (i % 4 != 0)) for i, n in enumerate(REGIONS)],
)
def test_the_benchmarks_regions(name, compiled, tmp_path):
    region = REGIONS[name]
    run = neighbours.step_of(region, neighbours.ours(region))
    text = lower_for_cuda(run, *neighbours.step_types(region))
    calls = 1 if region.passes[1] is None else 2
    assert len(re.findall(r'handler = "jax_norm_\w+_region"', text)) == len(compiled) == calls
    assert not left_to_xla(text, math.prod(region.shape) // 2)
    for future in compiled.values():
        (tmp_path / "kernel.cubin").write_bytes(future.result())
        assert any(
            f".text.{name}\0".encode() in future.result()
            for name in re.findall(r'symbol = "(\w+)"', text)
        )
        usage = cuobjdump("--dump-resource-usage", file=tmp_path / "kernel.cubin")
        assert re.findall(r"STACK:(\d+)", usage) == ["0"]
        code = cuobjdump("--dump-sass", file=tmp_path / "kernel.cubin")
        assert not re.search(r"LDGSTS[^;]*desc\[UR\d*[13579]\]", code)  # See test_machine_code.py.


@pytest.mark.once
@pytest.mark.parametrize("seed", range(4))
def test_random_regions_export_with_ptx(seed):
    function, arrays = random_region(seed)
    ours = fused(function, "cuda")
    allowed = allow("row_forward", "row_backward")
    run = jax.jit(lambda *args: jax.tree.leaves(step(ours, *args)))
    export = jax.export.export(run, platforms=["cuda"], disabled_checks=allowed)
    text = export(arrays, draw_gradients(ours, arrays)).mlir_module()
    assert text.count('handler = "jax_norm_row_region"') == text.count(".target sm_80") >= 2


def test_a_programs_kernels_compile_side_by_side(monkeypatch):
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


def wait(barrier, *_):
    """A future that only ends once all have started."""
    pool = concurrent.futures.ThreadPoolExecutor(1)
    return pool.submit(lambda: bytes([barrier.wait(timeout=20)]))


THREADS = """
import concurrent.futures, sys, time
from jax_norm._codegen import compiler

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
