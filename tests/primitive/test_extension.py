"""Where the kernels cannot run, a GPU user hears why, once, and the program still works."""

import ctypes
import sys
import threading
import warnings

import jax
import pytest
from oracles.batch import Case, lower_for_cuda

from jax_norm import _native
from jax_norm._runtime import extension

CASE = Case((4, 8))


@pytest.fixture(autouse=True)
def as_at_start(monkeypatch):
    def forget():
        extension.register.cache_clear()
        extension._load.cache_clear()
        jax.clear_caches()

    monkeypatch.setattr(extension, "_not_yet_warned", threading.Lock())
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *args, **kwargs: None)
    monkeypatch.setattr(_native, "runtime_error", lambda: None)
    monkeypatch.setattr(_native, "driver_version", lambda: _native.CUDA_VERSION)
    forget()
    yield
    forget()


def gpu(monkeypatch, chip, built):
    monkeypatch.setattr(extension, "local_capabilities", lambda: {chip})
    monkeypatch.setattr(_native, "ARCHITECTURES", built)


def missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax_norm._native", None)
    return "extension did not load.*reinstall jax_norm"


def newer_headers(monkeypatch):
    monkeypatch.setattr(_native, "JAXLIB_VERSION", "99.0.0")
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *a, **k: pytest.fail("registered"))
    return "built with jaxlib 99.0.0.*Upgrade jax"


def other_architecture(monkeypatch):
    gpu(monkeypatch, 90, "80 100")
    return "JAX_NORM_CUDA_ARCHITECTURES=90"


def jetson(monkeypatch):
    gpu(monkeypatch, 87, "80 90")
    return "JAX_NORM_CUDA_ARCHITECTURES=87"


def only_ptx_under_an_older_driver(monkeypatch):
    gpu(monkeypatch, 100, "80 90")
    monkeypatch.setattr(_native, "CUDA_VERSION", 12090)
    monkeypatch.setattr(_native, "driver_version", lambda: 12080)
    return "cannot compile the PTX of CUDA 12.9. Update the NVIDIA driver"


# It leaves its version at 0.0, which every jaxlib finds too old.
OUTDATED_HANDLER = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(lambda frame: None)


def refused_by_jaxlib(monkeypatch):
    handlers = {"jax_norm_batch_forward": {"execute": jax.ffi.pycapsule(OUTDATED_HANDLER)}}
    monkeypatch.setattr(_native, "handlers", lambda: handlers)
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *a, **k: pytest.fail("registered"))
    return "refuses them.*API version.*Upgrade jax_norm"


def old_chip(monkeypatch):
    gpu(monkeypatch, 75, "80 90")
    return "8.0 or later, and this GPU has 7.5"


def old_driver(monkeypatch):
    gpu(monkeypatch, 90, "90")
    monkeypatch.setattr(_native, "runtime_error", lambda: "driver is insufficient")
    return "driver is insufficient.*Update the NVIDIA driver"


@pytest.mark.parametrize(
    "fault",
    [
        missing,
        newer_headers,
        refused_by_jaxlib,
        other_architecture,
        jetson,
        only_ptx_under_an_older_driver,
        old_chip,
        old_driver,
    ],
)
def test_warns_once_and_falls_back(monkeypatch, fault):
    message = fault(monkeypatch)
    with pytest.warns(RuntimeWarning, match=message) as caught:
        for case in (CASE, Case((5, 3))):
            assert "custom_call" not in lower_for_cuda(case.function(None), case.draw())
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match=message):
        lower_for_cuda(CASE.function("cuda"), CASE.draw())


@pytest.mark.parametrize(
    ("chip", "built"),
    [(86, "80 90 100"), (120, "80 90 100"), (100, "90"), (87, "80"), (87, "87 90")],
)
def test_later_chips_use_the_kernels(monkeypatch, chip, built):
    gpu(monkeypatch, chip, built)
    assert "jax_norm_batch_forward" in lower_for_cuda(CASE.function(None), CASE.draw())


def test_the_cpu_needs_no_extension(monkeypatch):
    missing(monkeypatch)
    with warnings.catch_warnings(action="error"):
        assert CASE.function(None)(CASE.draw())["y"].shape == CASE.shape
