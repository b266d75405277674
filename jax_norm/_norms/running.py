"""Running statistics."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_norm._norms import checks
from jax_norm._region.moments import Moments


def update_running_stats(
    mean: ArrayLike,
    var: ArrayLike,
    moments: Moments,
    *,
    momentum: float | jax.Array,
    unbiased: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Moves running statistics towards a batch's.

    Args:
      mean: The running mean.
      var: The running variance.
      moments: What `batch_norm` returned. Where its count is 0, the statistics stay as they are.
      momentum: The weight of the old value, in [0, 1], as in Flax. It may be traced.
      unbiased: Whether to multiply the batch's variance by count / (count - 1), as PyTorch does.
        A single value has variance 0 either way.

    Returns:
      The new mean and variance, in the dtypes of the old.
    """
    if not isinstance(moments, Moments):
        raise TypeError(f"moments must be a jax_norm.Moments, got {type(moments).__name__}")
    old_mean = checks.float_array("mean", mean, jnp.shape(moments.mean), "moments.mean")
    old_var = checks.float_array("var", var, jnp.shape(moments.var), "moments.var")
    if not isinstance(momentum, jax.core.Tracer):
        momentum = checks.number("momentum", momentum, at_most=1)
    elif momentum.shape:
        raise ValueError(f"momentum must be a scalar, got shape {momentum.shape}")

    # No variance is negative. But XLA makes one kernel of two blends only if they share an input.
    is_empty = ~(jnp.asarray(moments.count) > 0) | (moments.var < 0)

    def blend(old: jax.Array, new: jax.Array) -> jax.Array:
        wide = old.astype(checks.promote(old.dtype, jnp.result_type(new)))
        blended = momentum * wide + (1 - momentum) * new
        return jnp.where(is_empty, old, blended.astype(old.dtype))

    correction = moments.count / jnp.maximum(moments.count - 1, 1) if unbiased else 1
    return blend(old_mean, moments.mean), blend(old_var, moments.var * correction)
