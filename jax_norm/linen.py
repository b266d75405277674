"""Drop-in layers for `flax.linen`, and `accelerate` for models that use the stock ones."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

import jax_norm
from jax_norm._frameworks import flax as flax_norms
from jax_norm._frameworks import layers, optional
from jax_norm._norms import checks
from jax_norm._region.activation import AnyActivation, activate
from jax_norm._region.region import Implementation
from jax_norm._rewrite.api import Accelerated, Mode

with optional.needing("flax", "flax", "linen"):
    from flax import linen as nn
    from flax.linen.dtypes import canonicalize_dtype

__all__ = ["BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm", "accelerate"]

_P = ParamSpec("_P")
_R = TypeVar("_R")


def accelerate(apply: Callable[_P, _R]) -> Callable[_P, _R]:
    """Applies `jax_norm.accelerate` to `model.apply` or its caller, and switches stock layers.

    It is called as before, with the same variables. Put `jit` and `grad` around it.
    """
    if isinstance(apply, nn.Module) or not callable(apply):
        raise TypeError(f"apply must be a function such as model.apply, got {type(apply).__name__}")

    return Accelerated(apply, Mode("linen.accelerate", switch=_switch))


def _switch() -> Any:
    return nn.intercept_methods(_intercept)


# These keep the stock names, because Flax makes checkpoint keys from those.
class BatchNorm(nn.BatchNorm):
    """`flax.linen.BatchNorm` on jax_norm's kernels, with the same arguments and variables.

    It computes `activation(norm(x) + residual)`. Most of the gain comes from doing those in one
    kernel, so give it the ones that follow it in the model, or let `jax_norm.fuse` find them.

    The variance is always computed stably, whatever `use_fast_variance` says.

    Attributes:
      activation: None, "relu", "silu", or any element-wise function of one array.
      implementation: "cuda" demands a kernel, "xla" takes plain JAX, and None chooses.
    """

    activation: AnyActivation = None
    implementation: Implementation = None

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        """Normalizes as the stock layer does, and adds any `residual` before the activation."""
        fused: dict[str, Any] = {
            "activation": self.activation,
            "implementation": self.implementation,
        }
        y = _batch_norm(self, x, use_running_average, mask=mask, residual=residual, **fused)
        if y is None:
            y = self._add_and_activate(
                super().__call__(x, use_running_average, mask=mask), residual
            )
        return y

    def _add_and_activate(self, y: jax.Array, residual: jax.Array | None) -> jax.Array:
        if not callable(self.activation):
            checks.activation(self.activation)
        checks.implementation(self.implementation)
        if self.implementation == "cuda":
            raise ValueError(
                "implementation='cuda' has no kernel for a scalar, complex numbers, FP8, an "
                "epsilon that is no static number, or force_float32_reductions=False"
            )
        if residual is not None:
            checks.same_shape("residual", checks.array("residual", residual), y.shape, "x")
            y = jnp.asarray(y + residual, self.dtype)
        return self.activation(y) if callable(self.activation) else activate(y, self.activation)


class LayerNorm(nn.LayerNorm):
    """`flax.linen.LayerNorm` on jax_norm's kernels, with the same arguments and variables."""

    @nn.compact
    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        y = _layer_norm(self, x, mask=mask)
        return super().__call__(x, mask=mask) if y is None else y


class RMSNorm(nn.RMSNorm):
    """`flax.linen.RMSNorm` on jax_norm's kernels, with the same arguments and variables."""

    @nn.compact
    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        y = _rms_norm(self, x, mask=mask)
        return super().__call__(x, mask=mask) if y is None else y


class GroupNorm(nn.GroupNorm):
    """`flax.linen.GroupNorm` on jax_norm's kernels, with the same arguments and variables."""

    @nn.compact
    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        y = _group_norm(self, x, mask=mask)
        return super().__call__(x, mask=mask) if y is None else y


class InstanceNorm(nn.InstanceNorm):
    """`flax.linen.InstanceNorm` on jax_norm's kernels, with the same arguments and variables."""

    @nn.compact
    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        y = _instance_norm(self, x, mask=mask)
        return super().__call__(x, mask=mask) if y is None else y


def _prepare(layer: Any, x: jax.Array, shape: tuple[int, ...], residual: Any = None) -> Any:
    """Returns x, scale, bias and the output's dtype."""
    scale, bias = (
        layer.param(name, getattr(layer, f"{name}_init"), shape, layer.param_dtype)
        if getattr(layer, f"use_{name}", False)
        else None
        for name in ("scale", "bias")
    )
    dtype = canonicalize_dtype(x, scale, bias, residual, dtype=layer.dtype)
    return layers.as_float(x, dtype), scale, bias, dtype


# Each of these takes a stock layer or ours, and returns None to leave the call to the stock code.
def _batch_norm(
    layer: Any,
    x: jax.Array,
    use_running_average: bool | None = None,
    *,
    mask: jax.Array | None = None,
    **options: Any,
) -> jax.Array | None:
    x = checks.array("x", x)
    if flax_norms.needs_stock_code(layer, x):
        return None
    frozen = nn.merge_param("use_running_average", layer.use_running_average, use_running_average)
    axes = flax_norms.canonical_axes("axis", layer.axis, x)
    shape = tuple(x.shape[axis] for axis in axes)
    mean = layer.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
    var = layer.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)
    x, *parameters, dtype = _prepare(layer, x, shape, options.get("residual"))
    parameters = layers.for_batch_norm(x, *parameters)
    wide = checks.promote(x.dtype, jnp.float32)
    old = mean.value.astype(wide), var.value.astype(wide)
    options |= {"feature_axes": axes, "epsilon": layer.epsilon, "dtype": dtype}
    if frozen:
        return jax_norm.batch_norm_inference(x, *old, *parameters, **options)

    if layer.axis_name is not None and not layer.is_initializing():
        options |= {"axis_name": layer.axis_name, "axis_index_groups": layer.axis_index_groups}
    y, moments = jax_norm.batch_norm(x, *parameters, mask=mask, **options)
    if not layer.is_initializing():
        mean.value, var.value = jax_norm.update_running_stats(
            *old, moments, momentum=layer.momentum
        )
    return y


def _run(norm: Callable[..., Any], layer: Any, x: Any, *, mask: Any = None, **more: Any) -> Any:
    x = checks.array("x", x)
    return norm(layer, x, mask, functools.partial(_prepare, layer, x), **more)


_layer_norm = functools.partial(_run, flax_norms.layer_norm)
_rms_norm = functools.partial(_run, flax_norms.rms_norm)
_instance_norm = functools.partial(_run, flax_norms.instance_norm)


def _group_norm(layer: Any, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array | None:
    groups, size = layer.num_groups, layer.group_size
    if size is not None:
        groups = x.shape[-1] // size if groups is None and x.shape[-1] % size == 0 else None
    return _run(flax_norms.group_norm, layer, x, mask=mask, groups=groups)


# By the stock method, not the class: a subclass or a lifted transform runs its own code first.
_NORMS: dict[Any, Callable[..., Any]] = {
    stock.__call__.__wrapped__: norm  # type: ignore[union-attr]
    for stock, norm in (
        (nn.BatchNorm, _batch_norm),
        (nn.LayerNorm, _layer_norm),
        (nn.RMSNorm, _rms_norm),
        (nn.GroupNorm, _group_norm),
        (nn.InstanceNorm, _instance_norm),
    )
}


def _intercept(stock: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    norm = _NORMS.get(getattr(context.orig_method, "func", None))
    y = norm(context.module, *args, **kwargs) if norm else None
    return stock(*args, **kwargs) if y is None else y
