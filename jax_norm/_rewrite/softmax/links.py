"""What a chain makes of one equation, which is then one of its *links*.

A chain's values are *whole*, with as many elements as x, or have one element for each row. Both
kinds may have any shape that keeps the elements in their order.
"""

import enum
import math
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jax_norm._primitive import marker
from jax_norm._region import from_jaxpr
from jax_norm._region.arrays import Shape, arithmetic_for
from jax_norm._region.from_jaxpr import COMPUTED, DTYPES, FLOATS, name_of
from jax_norm._region.geometry import Rows, merged_shape
from jax_norm._region.softmax import MAX_COLUMNS
from jax_norm._rewrite import steps
from jax_norm._rewrite.graph import Graph
from jax_norm._rewrite.steps import StepKind, dtype, shape, size

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class Link(enum.Enum):
    ELEMENTWISE = enum.auto()
    VIEW = enum.auto()  # A reshape, or the broadcast of a row's value along that row.
    LABELS = enum.auto()  # It compares each column's index with a value of the row.
    REDUCTION = enum.auto()  # A sum or maximum over each row.
    TOTAL = enum.auto()  # A sum over several whole rows.
    MARKER = enum.auto()  # That of a public function.


REDUCING = (Link.REDUCTION, Link.TOTAL, Link.MARKER)


def rows_of(eqn: JaxprEqn) -> Shape | None:
    """Returns the shape of what a marker or reduction reads, with a row's axes as the last one."""
    if region := marker.region_of(eqn):
        return steps.rows_shape(region)
    geometry, sizes = Rows(tuple(eqn.params["axes"])), shape(eqn.invars[0])
    return None if geometry.first_axis(sizes) is None else merged_shape(geometry, sizes, sizes)


class Links:
    """Tells the links of the chain that has the equation `seed`, and the shape `rows`."""

    def __init__(self, graph: Graph, seed: JaxprEqn, rows: Shape) -> None:
        self.graph, self.seed, self.rows, self.x = graph, seed, rows, seed.invars[0]
        region = marker.region_of(seed)
        self.arithmetic = region.computation.arithmetic if region else arithmetic_for(dtype(self.x))
        self._known: dict[JaxprEqn, Link | None] = {}

    def of(self, eqn: JaxprEqn) -> Link | None:
        if eqn not in self._known:
            self._known[eqn] = self._link(eqn) if self._may_join(eqn) else None
        return self._known[eqn]

    def is_whole(self, var: Any) -> bool:
        return size(var) == size(self.x)

    def is_per_row(self, var: Any) -> bool:
        return size(var) * self.rows[-1] == size(self.x)

    def lines_up(self, eqn: JaxprEqn, index: int) -> bool:
        """Returns whether the link could take that input from the chain, if the chain had it."""
        var, target = eqn.invars[index], steps.shape_of_step(eqn)
        if self.is_whole(var) or not self.is_per_row(var):
            return self.is_whole(var)
        if math.prod(target) == size(var):
            return True
        shapes = steps.regroup(view := steps.view_of(eqn, index), target, self.rows)
        return shapes == (view, (*self.rows[:-1], 1))

    def column_among(self, eqn: JaxprEqn) -> int | None:
        """Returns which of an equation's inputs holds each column's index, if any does."""
        for index, var in enumerate(eqn.invars):
            if shape(var)[-1:] == self.rows[-1:] and steps.is_index(
                self.graph, var, len(shape(var)) - 1
            ):
                return index
        return None

    def _may_join(self, eqn: JaxprEqn) -> bool:
        arrays = (*eqn.invars, *eqn.outvars)
        if len(eqn.outvars) != 1 or not all(hasattr(var.aval, "sharding") for var in arrays):
            return False
        if from_jaxpr.is_offloaded(eqn) or not from_jaxpr.have_one_context(eqn, self.seed):
            return False
        (y,) = eqn.outvars
        return (
            not any(map(steps.is_unsized, arrays))
            and dtype(y) in DTYPES[self.arithmetic]
            and steps.varies_alike(y, self.x)
        )

    def _link(self, eqn: JaxprEqn) -> Link | None:
        (y,), name = eqn.outvars, name_of(eqn)
        if name in ("reduce_sum", "reduce_max"):
            return self._reduction(eqn)
        if not self._lies_like_x(y):
            return None
        if region := marker.region_of(eqn):
            # One that has already grown, under an inner `accelerate`, has no result y.
            is_open = region.is_softmax and not region.reason and region.results[0].name == "y"
            is_open &= region.computation.arithmetic == self.arithmetic
            return (
                Link.MARKER
                if is_open and self._has_these_rows(eqn) and self._can_read(eqn)
                else None
            )
        if name == "broadcast_in_dim" and len(eqn.invars) == 1 and self.is_whole(y):
            return Link.VIEW if self.lines_up(eqn, 0) else None
        if (
            name in _COMPARISONS
            and self.is_whole(y)
            and (column := self.column_among(eqn)) is not None
        ):
            source, view = steps.source_of(self.graph, eqn, 1 - column)
            if view[-1] == 1 and self.rows[-1] <= MAX_COLUMNS and _is_number(source):
                return Link.LABELS if steps.regroup(view, shape(y), self.rows) else None
        step = steps.step_of(self.graph, eqn)
        if step and step.kind == StepKind.ELEMENTWISE:
            return Link.ELEMENTWISE if step.suits(self.arithmetic) and self._can_read(eqn) else None
        return Link.VIEW if step and step.kind == StepKind.RESHAPE else None

    def _reduction(self, eqn: JaxprEqn) -> Link | None:
        (var,), (y,), axes = eqn.invars, eqn.outvars, eqn.params["axes"]
        if not (
            self.is_whole(var) and self._lies_like_x(var) and dtype(y) in COMPUTED[self.arithmetic]
        ) or steps.is_weak(y):
            return None
        if self._has_these_rows(eqn):
            return Link.REDUCTION
        is_over_rows = shape(var) == self.rows and len(self.rows) - 1 in axes
        return (
            Link.TOTAL if name_of(eqn) == "reduce_sum" and (is_over_rows or not shape(y)) else None
        )

    def _has_these_rows(self, eqn: JaxprEqn) -> bool:
        rows = rows_of(eqn)
        return rows is not None and (math.prod(rows), rows[-1]) == (size(self.x), self.rows[-1])

    def _lies_like_x(self, var: Any) -> bool:
        """Returns whether it has the size of a chain's value, and is sharded as x is."""
        split, lead = steps.split_axes(var), len(self.rows) - 1
        is_alike = split == steps.split_axes(self.x) and (
            not split or shape(var)[:lead] == self.rows[:-1]
        )
        return is_alike and (self.is_whole(var) or self.is_per_row(var))

    def _can_read(self, eqn: JaxprEqn) -> bool:
        output = steps.shape_of_step(eqn)
        target = self.rows if math.prod(output) == size(self.x) else (*self.rows[:-1], 1)
        for index in range(len(eqn.invars)):
            source, view = steps.source_of(self.graph, eqn, index)
            is_readable = steps.is_constant(source) or dtype(source) in DTYPES[self.arithmetic]
            if not (is_readable and steps.regroup(view, output, target)):
                return False
        return True


def _is_number(var: Any) -> bool:
    return dtype(var) in FLOATS or jnp.issubdtype(dtype(var), jnp.integer)
