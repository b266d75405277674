"""A GPU gets its own profile or a scaled one, and the fit can make one."""

import dataclasses
import itertools
import pathlib
import sys

import jax
import numpy as np
import pytest

import jax_norm
from jax_norm._cost import decision, profile
from jax_norm._cost.estimates import on_kernels, on_xla
from jax_norm._cost.profile import Gpu, Profile, profile_for
from jax_norm._cost.work import RowSizes, SlabSizes, Work

sys.path.insert(0, str(pathlib.Path(__file__).parents[2]))
from benchmarks.cost import fit
from benchmarks.cost.calls import Call, draw_bare_calls

pytestmark = [pytest.mark.weighs, pytest.mark.once]

H200 = profile_for("NVIDIA H200", None, is_alone=True)
CONSUMER = Gpu(128, 99 << 10, 72 << 20, 1e6, 41e6, 64)

SLABS = Work.of_a_bare_norm(SlabSizes(1, 2**18, 256, 1, 1, True), 2)
ROWS = dataclasses.replace(SLABS, sizes=RowSizes(2**16, 1024, 1))


def estimates(work, own):
    return np.array([side(work, own.gpu).microseconds(own) for side in (on_kernels, on_xla)])


def test_each_profile_has_a_coefficient_for_each_term_and_no_other():
    terms = on_kernels(SLABS, H200.gpu), on_kernels(ROWS, H200.gpu), on_xla(ROWS, H200.gpu)
    expected = {t.path: {*t.delays, *t.memory, *t.arithmetic} for t in terms}
    for file in profile.FOLDER.iterdir():
        own = Profile.from_json(file.read_text())
        assert {path: {*values} for path, values in own.coefficients.items()} == expected
        assert own.to_json() == file.read_text()


@pytest.mark.parametrize("work", [ROWS, SLABS], ids=["rows", "slabs"])
def test_an_unknown_gpu_scales_a_profile_by_its_properties(work):
    slower = profile_for("another", CONSUMER, is_alone=True)
    ratios = estimates(work, slower) / estimates(work, H200)
    assert all(ratios > 3) and all(ratios < H200.gpu.bytes_per_microsecond / 1e6 * 1.1)


def test_the_clocks_of_one_host_change_no_choice():
    faster = CONSUMER._replace(bytes_per_microsecond=1.1e6, instructions_per_microsecond=43e6)
    assert profile_for("another", CONSUMER, False).gpu == profile_for("another", faster, False).gpu
    assert profile_for(H200.name, faster, is_alone=True).gpu == H200.gpu


@pytest.mark.parametrize(
    ("gpu", "dtype", "path"),
    [(None, "float64", "kernel"), (CONSUMER, "float32", "kernel"), (CONSUMER, "float64", "JAX")],
)
def test_slow_float64_stays_with_xla(monkeypatch, gpu, dtype, path):
    monkeypatch.setattr(profile, "current", lambda: profile_for("another", gpu, is_alone=True))
    with jax.enable_x64():
        x = jax.ShapeDtypeStruct((8192, 1024), dtype)
        rows = jax_norm.explain(lambda x: jax.nn.gelu(jax_norm.layer_norm(jax.nn.gelu(x))), x).rows
    assert [row.path for row in rows] == [path]


def test_the_fit_recovers_the_profile_that_made_its_times():
    works = []
    for call in itertools.islice(draw_bare_calls(0), 200):
        with fit.on_the_kernels(call) as weighed:
            jax.eval_shape(call.function(None), *call.types())
        works += weighed
    samples = [fit.Sample(work, True, *estimates(work, H200)) for work in works]
    fitted = fit.fit("again", H200.gpu, samples)
    ratios = [estimates(work, fitted) / estimates(work, H200) for work in works]
    assert len(works) == 200 and np.abs(np.log(ratios)).mean() < 0.1


def test_the_fit_times_the_kernels_even_where_they_lose():
    work, (ours, xla) = fit.lower(Call("batch", (2, 40_000), neighbours="GELU after"))
    assert work.instructions > SLABS.instructions and ours.as_text() != xla.as_text()
    kernels, theirs = decision.Estimate.of(work)
    assert kernels > theirs


@pytest.mark.gpu
def test_cuda_describes_the_gpu_as_jax_does():
    gpu = profile.local_gpu()
    assert gpu.multiprocessors == jax.devices()[0].core_count
    assert 1e5 < gpu.bytes_per_microsecond < gpu.instructions_per_microsecond
