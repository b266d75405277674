"""scikit-build-core, with NVIDIA's nvcc from PyPI where the machine has none of its own."""

import importlib.metadata
import os
import pathlib
import platform
import re
import shutil
import subprocess
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import (
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

# All of one release, or they refuse each other's output. What 13.0 builds runs on any driver that
# jax[cuda13] does.
_TOOLKIT = [
    f"nvidia-{name}==13.0.*"
    for name in ("cuda-nvcc", "cuda-cccl", "cuda-crt", "cuda-runtime", "nvvm")
]


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _missing_toolkit()


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _missing_toolkit()


def build_wheel(*args: Any, **kwargs: Any) -> str:
    _choose_nvcc()
    return build.build_wheel(*args, **kwargs)


def build_editable(*args: Any, **kwargs: Any) -> str:
    _choose_nvcc()
    return build.build_editable(*args, **kwargs)


def _missing_toolkit() -> list[str]:
    is_wanted = os.environ.get("JAX_NORM_CUDA_ARCHITECTURES") != "none"
    has_wheels = platform.system() == "Linux" and platform.machine() in ("x86_64", "aarch64")
    return _TOOLKIT if is_wanted and has_wheels and not _has_nvcc() else []


def _has_nvcc() -> bool:
    """Releases before 12 lack C++20."""
    if os.environ.get("CUDACXX"):
        return True
    nvcc = shutil.which("nvcc")
    text = (
        subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout if nvcc else ""
    )
    release = re.search(r"release (\d+)", text)
    return release is not None and int(release[1]) >= 12


def _choose_nvcc() -> None:
    if not _missing_toolkit():
        return
    try:
        files = importlib.metadata.files("nvidia-cuda-nvcc") or []
    except importlib.metadata.PackageNotFoundError:  # Build isolation is off.
        return
    for file in files:
        if file.name == "nvcc":
            nvcc = pathlib.Path(str(file.locate()))
            os.environ["CUDACXX"] = str(nvcc)
            # It looks for its libraries in lib64, and the wheels have them in lib.
            folders = [str(nvcc.parent.parent / "lib"), os.environ.get("LIBRARY_PATH")]
            os.environ["LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
