"""Reads a region as one case of the formula in _region/formula.py, if it is one.

A norm's own arrays are named after their roles. Of its neighbours, the built kernels take casts, a
residual with the bias of its branch, a shortcut, ReLU and SiLU. They round only the total and the
result, so a cast elsewhere must widen, or be to the result's dtype.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np

from jax_norm._backends.built.patterns import (
    Bindings,
    Pattern,
    any_node,
    bind,
    both,
    either,
    like,
    noting,
    optional,
    step,
    without_widening,
)
from jax_norm._region.activation import Activation, program_of
from jax_norm._region.arrays import FLOAT32, Arrays
from jax_norm._region.dropout import SEEDS, Dropout
from jax_norm._region.formula import LIKE_X, ROLES, SHORTCUT, Formula
from jax_norm._region.from_jaxpr import COMPUTED
from jax_norm._region.program import Node, value_of
from jax_norm._region.region import Region

_ACTIVATIONS: tuple[Activation, ...] = ("relu", "silu", None)

_MAX_NODES = 96  # The formula with every option has about half as many.


class RoleHolder(NamedTuple):
    """The region's operand in some role, and its dtype once the user's cast is applied."""

    name: str
    dtype: np.dtype


class Reading(NamedTuple):
    """`results` has the formula's name for each result of the region's program."""

    formula: Formula
    sources: dict[str, RoleHolder]
    results: dict[str, str]

    def arrays(self, inputs: Arrays) -> Arrays:
        """Returns the region's collapsed inputs by role. Those like x get its whole shape."""
        arrays = {role: inputs[name].astype(dtype) for role, (name, dtype) in self.sources.items()}
        for role in LIKE_X:
            if role in arrays:
                arrays[role] = jnp.broadcast_to(arrays[role], inputs["x"].shape)
        return _without_modulation(arrays)

    @property
    def roles(self) -> list[str]:
        """Those of the arrays that `arrays` returns."""
        return [*dict.fromkeys(role.removeprefix("post_") for role in self.sources)]


@functools.lru_cache(maxsize=1024)
def read(region: Region, dtypes: tuple[np.dtype, ...]) -> Reading | None:
    """Returns the region's reading, or None. `dtypes` are those of its operands."""
    program = region.computation.program
    if (
        program.pairing
        or region.computation.arithmetic != FLOAT32
        or len(program.nodes) > _MAX_NODES
    ):
        return None
    written = dict.fromkeys(dtype for _, dtype in region.computation.dtypes)
    if not written.keys() <= {*COMPUTED[FLOAT32]}:
        return None
    return next((r for dtype in written for r in _Grammar(region, dtypes, dtype).readings()), None)


def _without_modulation(arrays: Arrays) -> Arrays:
    """Folds post_scale and post_bias into scale and bias, in float32."""
    result = {role: array for role, array in arrays.items() if not role.startswith("post_")}
    if "post_scale" in arrays:
        factor = arrays["post_scale"].astype(jnp.float32)  # Once, so its gradient is rounded once.
        roles = (role for role in ("scale", "bias") if role in arrays)
        result |= {"scale": factor} | {r: arrays[r].astype(jnp.float32) * factor for r in roles}
    if "post_bias" in arrays:
        term = arrays["post_bias"].astype(jnp.float32)
        result["bias"] = result["bias"].astype(jnp.float32) + term if "bias" in result else term
    return result


def _starting_with(prefix: str, found: Bindings) -> Bindings:
    return {key.removeprefix(prefix): v for key, v in found.items() if key.startswith(prefix)}


def _number(name: str) -> Pattern:
    """Matches a constant, and binds its value."""

    def match(nodes: Sequence[Node], number: int, found: Bindings) -> Iterator[Bindings]:
        if nodes[number].op == "constant":
            yield from bind(found, name, float(value_of(nodes[number])))

    return match


