"""The attributes of a generated kernel's custom call: its code, and what it needs.

The call carries all of that itself, so that it works from JAX's persistent cache, in a process that
has compiled nothing.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_norm._backends.codegen.expressions import Source
from jax_norm._backends.codegen.maps import needs_of_maps
from jax_norm._runtime import compiler, extension

_OLDEST = 80
_WITHOUT_A_GPU = 90


def start(source: Source, target: extension.Target) -> Callable[[], dict[str, Any]]:
    """Starts compiling, and returns a function that waits for the attributes."""
    chip = max(target.chips, default=_WITHOUT_A_GPU)
    architecture = max(known for known in compiler.architectures() if known <= max(chip, _OLDEST))
    futures = {"cubin": compiler.start(source.code, source.kernel, architecture, "cubin")}
    # The driver can compile PTX for any other chip, even one that is newer than NVRTC.
    if target.may_differ or target.chips != (architecture,):
        futures["ptx"] = compiler.start(source.code, source.kernel, _OLDEST, "ptx")

    def wait() -> dict[str, Any]:
        code = {name: future.result() for name, future in futures.items()}
        needs = {
            "abi": extension.require().REGION_ABI,
            "architecture": architecture,
            **source.needs,
            **needs_of_maps(source.buffers),
        }
        return {
            **code,
            **{name: np.int32(need) if type(need) is int else need for name, need in needs.items()},
            "symbol": source.symbol,
            "digest": hashlib.sha256(b"".join(code.values())).hexdigest(),
            "roles": np.array([buffer.role for buffer in source.buffers], np.int64),
            "element_bytes": np.array(
                [buffer.dtype.itemsize for buffer in source.buffers], np.int64
            ),
        }

    return wait
