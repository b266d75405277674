"""The maths of every norm, written once, as the nodes of a program.

An array's *role* is its name in this formula. Every array but x is optional:

    branches = dropout(x + pre_bias) + dropout(parallel_x)
    total = branches * row_scale * layer_scale + residual
    normalized = (total - mean) * rsqrt(var + epsilon)
    y = activation((normalized * scale + bias) * post_scale + post_bias + shortcut)

`mean` and `var` are measured where `mask` selects, unless they are given. With `parallel_scale` or
`parallel_bias`, the same normalized value gives a second output. The kinds of norm differ only in
the elements that share their statistics, which geometry.py describes.
"""

import dataclasses
import functools
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np

from jax_norm._region.activation import Activation, program_of
from jax_norm._region.arrays import FLOAT32, Names
from jax_norm._region.dropout import SEEDS, Dropout
from jax_norm._region.program import Builder, Program, Span, numbered
from jax_norm._region.region import Computation

LIKE_X = ("x", "parallel_x", "residual", "shortcut")  # The roles of arrays that have x's shape.
MOMENTS = ("mean", "var", "count")

# What the roles of a second batch norm start with, which normalizes the shortcut.
SHORTCUT = "shortcut_"

ROLES = (
    *LIKE_X,
    *SEEDS,
    *("pre_bias", "row_scale", "layer_scale", "mask", "mean", "var", "post_scale", "post_bias"),
    *(prefix + role for prefix in ("", "parallel_", SHORTCUT) for role in ("scale", "bias")),
)

SCALAR = "scalar"  # What the roles of a factor's further operands start with.


@dataclasses.dataclass(frozen=True)
class Formula:
    """The static options of one norm.

    Attributes:
      dtype: That of y.
      centered: Whether the mean is subtracted. Otherwise `var` is the mean square, as in RMS norm.
      factor: A program to use instead of rsqrt(var + epsilon). Its operands are the variance, and
        then the arrays "scalar0", "scalar1", and so on.
      rounding: The dtype that the total is rounded to before it is normalized, if any.
      normalizes_shortcut: Whether the shortcut first has a norm of its own, with the same epsilon.
      arithmetic: The dtype that all steps compute in.
    """

    dtype: np.dtype
    epsilon: float = 0.0
    centered: bool = True
    factor: Program | None = None
    scale_offset: float = 0.0
    activation: Activation = None
    dropouts: tuple[Dropout | None, Dropout | None] = (None, None)
    rounding: np.dtype | None = None
    normalizes_shortcut: bool = False
    arithmetic: np.dtype = FLOAT32


def program_with_all_values(formula: Formula, spans: Mapping[str, Span]) -> Program:
    """Returns a program whose results are all of the formula's values that have a name.

    Those are y, any parallel_y, total, deviation, inverse_std and the `MOMENTS` that exist.
    """
    builder = Builder()
    arrays = {role: builder.operand(role, span, role == "mask") for role, span in spans.items()}
    return builder.finish(_Writer(builder, formula, arrays).values())


@functools.lru_cache(maxsize=1024)
def computation_of(
    formula: Formula, spans: tuple[tuple[str, Span], ...], results: Names, x_dtype: np.dtype
) -> Computation:
    """Returns the computation of a norm with these roles, which gives some of its named values."""
    whole = program_with_all_values(formula, dict(spans))
    total_dtype = formula.rounding or formula.arithmetic
    dtypes = {"y": formula.dtype, "parallel_y": formula.dtype, "total": total_dtype}
    is_x = whole.nodes[dict(whole.results)["total"]].op == "operand"
    return Computation.of(
        whole,
        {name: dtypes.get(name, formula.arithmetic) for name in results},
        {dict(whole.results)["total"]: x_dtype if is_x else total_dtype},
        formula.arithmetic,
    )


