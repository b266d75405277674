"""The public functions of group norm and instance norm.

Each hands all of its arguments on by name, as `locals()`.
"""

from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_norm._norms import checks
from jax_norm._norms.call import arithmetic_dtype, call_norm
from jax_norm._region.activation import Activation, AnyActivation
from jax_norm._region.formula import Formula
from jax_norm._region.geometry import Channels
from jax_norm._region.region import Implementation


def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    num_groups: int,
    feature_axis: int = -1,
    activation: AnyActivation = None,
    mask: ArrayLike | None = None,
    pre_bias: ArrayLike | None = None,
    post_scale: ArrayLike | None = None,
    post_bias: ArrayLike | None = None,
    epsilon: float = 1e-5,
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Normalizes each sample over each group of adjacent channels, at all of its positions.

        activation((norm(x + pre_bias) * scale + bias) * post_scale + post_bias)

    Args:
      x: A float32, bfloat16, float16 or float64 array. Its first axis is the batch, unless that is
        `feature_axis`: then x is a single sample.
      scale: Optional, and of any of those dtypes. Its shape is (channels,), or for each sample
        (batch, channels), with or without axes of size 1 where x has its others.
      bias: As `scale`.
      num_groups: Must divide the channels.
      feature_axis: The channels' axis.
      activation: None, "relu", "silu", or any element-wise function of one array.
      mask: Broadcasts to x, and selects what enters the statistics. All of x is normalized.
      pre_bias: As `scale`. For a time embedding.
      post_scale: As `scale`. For modulation, with any 1 already added.
      post_bias: As `scale`.
      epsilon: Added to the variance.
      dtype: The output's. By default it is x's.
      implementation: "cuda" demands a kernel, "xla" takes plain JAX, and None chooses.
    """
    num_groups = checks.count("num_groups", num_groups)
    return _run("group_norm", **locals())


def instance_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    feature_axis: int = -1,
    activation: AnyActivation = None,
    mask: ArrayLike | None = None,
    pre_bias: ArrayLike | None = None,
    post_scale: ArrayLike | None = None,
    post_bias: ArrayLike | None = None,
    epsilon: float = 1e-5,
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Computes `group_norm` with a group for each channel."""
    return _run("instance_norm", **locals(), num_groups=None)


def _run(
    name: str,
    x: Any,
    *,
    num_groups: int | None,
    feature_axis: int,
    activation: Activation,
    mask: Any,
    epsilon: float,
    dtype: Any,
    implementation: Implementation,
    **given: Any,
) -> jax.Array:
    """Checks the arguments, and calls the region. `given` has the per-channel arrays, or None."""
    x = checks.float_array("x", x)
    if np.iterable(feature_axis):
        raise TypeError(f"feature_axis must be an int, got {feature_axis!r}")
    (axis,) = checks.axes("feature_axis", feature_axis, x.ndim)
    channels = x.shape[axis]
    if num_groups and channels % num_groups:
        raise ValueError(f"num_groups must divide x's {channels} channels, got {num_groups}")
    checks.activation(activation)
    checks.implementation(implementation)
    arrays = {"x": x} | {
        n: _check_parameter(n, p, x, axis) for n, p in given.items() if p is not None
    }
    if mask is not None:
        arrays["mask"] = checks.mask(mask, x.shape)
    dtype = x.dtype if dtype is None else checks.float_dtype("dtype", dtype)
    formula = Formula(
        dtype,
        checks.number("epsilon", epsilon),
        activation=activation,
        arithmetic=arithmetic_dtype(dtype, arrays),
    )
    geometry = Channels((axis,), group=max(channels // num_groups, 1) if num_groups else 1)
    return call_norm(name, formula, geometry, arrays, ("y",), implementation)["y"]


def _check_parameter(name: str, value: Any, x: jax.Array, axis: int) -> jax.Array:
    array, channels = checks.float_array(name, value), x.shape[axis]
    samples = x.shape[0] if axis else 1
    for rows in (1, samples):
        with_ones = tuple({0: rows, axis: channels}.get(i, 1) for i in range(x.ndim))
        if array.shape in ((channels,), (rows, channels), with_ones):
            return array if axis else array.reshape(channels)
    raise ValueError(
        f"{name} must have the shape ({channels},) for x's {channels} channels, or "
        f"{(samples, channels)} for each sample, got {array.shape}"
    )
