"""The choice between a norm's kernels and plain JAX."""

from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jax_norm._core.checks import Implementation


def uses_kernels(
    implementation: Implementation,
    arrays: Iterable[jax.Array],
    wide: np.dtype,
    has_mask: bool,
    own_obstacles: Mapping[str, bool],
) -> bool:
    """`wide` is the dtype of the arithmetic. Raises if "cuda" demands what no kernel does."""
    obstacles = {
        "a mask": has_mask,
        "float64": wide == jnp.float64,
        **own_obstacles,
        "arrays sharded over Explicit mesh axes": any(
            any(jax.typeof(array).sharding.spec) for array in arrays
        ),
    }
    obstacle = next((name for name, is_present in obstacles.items() if is_present), None)
    if obstacle and implementation == "cuda":
        raise ValueError(f"implementation='cuda' has no kernel for {obstacle}")
    return not obstacle and implementation != "xla"
