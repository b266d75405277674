"""Writes a call of batch, group or instance norm as the nodes of a region."""

from collections.abc import Mapping
from typing import Any

from jax_norm._ops.activation import program_of
from jax_norm._region.program import Builder, numbered

# After normalizing, each of these arguments is applied in turn.
_EPILOGUE = {
    "scale": "mul",
    "bias": "add",
    "post_scale": "mul",
    "post_bias": "add",
    "residual": "add",
}


def add_nodes(
    builder: Builder, options: Mapping[str, Any], arrays: Mapping[str, int], coarse: bool
) -> tuple[int, list[int | None]]:
    """Returns the norm's input, and its y, mean, variance and count. Only a mask gives a count.

    Args:
      options: The public function's static arguments.
      arrays: The node of each of its array arguments.
      coarse: Whether y is bfloat16.
    """
    apply, total, count = builder.apply, arrays["x"], None
    if "pre_bias" in arrays:
        total = apply("add", total, arrays["pre_bias"])
    if "mean" in arrays:
        mean, variance = arrays["mean"], arrays["var"]
    else:
        args = [total]
        if "mask" in arrays:
            count = apply("count", total, arrays["mask"])
            args += [arrays["mask"], count]
        mean, variance = apply("mean", *args), apply("variance", *args)

    factor = apply("rsqrt", apply("add", variance, builder.constant(options["epsilon"])))
    y = apply("mul", apply("center", total, mean), factor)
    for name, op in _EPILOGUE.items():
        y = apply(op, y, arrays[name]) if name in arrays else y
    y = builder.inline(program_of(options["activation"]), numbered([y]), coarse)["0"]
    return total, [y, mean, variance, count]
