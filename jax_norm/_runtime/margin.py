"""The launch margin: the multiprocessors that a cooperative launch leaves free for collectives."""

import os
from typing import Any

import numpy as np

from jax_norm._runtime import extension

_VARIABLE = "JAX_NORM_LAUNCH_MARGIN"


def attributes(devices: int) -> dict[str, Any]:
    """Returns the custom call's attributes in a program for that many devices.

    An attribute that does not apply is left out, and the handler then uses its default.
    """
    result: dict[str, Any] = {"several_devices": True} if devices > 1 else {}
    if text := os.environ.get(_VARIABLE, "").strip():
        result["margin"] = _parse(text)
    return result


def _parse(text: str) -> np.int32:
    if not (text.isascii() and text.isdigit()):
        raise ValueError(f"{_VARIABLE} must be a whole number, 0 or more, got {text!r}")
    margin = float(text)  # Unlike int, float accepts any number of digits.
    counts = [gpu.core_count for gpu in extension.local_gpus()]
    if margin >= min(counts, default=2**31):
        available = f"of this GPU's {min(counts)} multiprocessors" if counts else "multiprocessor"
        raise ValueError(f"{_VARIABLE} must leave at least one {available}, got {text}")
    return np.int32(margin)
