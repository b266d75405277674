"""Writes the equations that a norm has absorbed as one region."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn

from jax_norm._primitive import marker
from jax_norm._region import rounding
from jax_norm._region.arrays import Shape
from jax_norm._region.dropout import SEED_DTYPE
from jax_norm._region.from_jaxpr import Unsupported
from jax_norm._region.geometry import Rows, runs_on_rows
from jax_norm._region.pairs import Pairing
from jax_norm._region.program import Builder, Program, numbered
from jax_norm._region.region import Computation, Label, Part, Region, Result
from jax_norm._rewrite import columns, steps
from jax_norm._rewrite.absorb import results_of
from jax_norm._rewrite.columns import Columns, Value
from jax_norm._rewrite.graph import Graph
from jax_norm._rewrite.operands import Operands
from jax_norm._rewrite.steps import StepKind, dtype, shape
from jax_norm._rewrite.words import word_for

# On some columns of a row, only arithmetic whose derivative is finite everywhere is taken. The
# kernel computes the other columns too, and a NaN there could reach a gradient.
_ON_PARTS = ("operand", "constant", "add", "sub", "mul", "neg", "widen", "narrow", "stop_gradient")


class Fused(NamedTuple):
    """A region, and the equations that it stands for."""

    region: Region
    invars: list[Any]
    outvars: list[Any]
    eqns: Sequence[JaxprEqn]

    @property
    def dtypes(self) -> tuple[np.dtype, ...]:
        return tuple(map(dtype, self.invars))

    def marker(self, like: JaxprEqn) -> JaxprEqn:
        return like.replace(
            invars=self.invars, outvars=self.outvars, params={"region": self.region}
        )


def translate(graph: Graph, norm: JaxprEqn, eqns: Sequence[JaxprEqn]) -> Fused | None:
    """Returns the region of `eqns`, which are the norm and its neighbours, or None if none is."""
    region = marker.region_of(norm)
    assert region is not None
    moves = [eqn for eqn in eqns if _kind(graph, eqn) == StepKind.COLUMNS]
    if moves and any(dtype(var) == SEED_DTYPE for eqn in eqns for var in eqn.invars):
        return None  # The kernel draws dropout's mask for adjacent columns, and not for pairs.
    for pairing in columns.candidates(moves, steps.rows_shape(region)) if moves else [None]:
        with contextlib.suppress(Unsupported):
            return _Translation(graph, norm, region, eqns, pairing).finish()
    return None


def result_for(var: Any, name: str) -> Result:
    spec = tuple(map(steps.split_axes(var).get, range(len(shape(var)))))
    return Result(name, shape(var), dtype(var), spec)


def _kind(graph: Graph, eqn: JaxprEqn) -> StepKind:
    step = steps.step_of(graph, eqn)
    assert step is not None
    return step.kind


class _Translation:
    def __init__(
        self,
        graph: Graph,
        norm: JaxprEqn,
        region: Region,
        eqns: Sequence[JaxprEqn],
        pairing: Pairing | None,
    ) -> None:
        self.graph, self.norm, self.region, self.eqns = graph, norm, region, eqns
        self.rows, self.pairing, self.builder = steps.rows_shape(region), pairing, Builder()
        self.outvars = results_of(graph, dict.fromkeys(eqns))
        self.values: dict[Any, Value] = {}
        self.operands = Operands(
            graph,
            self.builder,
            self.rows,
            isinstance(region.geometry, Rows),
            region.computation.arithmetic,
        )
        self.inputs_of_norms: dict[int, np.dtype] = {}
        self.max_axes: dict[Any, Shape] = {}
        self.users_nodes: set[int] = set()
        for eqn in eqns:
            for var, value in zip(eqn.outvars, self._values_of(eqn), strict=True):
                # What follows in the region sees a result as it is written.
                if var in self.outvars and var not in self.max_axes:
                    value = value._replace(node=self.operands.rounded(value.node, dtype(var)))
                self.values[var] = value

    def finish(self) -> Fused:
        settled, new = rounding.settle(tuple(self.builder.nodes), frozenset(self.users_nodes))
        names: dict[tuple[int, np.dtype], str] = {}  # Equal results are written once.
        results = []
        moments = [
            v for v, r in zip(self.norm.outvars, self.region.results, strict=True) if r.is_moment
        ]
        for var in self.outvars:
            name = names.setdefault((new[self.values[var].node], dtype(var)), f"y{len(names)}")
            results.append(
                result_for(var, name)._replace(
                    max_axes=self.max_axes.get(var), is_moment=var in moments
                )
            )
        nodes = tuple((name, node) for (node, _), name in names.items())
        computation = Computation.of(
            Program(settled, nodes, self.pairing),
            {name: written for (_, written), name in names.items()},
            {new[node]: rounded for node, rounded in self.inputs_of_norms.items()},
            self.operands.arithmetic,
        )
        if "x" not in computation.program.operands or len(self.max_axes) == len(results):
            raise Unsupported

        operands = {
            name: self.operands.named[name] for name in ("x", *computation.program.operands)
        }
        norms = [region for eqn in self.eqns if (region := marker.region_of(eqn))]
        is_row = isinstance(self.region.geometry, Rows)
        region = dataclasses.replace(
            self.region,
            computation=computation,
            geometry=Rows((len(self.rows) - 1,)) if is_row else self.region.geometry,
            operands=tuple((name, placement) for name, (_, placement) in operands.items()),
            results=tuple(results),
            labels=self._labels(),
            implementation="cuda" if any(n.implementation == "cuda" for n in norms) else None,
            warning=None,
            remarks=(),
        )
        return Fused(region, [var for var, _ in operands.values()], self.outvars, self.eqns)

    def _labels(self) -> tuple[Label, ...]:
        """Gives each norm the steps up to the next norm. The first also gets those before it."""
        norms: list[tuple[str, list[str]]] = []
        labels: list[str] = []
        others = {StepKind.COLUMNS: "RoPE", StepKind.MAXIMUM: "maximum"}
        for eqn in self.eqns:
            if region := marker.region_of(eqn):
                ((name, fused),) = region.labels
                labels = [] if norms else labels
                labels += fused
                norms.append((name, labels))
            elif (kind := _kind(self.graph, eqn)) != StepKind.RESHAPE:
                labels.append(others.get(kind) or word_for(eqn))
        return tuple(Label(name, tuple(dict.fromkeys(fused))) for name, fused in norms)

    def _values_of(self, eqn: JaxprEqn) -> Sequence[Value]:
        step, var = steps.step_of(self.graph, eqn), eqn.invars[0]
        assert step is not None
        if step.kind == StepKind.RESHAPE:
            return [self._input(eqn, 0, "whole", shape(var))]
        if step.kind == StepKind.COLUMNS:
            assert self.pairing is not None
            args = [self.values[var] for var in eqn.invars]
            return Columns(self.builder, self.pairing, self.rows).apply(eqn, args)
        if step.kind == StepKind.MAXIMUM:
            is_whole = not shape(eqn.outvars[0])
            axes = tuple(range(len(self.rows))) if is_whole else tuple(eqn.params["axes"])
            self.max_axes[eqn.outvars[0]] = axes
            largest = self.builder.apply("row_max", self.values[var].node)
            # Its gradient goes another way. See `_maximum` in _primitive/run.py.
            return [Value(self.builder.apply("stop_gradient", largest))]

        parts = {value.part for v in eqn.invars if (value := self._inner_value(v))} or {"whole"}
        if len(parts) > 1:
            raise Unsupported
        (part,) = parts
        nodes = [self._input(eqn, i, part).node for i in range(len(eqn.invars))]
        if region := marker.region_of(eqn):
            return self._inline(region, nodes)
        assert step.program is not None and step.marked is not None
        if part != "whole" and any(node.op not in _ON_PARTS for node in step.program.nodes):
            raise Unsupported
        start = len(self.builder.nodes)
        y = self.builder.inline(step.marked, numbered(nodes))["y"]
        self.users_nodes.update(range(start, len(self.builder.nodes)))
        return [Value(y, part)]

    def _inline(self, region: Region, nodes: list[int]) -> list[Value]:
        """Adds a norm's program, on these operands."""
        computation, operands = (
            region.computation,
            dict(zip(region.operand_names, nodes, strict=True)),
        )
        for number, exact in computation.inputs_of_norms:
            # Backward may keep a row norm's input, so that must be a value of its dtype.
            node = computation.program.nodes[number]
            if node.op == "operand" and runs_on_rows(region.geometry):
                operands[str(node.param)] = self.operands.rounded(operands[str(node.param)], exact)
        values = self.builder.inline(computation.program_with_inputs(), operands)
        self.inputs_of_norms |= computation.inputs_among(values)
        return [Value(self._as_written(values[r.name], r.dtype)) for r in region.results]

    def _as_written(self, node: int, written: np.dtype) -> int:
        """Returns a norm's result. In float32, it keeps its rounding only where that decides."""
        if node in self.inputs_of_norms:
            return node
        if self.operands.arithmetic == np.float64:
            return self.operands.rounded(node, written)
        return rounding.marked(self.builder, node, written.name)

    def _inner_value(self, var: Any) -> Value | None:
        return None if self.graph.producer(var) is None else self.values.get(var)

    def _input(self, eqn: JaxprEqn, index: int, part: Part, whole: Shape | None = None) -> Value:
        """Returns one of a step's inputs. `whole` is its shape, if it is not to be broadcast."""
        role = self.region.operand_names[index] if eqn is self.norm else None
        inner = self._inner_value(eqn.invars[index])
        return inner or Value(self.operands.read(eqn, index, part, whole, role), part)
