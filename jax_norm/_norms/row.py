"""The public functions of layer norm and RMS norm.

Each hands all of its arguments on by name, as `locals()`.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from jax_norm._norms import row_arguments
from jax_norm._region.activation import AnyActivation
from jax_norm._region.region import Implementation


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] = -1,
    scale_offset: float = 0.0,
    activation: AnyActivation = None,
    mask: ArrayLike | None = None,
    epsilon: float = 1e-5,
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Computes `activation((x - mean) / sqrt(var + epsilon) * (scale + scale_offset) + bias)`.

    Args:
      x: A float32, bfloat16, float16 or float64 array.
      scale: Of any of those dtypes, and optional. With no more axes than `axis` names, it lies
        along those. Otherwise it broadcasts to x, as (B, 1, D) does to (B, T, D).
      bias: As `scale`.
      axis: The axis or axes over which mean and variance are taken.
      scale_offset: Added to `scale`, if that is given, in float32.
      activation: None, "relu", "silu", or any element-wise function of one array.
      mask: Broadcasts to x, and selects what enters the statistics. All of x is normalized.
      epsilon: Added to the variance.
      dtype: The output's. By default it is x's.
      implementation: "cuda" demands a kernel, "xla" takes plain JAX, and None chooses.
    """
    return row_arguments.run("layer_norm", **locals(), centered=True)[0]


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] = -1,
    scale_offset: float = 0.0,
    activation: AnyActivation = None,
    mask: ArrayLike | None = None,
    epsilon: float = 1e-5,
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Computes `layer_norm`, with `x / sqrt(mean(x**2) + epsilon)` as the normalized value."""
    return row_arguments.run("rms_norm", **locals(), centered=False)[0]


def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike | None,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    scale_offset: float = 0.0,
    dropout_rate: float = 0.0,
    dropout_key: ArrayLike | None = None,
    residual_dtype: DTypeLike | None = None,
    pre_bias: ArrayLike | None = None,
    row_scale: ArrayLike | None = None,
    layer_scale: ArrayLike | None = None,
    parallel_x: ArrayLike | None = None,
    parallel_dropout_rate: float | None = None,
    parallel_scale: ArrayLike | None = None,
    parallel_bias: ArrayLike | None = None,
    activation: AnyActivation = None,
    epsilon: float = 1e-5,
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> tuple[Any, jax.Array]:
    """Adds a block's branch to the residual stream, and takes `layer_norm` over the last axis.

        total = residual + row_scale * layer_scale * (dropout(x + pre_bias) + dropout(parallel_x))

    The arguments that are not listed here are those of `layer_norm`.

    Args:
      x: The branch.
      residual: Of x's shape and any float dtype, or None where the stream starts.
      dropout_rate: A static number in [0, 1).
      dropout_key: A PRNG key. Or one for each index of x's first axes, which gives the masks of
        separate calls.
      residual_dtype: The total's. By default it is that of `x + parallel_x + residual`.
      pre_bias: As `bias`. For the bias of the layer that made x.
      row_scale: Broadcasts to x, with a last axis of size 1. For stochastic depth.
      layer_scale: As `scale`, without the offset. For LayerScale, or adaLN's gate.
      parallel_x: A second branch of x's shape, with a dropout mask of its own.
      parallel_dropout_rate: By default, `dropout_rate`.
      parallel_scale: With this or `parallel_bias`, the same statistics give a second output.
      parallel_bias: As `bias`, for that output.

    Returns:
      `(y, total)`, where y is the norm of the total as it is returned. With a second output,
      `((y, parallel_y), total)`.
    """
    return row_arguments.run("add_layer_norm", **locals(), centered=True)


def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike | None,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    scale_offset: float = 0.0,
    dropout_rate: float = 0.0,
    dropout_key: ArrayLike | None = None,
    residual_dtype: DTypeLike | None = None,
    pre_bias: ArrayLike | None = None,
    row_scale: ArrayLike | None = None,
    layer_scale: ArrayLike | None = None,
    parallel_x: ArrayLike | None = None,
    parallel_dropout_rate: float | None = None,
    parallel_scale: ArrayLike | None = None,
    parallel_bias: ArrayLike | None = None,
    activation: AnyActivation = None,
    epsilon: float = 1e-5,
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> tuple[Any, jax.Array]:
    """Computes `add_layer_norm`, with `rms_norm` as the norm."""
    return row_arguments.run("add_rms_norm", **locals(), centered=False)
