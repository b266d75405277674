"""Batch norm's functions."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from jax_norm._ops import checks
from jax_norm._ops.activation import AnyActivation
from jax_norm._ops.batch.arrays import SHORTCUT, of_shortcut
from jax_norm._ops.batch.mapped_axis import share_statistics
from jax_norm._ops.batch.request import Request
from jax_norm._ops.checks import Implementation
from jax_norm._ops.marker import Op, marked
from jax_norm._ops.moments import Moments, measure
from jax_norm._ops.sync import Sync
from jax_norm._primitive import varying


@marked(feature_option="feature_axes", over_own_axis=share_statistics)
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
    given = {"scale": scale, "bias": bias, "residual": residual}
    norm = Request.check(x, given, feature_axes, activation, epsilon, dtype, implementation)
    sync = Sync.create(axis_name, axis_index_groups)
    selected = None if mask is None else checks.mask(mask, norm.x.shape)

    # Only generated kernels take a mask, and `fuse` puts those in the place of this whole call.
    if norm.uses_kernels(sync) and mask is None:
        results = norm.run_kernels(sync)
        return results["y"], norm.moments(results, sync)

    # One cast for both uses of x, so that its gradient is rounded once.
    wide = varying.unify({"x": norm.x}, also=sync.names if sync else ())["x"].astype(norm.wide)
    moments = measure(wide, norm.reduced_axes, selected)
    moments = Moments(*(moment.squeeze(norm.reduced_axes) for moment in moments))
    if sync:
        moments = sync.merge(moments)
    return norm.run_plain(wide, mean=moments.mean, var=moments.var), moments


@marked(feature_option="feature_axes")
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
    """`batch_norm` with given statistics. It is differentiable in every array, these included.

    `mean` and `var` have the shape of x's feature axes, and are float32 or of x's dtype.
    """
    given = {
        "mean": checks.array("mean", mean),
        "var": checks.array("var", var),
        "scale": scale,
        "bias": bias,
        "residual": residual,
    }
    norm = Request.check(x, given, feature_axes, activation, epsilon, dtype, implementation)
    return norm.run_kernels(sync=None)["y"] if norm.uses_kernels() else norm.run_plain(norm.x)


def _with_shortcut(
    *, x: jax.Array, axis_name: Any, axis_index_groups: Any, mask: None, **given: Any
) -> tuple[jax.Array, Moments, Moments]:
    """For `fuse`: add+ReLU on the kernels, where the residual first has a batch norm of its own.

    `given` has `batch_norm`'s other arguments, and any `residual_scale` and `residual_bias`.
    """
    arrays = {name: given.pop(name, None) for name in ("scale", "bias", *SHORTCUT)}
    norm = Request.check(x, arrays, **given)
    sync = Sync.create(axis_name, axis_index_groups)
    results = norm.run_kernels(sync, has_shortcut=True)
    return results["y"], norm.moments(results, sync), norm.moments(of_shortcut(results), sync)


WITH_SHORTCUT = Op(_with_shortcut, "batch_norm", "feature_axes", share_statistics)
