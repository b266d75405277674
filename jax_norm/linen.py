"""Drop-in layers for `flax.linen`."""

from typing import Any

import jax
import jax.numpy as jnp

import jax_norm
from jax_norm._core import checks
from jax_norm._core.activation import Activation, activate

try:
    from flax import linen as nn
    from flax.linen.dtypes import canonicalize_dtype
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] != "flax":
        raise
    raise ImportError(
        "jax_norm.linen needs Flax: install jax_norm with its `flax` extra, or `pip install flax`"
    ) from error

__all__ = ["BatchNorm"]


# It keeps the stock class's name, because Flax makes checkpoint keys from that.
class BatchNorm(nn.BatchNorm):
    """`flax.linen.BatchNorm` on jax_norm's kernels, with the same arguments and variables.

    It computes `activation(norm(x) + residual)`. Give it the activation and the residual that
    follow it in the model: most of the gain comes from doing them in the same kernel.

    The variance is always computed stably, whatever `use_fast_variance` says.

    Attributes:
      activation: None, "relu" or "silu".
      implementation: "cuda" demands a kernel, "xla" takes plain JAX, and None chooses.
    """

    activation: Activation = None
    implementation: checks.Implementation = None

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        """As the stock layer's, with `residual`, of x's shape, added before the activation."""
        x = checks.array("x", x)
        if self._needs_stock_code(x):
            y = super().__call__(x, use_running_average, mask=mask)
            return self._add_and_activate(y, residual)

        frozen = nn.merge_param(
            "use_running_average", self.use_running_average, use_running_average
        )
        axes = checks.axes("axis", self.axis, x.ndim)
        shape = tuple(x.shape[axis] for axis in axes)
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        var = self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)
        scale = (
            self.param("scale", self.scale_init, shape, self.param_dtype)
            if self.use_scale
            else None
        )
        bias = (
            self.param("bias", self.bias_init, shape, self.param_dtype) if self.use_bias else None
        )

        dtype = canonicalize_dtype(x, scale, bias, residual, dtype=self.dtype)
        if not jnp.issubdtype(x.dtype, jnp.floating) or dtype == jnp.float64:
            x = x.astype(checks.promote(dtype, jnp.float32))
        wide = checks.promote(x.dtype, jnp.float32)
        scale, bias = (
            p if p is None or p.dtype == x.dtype else p.astype(wide) for p in (scale, bias)
        )
        old = mean.value.astype(wide), var.value.astype(wide)
        options: dict[str, Any] = {
            "feature_axes": axes,
            "residual": residual,
            "activation": self.activation,
            "epsilon": self.epsilon,
            "dtype": dtype,
            "implementation": self.implementation,
        }
        if frozen:
            return jax_norm.batch_norm_inference(x, *old, scale, bias, **options)

        if self.axis_name is not None and not self.is_initializing():
            options |= {"axis_name": self.axis_name, "axis_index_groups": self.axis_index_groups}
        y, moments = jax_norm.batch_norm(x, scale, bias, mask=mask, **options)
        if not self.is_initializing():
            mean.value, var.value = jax_norm.update_running_stats(
                *old, moments, momentum=self.momentum
            )
        return y

    def _needs_stock_code(self, x: jax.Array) -> bool:
        dtypes = (x.dtype, self.param_dtype, x.dtype if self.dtype is None else self.dtype)
        is_complex = any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in dtypes)
        is_traced = isinstance(self.epsilon, jax.core.Tracer)
        return is_complex or is_traced or not self.force_float32_reductions

    def _add_and_activate(self, y: jax.Array, residual: jax.Array | None) -> jax.Array:
        checks.activation(self.activation)
        checks.implementation(self.implementation)
        if self.implementation == "cuda":
            raise ValueError(
                "implementation='cuda' has no kernel for complex numbers, a traced epsilon or "
                "force_float32_reductions=False"
            )
        if residual is not None:
            checks.same_shape("residual", checks.array("residual", residual), y.shape, "x")
            y = jnp.asarray(y + residual, self.dtype)
        return activate(y, self.activation)
