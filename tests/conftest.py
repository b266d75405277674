import dataclasses
import gc
import os
from unittest import mock

# Several test processes share a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("KERAS_BACKEND", "jax")

import jax
import pytest

from jax_norm._cost import decision
from jax_norm._primitive import marker
from jax_norm._rewrite.softmax import search
from jax_norm._runtime import extension

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_traceback_in_locations_limit", 0)  # They make lowering slower.
pytest.register_assert_rewrite("oracles", "support")

from support import devices, sample  # noqa: E402
from support.hlo import QUICK_COMPILING  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU")
    parser.addoption("--plan-for", choices=devices.DEVICES, help="plan launches as for that GPU")
    parser.addoption("--sample", action="store_true", help="run each parameter's value only once")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--sample"):
        items[:] = sample.each_value_once(items)


def pytest_sessionstart(session):
    gc.set_threshold(100_000, 50, 1000)  # JAX's caches grow large, and each collection walks them.
    # The flags are set only while the backend starts, so subprocesses keep the defaults.
    flags = "" if session.config.getoption("--require-gpu") else QUICK_COMPILING
    flags = f"{flags} {os.environ.get('XLA_FLAGS', '')}".strip()  # XLA takes " " for a file's name.
    with mock.patch.dict(os.environ, XLA_FLAGS=flags):
        jax.jit(lambda: 0)()


def pytest_runtest_setup(item):
    devices.plan_for(item.config.getoption("--plan-for"))
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        stop = pytest.fail if item.config.getoption("--require-gpu") else pytest.skip
        stop("needs an NVIDIA GPU")
    if item.get_closest_marker("gpu"):
        extension.require()  # Its verdict is kept, so it must see the GPU before a test fakes one.


@pytest.fixture(autouse=True)
def device(request):
    """Tests run on the CPU unless they are marked `gpu`."""
    platform = "gpu" if request.node.get_closest_marker("gpu") else "cpu"
    with jax.default_device(jax.devices(platform)[0]):
        yield


@pytest.fixture(
    params=[pytest.param(None, id="jax"), pytest.param("cuda", id="cuda", marks=pytest.mark.gpu)]
)
def path(request):
    """The `implementation` for a region: its program in plain JAX, and its generated kernels."""
    return request.param


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def platform(request, monkeypatch):
    """For norms that `accelerate` finds. On the GPU, each of them demands its kernel."""
    if request.param == "gpu":
        call, obstacles = marker.call_or_mark, search.with_obstacles

        def demanding(region, arrays):
            if marker.marking_for.value:
                region = dataclasses.replace(region, implementation="cuda")
            return call(region, arrays)

        def demanding_chains(region, *args):
            return obstacles(dataclasses.replace(region, implementation="cuda"), *args)

        monkeypatch.setattr(marker, "call_or_mark", demanding)
        monkeypatch.setattr(search, "with_obstacles", demanding_chains)
        jax.clear_caches()
    yield request.param
    if request.param == "gpu":
        jax.clear_caches()


@pytest.fixture(
    params=[
        pytest.param("xla", id="plain"),
        pytest.param(None, id="primitives"),
        pytest.param("cuda", id="cuda", marks=pytest.mark.gpu),
    ]
)
def implementation(request):
    """Plain JAX, the primitives on their JAX lowering, and the kernels."""
    return request.param


@pytest.fixture(autouse=True)
def cost_model(request):
    """It is off unless a test `weighs`: it would leave most tests' small arrays to XLA."""
    wanted = bool(request.node.get_closest_marker("weighs"))
    if decision.use_cost_model != wanted:
        decision.use_cost_model = wanted
        jax.clear_caches()


@pytest.fixture(autouse=True, scope="session")
def real_target_of():
    """Without a GPU, kernels are compiled as for an H100 alone, which spares them their PTX."""
    real = extension.target_of

    def target_of(ctx):
        found = real(ctx)
        return found if found.chips else extension.Target((90,), may_differ=False)

    with mock.patch.object(extension, "target_of", target_of):
        yield real