class _Grammar:
    """The formula's patterns, for a y of one dtype."""

    def __init__(self, region: Region, dtypes: Sequence[np.dtype], y_dtype: np.dtype) -> None:
        self.region, self.y_dtype = region, y_dtype
        self.dtypes = dict(zip(region.operand_names, dtypes, strict=True))
        self.nodes, self.placements = region.computation.program.nodes, dict(region.operands)

    def readings(self) -> Iterator[Reading]:
        ways: list[Bindings] = [{}]
        dtypes = dict(self.region.computation.dtypes)
        # y is computed last, and its pattern binds the nodes that the other results must be.
        for name, number in sorted(self.region.computation.program.results, key=lambda r: -r[1]):
            pattern = either(*self._results(name, dtypes[name]))
            ways = [more for way in ways for more in pattern(self.nodes, number, way)]
        for way in ways:
            if "result y" in way:
                yield from self._with_total(way)

    def _results(self, name: str, dtype: np.dtype) -> Iterator[Pattern]:
        if dtype == self.y_dtype:
            yield noting("result y", name, self._output(""))
            yield noting("result parallel_y", name, self._output("parallel_"))
        yield noting("result total", name, any_node("total"))
        for moment in ("mean", "var", SHORTCUT + "mean", SHORTCUT + "var"):
            yield noting(f"result {moment}", name, self._already(f"measured {moment}"))

    @staticmethod
    def _already(name: str) -> Pattern:
        return lambda nodes, number, found: iter([found] * (found.get(name) == number))

    def _with_total(self, way: Bindings) -> Iterator[Reading]:
        """Reads what leads to the norm's input, whose node the results have bound."""
        total = cast(int, way["total"])
        node, rounding = self.nodes[total], None
        if node.op == "narrow":
            (total,), rounding = node.args, np.dtype(str(node.param))
        written = dict(self.region.computation.dtypes).get(str(way.get("result total")))
        if (rounding or FLOAT32) not in COMPUTED[FLOAT32] or (
            written and written != (rounding or FLOAT32)
        ):
            return
        for found in self._total(rounding)(self.nodes, total, way):
            sources = cast(dict[str, RoleHolder], _starting_with("role ", found))
            is_found_bias = "pre_bias" in sources and sources["pre_bias"].name != "pre_bias"
            if "residual" in sources or not is_found_bias:
                results = {str(v): k for k, v in _starting_with("result ", found).items()}
                yield Reading(self._formula(found, rounding), sources, results)

    def _formula(self, found: Bindings, rounding: np.dtype | None) -> Formula:
        return Formula(
            self.y_dtype,
            cast(float, found["epsilon"]),
            bool(found["centered"]),
            scale_offset=cast(float, found.get("scale_offset", 0.0)),
            activation=cast(Activation, found["activation"]),
            dropouts=(
                cast(Dropout | None, found.get("dropout of x")),
                cast(Dropout | None, found.get("dropout of parallel_x")),
            ),
            rounding=rounding,
            normalizes_shortcut=f"measured {SHORTCUT}mean" in found,
        )

    def _output(self, prefix: str) -> Pattern:
        z = self._affine(self._normalized("", any_node("total")), prefix)
        if not prefix:
            z = optional("mul", z, self._operand("post_scale"))
            z = optional("add", z, self._operand("post_bias"))
            shortcut = self._operand("shortcut")
            second = self._rounded(self._affine(self._normalized(SHORTCUT, shortcut), SHORTCUT))
            z = either(step("add", either(shortcut, second), self._rounded(z)), z)
        z = both(any_node(f"{prefix}z"), self._rounded(z))
        activations = (noting("activation", n, like(program_of(n), z)) for n in _ACTIVATIONS)
        return self._rounded(either(*activations))

    def _affine(self, normalized: Pattern, prefix: str) -> Pattern:
        scale = self._operand(f"{prefix}scale")
        scale = either(
            step("add", scale, _number("scale_offset")), noting("scale_offset", 0.0, scale)
        )
        return optional("add", optional("mul", normalized, scale), self._operand(f"{prefix}bias"))

    def _normalized(self, prefix: str, total: Pattern) -> Pattern:
        def over(deviation: Pattern, variance: Pattern) -> Pattern:
            return step("mul", step("rsqrt", step("add", _number("epsilon"), variance)), deviation)

        def measured(op: str, name: str) -> Pattern:
            return both(any_node(f"measured {prefix}{name}"), step(op, total))

        moments = over(step("center", total, measured("mean", "mean")), measured("variance", "var"))
        if prefix:
            return moments
        given = over(step("center", total, self._operand("mean")), self._operand("var"))
        mean_square = step("mul", step("inverse_width"), step("row_sum", step("square", total)))
        return either(
            noting("centered", True, either(moments, given)),
            noting("centered", False, over(total, mean_square)),
        )

    def _total(self, rounding: np.dtype | None) -> Pattern:
        x = optional("add", self._operand("x"), self._operand("pre_bias"))
        if rounding:  # Where x has the total's dtype, the bias was added in that, without a cast.
            biased = step("add", self._operand("x", rounding), self._operand("pre_bias", rounding))
            x = either(x, step("narrow", biased, param=rounding.name))
        parallel = self._dropped("parallel_x", self._operand("parallel_x"))
        total = optional("add", self._dropped("x", x), parallel)
        total = optional("mul", total, self._operand("row_scale"))
        total = optional("mul", total, self._operand("layer_scale"))
        return optional("add", total, self._operand("residual"))

    def _dropped(self, branch: str, value: Pattern) -> Pattern:
        seeds = map(self._operand, SEEDS)
        is_kept = step("is_kept", *seeds, bind_param=f"dropout of {branch}")
        scaled = step("mul", _number(f"gain of {branch}"), value)
        return either(step("select_n", is_kept, _number("dropped"), scaled), value)

    def _rounded(self, pattern: Pattern) -> Pattern:
        return optional("narrow", pattern, param=self.y_dtype.name)

    def _operand(self, role: str, exact_dtype: np.dtype | None = None) -> Pattern:
        """Matches an operand that may have that role. With `exact_dtype`, it has no widening."""

        def match(nodes: Sequence[Node], number: int, found: Bindings) -> Iterator[Bindings]:
            node = nodes[number if exact_dtype else without_widening(nodes, number)]
            dtype = None
            if node.op == "narrow" and role not in LIKE_X:  # XLA can cast so small an array.
                node, dtype = nodes[node.args[0]], np.dtype(str(node.param))
            if node.op != "operand" or not self._may_have(role, name := str(node.param)):
                return
            source = RoleHolder(name, dtype or self.dtypes[name])
            is_readable = role in SEEDS or {source.dtype, self.dtypes[name]} <= {*COMPUTED[FLOAT32]}
            if is_readable and source.dtype == (exact_dtype or source.dtype):
                yield from bind(found, f"role {role}", source)

        return match

    def _may_have(self, role: str, name: str) -> bool:
        if name in ROLES and name != "x":
            return name == role
        shape, whole = self.placements[name].shape, self.region.shape
        if role == "pre_bias":
            return shape != whole and shape == (*[1] * (len(whole) - 1), whole[-1])
        if role == "shortcut":
            return shape == whole and self.dtypes[name] == self.y_dtype
        return shape == whole and role in ("x", "residual")