class _Writer:
    def __init__(self, builder: Builder, formula: Formula, arrays: Mapping[str, int]) -> None:
        self.builder, self.formula, self.arrays = builder, formula, arrays
        self.apply = builder.apply

    def values(self) -> dict[str, int]:
        values = self._normalize(self._total())
        shortcut = self.arrays.get("shortcut")
        if self.formula.normalizes_shortcut:
            second = self._norm_of_shortcut()
            shortcut = second.pop("y")
            values |= {SHORTCUT + name: node for name, node in second.items()}
        normalized = self.apply("mul", values["deviation"], values["inverse_std"])
        values["y"] = self._output(normalized, "scale", "bias", shortcut)
        if "parallel_scale" in self.arrays or "parallel_bias" in self.arrays:
            values["parallel_y"] = self._output(normalized, "parallel_scale", "parallel_bias", None)
        return values

    def _total(self) -> int:
        first, second = self.formula.dropouts
        total = self._drop(first, self._with("add", self.arrays["x"], "pre_bias"))
        if "parallel_x" in self.arrays:
            total = self.apply("add", total, self._drop(second, self.arrays["parallel_x"]))
        total = self._with("mul", self._with("mul", total, "row_scale"), "layer_scale")
        total, rounding = self._with("add", total, "residual"), self.formula.rounding
        return self.apply("narrow", total, param=rounding.name) if rounding else total

    def _drop(self, dropout: Dropout | None, value: int) -> int:
        if dropout is None:
            return value
        seeds = (self.arrays[role] for role in SEEDS)
        is_kept = self.apply("is_kept", *seeds, param=dropout, is_bool=True)
        return self._where(is_kept, self.apply("mul", value, self._constant(dropout.gain)))

    def _normalize(self, total: int) -> dict[str, int]:
        formula, moments = self.formula, self._moments(total)
        deviation = self.apply("center", total, moments["mean"]) if formula.centered else total
        if formula.factor:
            scalars = (node for role, node in self.arrays.items() if role.startswith(SCALAR))
            factor = self.builder.inline(formula.factor, numbered([moments["var"], *scalars]))["0"]
        else:
            spread = self.apply("add", moments["var"], self._constant(formula.epsilon))
            factor = self.apply("rsqrt", spread)
        return {"total": total, "deviation": deviation, "inverse_std": factor, **moments}

    def _moments(self, total: int) -> dict[str, int]:
        apply, arrays = self.apply, self.arrays
        if "mean" in arrays:
            return {"mean": arrays["mean"], "var": arrays["var"]}
        mask = arrays.get("mask")
        moments = {} if mask is None else {"count": apply("count", total, mask)}
        if self.formula.centered:
            args = [total] if mask is None else [total, mask, moments["count"]]
            return moments | {"mean": apply("mean", *args), "var": apply("variance", *args)}
        if mask is None:
            squares = apply("row_sum", apply("square", total))
            return {"var": apply("mul", squares, apply("inverse_width"))}
        squares = apply("row_sum", apply("square", self._where(mask, total)))
        return {"var": apply("div", squares, apply("max", moments["count"], self._constant(1)))}

    def _norm_of_shortcut(self) -> dict[str, int]:
        arrays = {
            role.removeprefix(SHORTCUT): node
            for role, node in self.arrays.items()
            if role.startswith(SHORTCUT)
        }
        formula = Formula(self.formula.dtype, self.formula.epsilon)
        return _Writer(self.builder, formula, arrays | {"x": self.arrays["shortcut"]}).values()

    def _output(self, normalized: int, scale: str, bias: str, shortcut: int | None) -> int:
        formula, y = self.formula, normalized
        if scale in self.arrays:
            factor = self.arrays[scale]
            if formula.scale_offset:
                factor = self.apply("add", factor, self._constant(formula.scale_offset))
            y = self.apply("mul", y, factor)
        y = self._with("mul", self._with("add", y, bias), "post_scale")
        y = self._with("add", y, "post_bias")
        y = y if shortcut is None else self.apply("add", y, shortcut)
        coarse = formula.dtype == jnp.bfloat16
        return self.builder.inline(program_of(formula.activation), numbered([y]), coarse)["0"]

    def _with(self, op: str, value: int, role: str) -> int:
        """Combines the value with the array in that role, if there is one."""
        return self.apply(op, value, self.arrays[role]) if role in self.arrays else value

    def _where(self, mask: int, value: int) -> int:
        return self.apply("select_n", mask, self._constant(0), value)

    def _constant(self, value: float) -> int:
        return self.builder.constant(value, self.formula.arithmetic)
