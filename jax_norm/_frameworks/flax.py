"""The norms that linen and NNX define alike. Each function takes a layer of either.

`prepare(shape)` gives x, scale, bias and the output's dtype, for parameters of that shape. A result
of None leaves the call to the stock code, as do arguments that it would refuse.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jax_norm
from jax_norm._frameworks import layers
from jax_norm._norms import checks

Prepare = Callable[[tuple[int, ...]], tuple[jax.Array, Any, Any, Any]]


def needs_stock_code(layer: Any, x: jax.Array) -> bool:
    is_wide = getattr(layer, "force_float32_reductions", True)
    dtypes = x.dtype, layer.param_dtype, layer.dtype
    return not is_wide or x.ndim == 0 or layers.has_no_kernel(layer.epsilon, *dtypes)


def canonical_axes(name: str, axes: Any, x: jax.Array) -> tuple[int, ...]:
    """Returns the axes non-negative and sorted. Flax ignores one that is repeated."""
    given = axes if np.iterable(axes) else [axes]
    return tuple(sorted({axis for axes in given for axis in checks.axes(name, axes, x.ndim)}))


def layer_norm(layer: Any, x: jax.Array, mask: Any, prepare: Prepare) -> jax.Array | None:
    return _over_axes(jax_norm.layer_norm, layer.reduction_axes, layer, x, mask, prepare)


def rms_norm(layer: Any, x: jax.Array, mask: Any, prepare: Prepare) -> jax.Array | None:
    return _over_axes(jax_norm.rms_norm, layer.reduction_axes, layer, x, mask, prepare)


def instance_norm(layer: Any, x: jax.Array, mask: Any, prepare: Prepare) -> jax.Array | None:
    features = canonical_axes("feature_axes", layer.feature_axes, x)
    if 0 in features or not _is_local(layer, x):
        return None
    if len(features) != 1:
        reduced = [axis for axis in range(1, x.ndim) if axis not in features]
        return _over_axes(jax_norm.layer_norm, reduced, layer, x, mask, prepare)
    x, scale, bias, dtype = prepare((x.shape[features[0]],))
    options: dict[str, Any] = {"mask": mask, "epsilon": layer.epsilon, "dtype": dtype}
    return jax_norm.instance_norm(x, scale, bias, feature_axis=features[0], **options)


def group_norm(
    layer: Any, x: jax.Array, mask: Any, prepare: Prepare, groups: int | None
) -> jax.Array | None:
    given = layer.reduction_axes
    default = range(min(1, x.ndim - 1), x.ndim)
    axes = canonical_axes("reduction_axes", default if given is None else given, x)
    if not groups or groups < 0 or x.ndim - 1 not in axes or not _is_local(layer, x):
        return None
    x, scale, bias, dtype = prepare(x.shape[-1:])
    options: dict[str, Any] = {"num_groups": groups, "epsilon": layer.epsilon, "dtype": dtype}
    return layers.group_norm_over(axes, x, scale, bias, mask=mask, **options)


def _is_local(layer: Any, x: jax.Array) -> bool:
    """Returns whether the layer has no `axis_name`, which only batch norm can take."""
    return layer.axis_name is None and not needs_stock_code(layer, x)


def _over_axes(
    norm: Callable[..., jax.Array], axes: Any, layer: Any, x: jax.Array, mask: Any, prepare: Prepare
) -> jax.Array | None:
    if not _is_local(layer, x):
        return None
    features = canonical_axes("feature_axes", layer.feature_axes, x)
    axes = canonical_axes("reduction_axes", axes, x)
    x, scale, bias, dtype = prepare(tuple(x.shape[axis] for axis in features))
    scale, bias = (layers.broadcastable(parameter, x, features) for parameter in (scale, bias))
    return norm(x, scale, bias, axis=axes, mask=mask, epsilon=layer.epsilon, dtype=dtype)
