"""Checks the arguments of a layer or RMS norm, and calls its region."""

import math
from collections.abc import Sequence
from typing import Any

import jax

from jax_norm._norms import checks
from jax_norm._norms.call import arithmetic_dtype, call_norm
from jax_norm._region import dropout
from jax_norm._region.activation import Activation
from jax_norm._region.arrays import Shape
from jax_norm._region.formula import LIKE_X, Formula
from jax_norm._region.geometry import Rows
from jax_norm._region.region import Implementation

_AFTER_THE_TOTAL = ("scale", "bias", "parallel_scale", "parallel_bias")


def run(
    name: str,
    x: Any,
    *,
    centered: bool,
    scale_offset: float,
    activation: Activation,
    epsilon: float,
    dtype: Any,
    implementation: Implementation,
    axis: int | Sequence[int] = -1,
    mask: Any = None,
    dropout_rate: float = 0.0,
    parallel_dropout_rate: float | None = None,
    dropout_key: Any = None,
    residual_dtype: Any = None,
    **given: Any,
) -> tuple[Any, jax.Array]:
    """Returns what `add_layer_norm` does. `given` has the optional arrays, or None for each."""
    x = checks.float_array("x", x)
    if x.ndim == 0:
        raise ValueError("x must have an axis to normalize, got a scalar")
    axes = checks.axes("axis", axis, x.ndim)
    checks.activation(activation)
    checks.implementation(implementation)
    arrays = {"x": x}
    arrays |= {
        n: _check_array(n, value, x, axes) for n, value in given.items() if value is not None
    }
    dtype = x.dtype if dtype is None else checks.float_dtype("dtype", dtype)
    if residual_dtype is None:
        total_dtype = checks.promote(*(arrays[role].dtype for role in LIKE_X if role in arrays))
    else:
        total_dtype = checks.float_dtype("residual_dtype", residual_dtype)
    rates = _check_rates(dropout_rate, parallel_dropout_rate, "parallel_x" in arrays)
    dropouts = dropout.with_rate(0, rates[0]), dropout.with_rate(1, rates[1])
    keys = _check_keys(dropout_key, rates, x)
    if keys is not None and any(dropouts):
        arrays |= dropout.row_seeds(keys, x.shape[:-1])

    is_x = total_dtype == x.dtype and all(r == "x" or r in _AFTER_THE_TOTAL for r in arrays)
    arithmetic = arithmetic_dtype(checks.promote(dtype, total_dtype), arrays)
    formula = Formula(
        dtype,
        checks.number("epsilon", epsilon),
        centered,
        scale_offset=checks.number("scale_offset", scale_offset, at_least=-math.inf),
        activation=activation,
        dropouts=dropouts,
        rounding=None if is_x or total_dtype == arithmetic else total_dtype,
        arithmetic=arithmetic,
    )
    if mask is not None:
        arrays["mask"] = checks.mask(mask, x.shape)
    has_second = "parallel_scale" in arrays or "parallel_bias" in arrays
    results = ("y", *["parallel_y"] * has_second, *["total"] * (not is_x))
    values = call_norm(name, formula, Rows(axes), arrays, results, implementation)
    y = (values["y"], values["parallel_y"]) if has_second else values["y"]
    return y, values.get("total", x)


def _check_array(name: str, value: Any, x: jax.Array, axes: Shape) -> jax.Array:
    """Returns the array with the rank of x, or of its normalized axes."""
    if name in LIKE_X:
        return checks.float_array(name, value, x.shape, "x")
    array = checks.float_array(name, value)
    if name == "row_scale":
        return checks.broadcastable(name, array, (*x.shape[:-1], 1), "one value a row")
    if array.ndim > len(axes):
        return checks.broadcastable(name, array, x.shape, "x's shape")
    normalized = tuple(x.shape[axis] for axis in axes)
    return checks.broadcastable(name, array, normalized, "the shape of the normalized axes")


def _check_rates(rate: Any, parallel_rate: Any, has_parallel: bool) -> tuple[float, float]:
    first = checks.rate("dropout_rate", rate)
    if parallel_rate is None:
        return first, first if has_parallel else 0.0
    second = checks.rate("parallel_dropout_rate", parallel_rate)
    if not has_parallel:
        raise ValueError("parallel_dropout_rate needs parallel_x")
    return first, second


def _check_keys(value: Any, rates: tuple[float, float], x: jax.Array) -> jax.Array | None:
    if value is None:
        if any(rates):
            name = "dropout_rate" if rates[0] else "parallel_dropout_rate"
            raise ValueError(f"{name} is above 0, so dropout_key must be given")
        return None
    keys = checks.keys("dropout_key", value)
    if keys.shape != x.shape[:-1][: keys.ndim]:
        raise ValueError(
            f"dropout_key must be one key, or have the shape of x's first axes, a start of "
            f"{x.shape[:-1]}, got {keys.shape}"
        )
    return keys
