"""Writes a call of layer norm or RMS norm as the nodes of a region."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jax_norm._ops import checks
from jax_norm._ops.activation import program_of
from jax_norm._ops.row.any_factor import operands_of_factor
from jax_norm._ops.row.arrays import SETS
from jax_norm._region.program import Builder, numbered


def dtype_of_total(dtypes: Mapping[str, Any], residual_dtype: Any) -> np.dtype:
    """`dtypes` are those of a call's arrays."""
    if residual_dtype is not None:
        return checks.float_dtype("residual_dtype", residual_dtype)
    return checks.promote(*(dtypes[n] for n in ("x", "parallel_x", "residual") if n in dtypes))


def add_nodes(
    builder: Builder,
    centered: bool,
    options: Mapping[str, Any],
    arrays: Mapping[str, int],
    round_total: Callable[[int], int],
    coarse: bool,
) -> list[int]:
    """Returns y, any parallel y, and the total. A call with dropout cannot be written so.

    Args:
      options: The public function's static arguments.
      arrays: The node of each of its array arguments.
      round_total: Rounds the total to its dtype.
      coarse: Whether y is bfloat16.
    """
    apply = builder.apply

    def combine(op: str, value: int, *names: str) -> int:
        for name in names:
            value = apply(op, value, arrays[name]) if name in arrays else value
        return value

    total = combine("add", arrays["x"], "pre_bias", "parallel_x")
    total = round_total(
        combine("add", combine("mul", total, "row_scale", "layer_scale"), "residual")
    )
    if "mask" in arrays:
        deviation, variance = _masked_moments(builder, total, arrays["mask"], centered)
    elif centered:
        deviation, variance = apply("center", total, apply("mean", total)), apply("variance", total)
    else:
        squares = apply("row_sum", apply("square", total))
        deviation, variance = total, apply("mul", squares, apply("inverse_width"))
    if "factor" in options:
        factor = builder.inline(options["factor"], operands_of_factor(variance, arrays))["0"]
    else:
        factor = apply("rsqrt", apply("add", variance, builder.constant(options["epsilon"])))
    normalized = apply("mul", deviation, factor)

    activation = program_of(options["activation"])
    outputs = []
    for prefix in SETS:
        if prefix and f"{prefix}scale" not in arrays and f"{prefix}bias" not in arrays:
            continue
        y = normalized
        if (scale := arrays.get(f"{prefix}scale")) is not None:
            if options.get("scale_offset"):
                scale = apply("add", scale, builder.constant(options["scale_offset"]))
            y = apply("mul", y, scale)
        y = combine("add", y, f"{prefix}bias")
        outputs.append(builder.inline(activation, numbered([y]), coarse)["0"])
    return [*outputs, total]


def _masked_moments(builder: Builder, x: int, mask: int, centered: bool) -> tuple[int, int]:
    """x minus its mean, and its variance, as `moments.measure` computes them."""
    apply, zero, one = builder.apply, builder.constant(0), builder.constant(1)

    def selected(value: int) -> int:
        return apply("select_n", mask, zero, value)

    count = apply("max", apply("row_sum", selected(one)), one)

    def average(value: int) -> int:
        return apply("div", apply("row_sum", value), count)

    if not centered:
        return x, average(apply("square", selected(x)))
    shifted = apply("sub", x, apply("stop_gradient", average(selected(x))))
    correction = average(selected(shifted))
    squares = average(apply("square", selected(shifted)))
    has_overflowed = apply("eq", squares, builder.constant(np.inf), is_bool=True)
    variance = apply(
        "sub", squares, apply("square", apply("select_n", has_overflowed, correction, zero))
    )
    is_negative = apply("lt", variance, zero, is_bool=True)
    return apply("sub", shifted, correction), apply("select_n", is_negative, variance, zero)
