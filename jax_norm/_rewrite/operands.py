"""Names and places the arrays that a region's steps read from outside."""

import functools
import math
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jax_norm._region.arrays import Shape
from jax_norm._region.dropout import SEED_DTYPE
from jax_norm._region.formula import LIKE_X, ROLES
from jax_norm._region.from_jaxpr import FLOATS, Unsupported
from jax_norm._region.program import Builder, Span
from jax_norm._region.region import Part, Placement
from jax_norm._rewrite import steps
from jax_norm._rewrite.graph import Graph
from jax_norm._rewrite.steps import dtype


class Operands:
    """The operands of one region, whose shape is `rows`.

    Attributes:
      named: Each one's variable and placement.
    """

    def __init__(
        self, graph: Graph, builder: Builder, rows: Shape, is_row: bool, arithmetic: np.dtype
    ) -> None:
        self.graph, self.builder, self.rows, self.is_row = graph, builder, rows, is_row
        self.arithmetic = arithmetic
        self.named: dict[str, tuple[Any, Placement]] = {}

    def read(
        self,
        eqn: JaxprEqn,
        index: int,
        part: Part = "whole",
        whole: Shape | None = None,
        role: str | None = None,
    ) -> int:
        """Returns the node for one of a step's inputs.

        Args:
          whole: Its shape, if it is not to be broadcast.
          role: What it is called in the norm that the region grew from, if it belongs to that.
        """
        var = eqn.invars[index]
        source, view = (var, whole) if whole else steps.source_of(self.graph, eqn, index)
        roundings = steps.roundings_between(self.graph, source, var)
        if steps.is_constant(source):
            constant = self.builder.constant(steps.value_of_constant(source), self.arithmetic)
            return functools.reduce(self.rounded, roundings, constant)

        placement = self._placement(view, whole or steps.shape_of_step(eqn), part)
        could_be_x = placement.shape == self.rows and dtype(source) in FLOATS
        could_be_x &= bool(whole) or _split(source) == _split(eqn.outvars[0])
        name = self._name(source, placement, role, could_be_x)
        self.named[name] = source, placement
        # Which of a slab's operands vary within a row is settled later. See _region/channels.py.
        is_word = placement.shape[-1] < self.rows[-1] and placement.part == "whole"
        span = (
            Span.ROW if dtype(source) == SEED_DTYPE or (is_word and self.is_row) else Span.ELEMENT
        )
        node = self.builder.operand(name, span, dtype(source) == np.bool_)
        node = functools.reduce(self.rounded, roundings, node)
        return self.builder.apply("part", node, param=0) if placement.part == "half" else node

    def rounded(self, number: int, target: np.dtype) -> int:
        """Returns the node, rounded to that dtype unless it is known to fit."""
        node = self.builder.nodes[number]
        is_exact = node.op == "operand" and dtype(self.named[str(node.param)][0]) == target
        if is_exact or target == self.arithmetic:
            return number
        return self.builder.apply("narrow", number, param=target.name)

    def _name(self, source: Any, placement: Placement, role: str | None, could_be_x: bool) -> str:
        """Names an operand. The norm's arrays keep their roles, which the built kernels go by."""
        if role in ROLES and role not in LIKE_X:
            return role
        for name, (other, its) in self.named.items():
            if other is source and its == placement:
                return name
        if could_be_x and "x" not in self.named:
            return "x"
        return role if role in LIKE_X[1:] else f"a{len(self.named)}"

    def _placement(self, view: Shape, output: Shape, part: Part) -> Placement:
        if part == "whole":
            is_per_row = math.prod(output) < math.prod(self.rows)
            if not (
                shapes := steps.regroup(
                    view, output, (*self.rows[:-1], 1) if is_per_row else self.rows
                )
            ):
                raise Unsupported
            return Placement(view, *shapes)
        lead = len(self.rows) - 1
        if output[:lead] != self.rows[:lead]:
            raise Unsupported
        if math.prod(view[lead:]) == 1:
            return Placement(view, view, (*view[:lead], 1))
        filled = (*view[:lead], *output[lead:])
        return Placement(view, filled, (*view[:lead], math.prod(output[lead:])), part)


def _split(var: Any) -> list[Any]:
    return [*steps.split_axes(var).values()]
