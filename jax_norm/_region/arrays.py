"""Names for the types that all layers pass around, and two helpers for shapes."""

import jax
import jax.numpy as jnp
import numpy as np

Arrays = dict[str, jax.Array]
Names = tuple[str, ...]
Shape = tuple[int, ...]

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def is_symbolic(shape: Shape) -> bool:
    """Returns whether a size is one of `jax.export`'s variables, which lowering does not know."""
    return any(map(jax.export.is_symbolic_dim, shape))


def arithmetic_for(dtype: np.dtype) -> np.dtype:
    """Returns the dtype in which a norm of such an array computes."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def fill(array: jax.Array, shape: Shape) -> jax.Array:
    """Broadcasts in a wide dtype, so that the copies' gradients are added before they round."""
    keeps_dtype = array.shape == shape or not jnp.issubdtype(array.dtype, jnp.floating)
    return jnp.broadcast_to(
        array if keeps_dtype else array.astype(arithmetic_for(array.dtype)), shape
    )
