"""Broadcasting for arrays that have gradients."""

import jax
import jax.numpy as jnp


def fill(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Broadcasts as float32, so that the copies' gradients are added before they are rounded."""
    keeps_dtype = array.shape == shape or array.dtype == bool
    return jnp.broadcast_to(array if keeps_dtype else array.astype(jnp.float32), shape)
