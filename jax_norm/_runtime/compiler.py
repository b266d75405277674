"""Compiles generated sources with NVRTC, several at a time. It needs no GPU."""

import concurrent.futures
import ctypes
import functools
import hashlib
import pathlib
import threading
from typing import Any, Literal

from jax_norm._runtime import cache, extension

_OPTIONS: dict[str, Any] = {
    "std": "c++20",
    "device_as_default_execution_space": True,
    # At its default level, ptxas hoists these kernels' loads until it has to spill.
    "ptxas_options": "--register-usage-level=2",
    # Without a seed, the code differs in every process, and so does a program's key in JAX's cache.
    "frandom_seed": "0",
}

_pool = concurrent.futures.ThreadPoolExecutor(thread_name_prefix="jax_norm")

# cuda.core swaps itself for another module while it is imported, so Python's own lock does not keep
# a second thread from seeing half of it.
_loading = threading.Lock()


def require() -> str:
    """Returns a hash of the compiler's version and our headers, or raises `Unavailable`."""
    with _loading:
        outcome = _toolchain()
    if isinstance(outcome, extension.Unavailable):
        # An exception that is raised keeps its callers' frames, so the cached one never is.
        raise extension.Unavailable(*outcome.args)
    return outcome


def why_unavailable() -> str | None:
    """Returns the reason and the remedy if no kernel can be generated, and otherwise None."""
    try:
        require()
    except extension.Unavailable as error:
        return str(error)
    return None


def architectures() -> list[int]:
    """Returns the compute capabilities that NVRTC can compile for."""
    require()
    from cuda.bindings import nvrtc

    return nvrtc.nvrtcGetSupportedArchs()[1]


@functools.cache
def start(
    source: str, kernel: str, architecture: int, kind: Literal["cubin", "ptx"]
) -> concurrent.futures.Future[bytes]:
    """Starts compiling in the background, unless this process has done so before."""
    inputs = repr((require(), _OPTIONS, source, kernel, architecture, kind))
    key = hashlib.sha256(inputs.encode()).hexdigest()
    return _pool.submit(_cached_compile, key, source, kernel, architecture, kind)


def _cached_compile(key: str, source: str, kernel: str, architecture: int, kind: str) -> bytes:
    code = cache.read(key)
    if code is None:
        code = _compile(source, kernel, architecture, kind)
        cache.write(key, code)
    return code


def _compile(source: str, kernel: str, architecture: int, kind: str) -> bytes:
    from cuda.core import Program, ProgramOptions

    target = f"{'sm' if kind == 'cubin' else 'compute'}_{architecture}"
    options = ProgramOptions(arch=target, include_path=str(_headers()), **_OPTIONS)
    if kind == "ptx":
        return _compile_ptx(source, kernel, options.as_bytes("nvrtc"))
    return bytes(Program(source, "c++", options).compile(kind, name_expressions=[kernel]).code)


def _compile_ptx(source: str, kernel: str, options: list[bytes]) -> bytes:
    """Compiles to PTX. cuda-core does that only where there is a driver."""
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"region.cu", 0, [], [])
    try:
        nvrtc.nvrtcAddNameExpression(program, kernel.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"jax_norm could not compile a kernel to PTX: {status!r}")
        code = b" " * nvrtc.nvrtcGetPTXSize(program)[1]
        nvrtc.nvrtcGetPTX(program, code)
        return code.rstrip(b"\0")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _headers() -> pathlib.Path:
    return pathlib.Path(str(extension.require().__file__)).with_name("_include")


@functools.cache
def _toolchain() -> str | extension.Unavailable:
    def unavailable(reason: str, remedy: str) -> extension.Unavailable:
        return extension.Unavailable(f"jax_norm cannot generate kernels: {reason}. {remedy}.")

    try:
        native = extension.require()
    except extension.Unavailable as error:
        return extension.Unavailable(*error.args)
    try:
        import cuda.core  # noqa: F401
        from cuda.bindings import nvrtc
        from cuda.pathfinder import load_nvidia_dynamic_lib

        _, *version = nvrtc.nvrtcVersion()
        # The wheel of NVRTC 13.0 cannot find this part of itself if JAX has loaded it first.
        folder = pathlib.Path(str(load_nvidia_dynamic_lib("nvrtc").abs_path)).parent
        for builtins in folder.glob("libnvrtc-builtins.so.{}.{}".format(*version)):
            ctypes.CDLL(str(builtins))
    except (ImportError, RuntimeError, OSError) as error:
        remedy = "Install jax_norm with its `cuda13` or `cuda12` extra, whichever your jax has"
        return unavailable(f"NVRTC did not load ({str(error).partition(chr(10))[0]})", remedy)
    # Machine code loads on every driver of its compiler's major release, and on later ones.
    if 0 < (driver := native.driver_version()) < 1000 * version[0]:
        reason = (
            f"NVRTC is of CUDA {version[0]}, and the driver of {extension.cuda_release(driver)}"
        )
        return unavailable(reason, "Update the driver, or install the `cuda12` extra instead")
    digest = hashlib.sha256(repr(version).encode())
    for header in sorted(_headers().rglob("*.*h")):
        digest.update(header.read_bytes())
    return digest.hexdigest()
