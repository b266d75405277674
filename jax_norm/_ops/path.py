"""The choice between a norm's kernels and plain JAX."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jax_norm._ops.checks import Implementation
from jax_norm._primitive import sharding
from jax_norm._primitive.kernel import is_symbolic

# With no gradient, XLA is as fast as the kernels up to so many elements: where it too makes one
# launch of a norm, and where it needs two.
SMALL_FOR_ONE_LAUNCH = 2**22
SMALL_FOR_TWO_LAUNCHES = 2**16

_record: contextvars.ContextVar[list[str | None]] = contextvars.ContextVar("record")


@contextlib.contextmanager
def recording() -> Iterator[list[str | None]]:
    """Lists, for each choice made meanwhile, why it was plain JAX, or None for the kernels."""
    token = _record.set([])
    try:
        yield _record.get()
    finally:
        _record.reset(token)


def uses_kernels(
    implementation: Implementation,
    x: jax.Array,
    wide: np.dtype,
    has_mask: bool,
    own_obstacles: Mapping[str, bool],
) -> bool:
    """`wide` is the dtype of the arithmetic. Raises if "cuda" demands what no kernel does.

    Only generated kernels take a mask, and `fuse` puts those in the place of the whole call.
    """
    obstacles = {
        "float64": wide == jnp.float64,
        "x of a symbolic shape": is_symbolic(x.shape),
        **own_obstacles,
        "a shard_map that leaves Explicit axes": sharding.is_partly_explicit(),
    }
    obstacle = next((name for name, is_present in obstacles.items() if is_present), None)
    if obstacle and implementation == "cuda":
        raise ValueError(f"implementation='cuda' has no kernel for {obstacle}")
    reason = (
        "implementation='xla'"
        if implementation == "xla"
        else obstacle and f"no kernel for {obstacle}"
    )
    _record.get([]).append(reason)
    return not (reason or has_mask)
