"""Batch norm's functions."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_norm._norms import checks
from jax_norm._norms.call import arithmetic_dtype, call_norm
from jax_norm._region.activation import AnyActivation
from jax_norm._region.arrays import Arrays
from jax_norm._region.formula import MOMENTS, Formula
from jax_norm._region.geometry import Channels
from jax_norm._region.moments import Moments
from jax_norm._region.region import Implementation
from jax_norm._region.sync import Sync


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    feature_axes: int | Sequence[int] = -1,
    residual: ArrayLike | None = None,
    activation: AnyActivation = None,
    mask: ArrayLike | None = None,
    axis_name: Hashable | Sequence[Hashable] | None = None,
    axis_index_groups: Sequence[Sequence[int]] | None = None,
    epsilon: float = 1e-5,
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, Moments]:
    """Computes `activation(norm(x) * scale + bias + residual)` with the batch's own statistics.

    Args:
      x: A float32, bfloat16, float16 or float64 array of any rank.
      scale: Has the shape of x's feature axes, and is float32 or of x's dtype. Optional.
      bias: As `scale`.
      feature_axes: The axes that keep statistics of their own. All others are reduced.
      residual: An array of x's shape, added before the activation.
      activation: None, "relu", "silu", or any element-wise function of one array.
      mask: Broadcasts to x, and selects what enters the statistics. All of x is normalized.
      axis_name: An axis of pmap, shard_map or vmap, or several, over which to share statistics.
      axis_index_groups: Equally long lists of indices on that axis, each with its own statistics.
      epsilon: Added to the variance.
      dtype: The output's. By default it is x's.
      implementation: "cuda" demands a kernel, "xla" takes plain JAX, and None chooses.

    Returns:
      The output, and the statistics for `update_running_stats`. Both are differentiable.
    """
    given = {"scale": scale, "bias": bias}
    formula, geometry, arrays = _check(x, given, residual, feature_axes, activation, epsilon, dtype)
    checks.implementation(implementation)
    shape, sync = arrays["x"].shape, Sync.create(axis_name, axis_index_groups)
    if sync:
        geometry = dataclasses.replace(
            geometry, axis_names=sync.names, axis_index_groups=sync.groups
        )
    if mask is not None:
        arrays["mask"] = checks.mask(mask, shape)

    results = ("y", *MOMENTS) if mask is not None else ("y", "mean", "var")
    values = call_norm("batch_norm", formula, geometry, arrays, results, implementation)
    if mask is None:
        count = math.prod(
            size * 1.0 for axis, size in enumerate(shape) if axis not in geometry.axes
        )
        total = count * (sync.size if sync else 1)
        values["count"] = jnp.full(values["mean"].shape, total, formula.arithmetic)
    return values["y"], Moments(*(values[name] for name in MOMENTS))


def batch_norm_inference(
    x: ArrayLike,
    mean: ArrayLike,
    var: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    feature_axes: int | Sequence[int] = -1,
    residual: ArrayLike | None = None,
    activation: AnyActivation = None,
    epsilon: float = 1e-5,
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Computes `batch_norm` with given statistics. It is differentiable in those too.

    `mean` and `var` have the shape of x's feature axes, and are float32 or of x's dtype.
    """
    given = {
        "mean": checks.array("mean", mean),
        "var": checks.array("var", var),
        "scale": scale,
        "bias": bias,
    }
    formula, geometry, arrays = _check(x, given, residual, feature_axes, activation, epsilon, dtype)
    checks.implementation(implementation)
    return call_norm("batch_norm_inference", formula, geometry, arrays, ("y",), implementation)["y"]


def _check(
    x: Any,
    per_feature: dict[str, Any],
    residual: Any,
    feature_axes: Any,
    activation: Any,
    epsilon: Any,
    dtype: Any,
) -> tuple[Formula, Channels, Arrays]:
    """Checks the arguments that training and inference both have."""
    x = checks.float_array("x", x)
    axes = checks.axes("feature_axes", feature_axes, x.ndim)
    checks.activation(activation)
    arrays, shape = {"x": x}, tuple(x.shape[axis] for axis in axes)
    for name, value in per_feature.items():
        if value is not None:
            arrays[name] = checks.parameter(name, value, shape, x)
    if residual is not None:
        arrays["shortcut"] = checks.float_array("residual", residual, x.shape, "x")
    dtype = x.dtype if dtype is None else checks.float_dtype("dtype", dtype)
    formula = Formula(
        dtype,
        checks.number("epsilon", epsilon),
        activation=activation,
        arithmetic=arithmetic_dtype(dtype, arrays),
    )
    return formula, Channels(axes), arrays
