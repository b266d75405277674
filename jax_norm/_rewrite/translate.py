"""Writes the equations that a region has taken as its program, and as one marker."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jax_norm._ops.marker import Norm
from jax_norm._ops.region.call import Operand, Part, Region, Result
from jax_norm._ops.region.passes import Description
from jax_norm._ops.region.row import call as row_call
from jax_norm._ops.region.slab import as_program as slab_program
from jax_norm._ops.region.slab import call as slab_call
from jax_norm._ops.row import as_program
from jax_norm._region import rounding
from jax_norm._region.from_jaxpr import FLOATS, Unsupported
from jax_norm._region.program import Builder, Pairing, Span, needed_for, numbered
from jax_norm._rewrite import columns, layout, slabs, steps
from jax_norm._rewrite.absorb import results_of
from jax_norm._rewrite.columns import Columns, Value
from jax_norm._rewrite.graph import Graph
from jax_norm._rewrite.steps import Kind, dtype, shape

# Shared memory limits a region. These are the bytes for each element, in all inputs and results of
# x's size together, and the number of smaller inputs that have x's width.
_MAX_BYTES, _MAX_SHARED_INPUTS = 24, 6
_MAX_INPUTS = 12
_MAX_NODES = 512  # A step may be a whole function, so the limit on steps does not bound these.
_MAX_SLAB_STREAMS = 5  # A slab kernel's arrays that vary among a channel's positions.

_NORMS = (Kind.NORM, Kind.SLAB_NORM)

# On some columns of a row, only arithmetic whose derivative is finite everywhere is taken. The
# kernel computes the other columns too, and a NaN there could reach a gradient.
_ON_PARTS = ("operand", "constant", "add", "sub", "mul", "neg", "widen", "narrow", "stop_gradient")


class TooLarge(Exception):
    """The region has more arrays or nodes than a kernel has room for."""


def translate(graph: Graph, norm: JaxprEqn, eqns: Sequence[JaxprEqn]) -> JaxprEqn:
    """The marker that can replace `eqns`. Raises `Unsupported` or `TooLarge` if there is none."""
    rows = steps.rows_shape(norm)
    moves = [eqn for eqn in eqns if _kind(graph, eqn) == Kind.COLUMNS]
    for pairing in columns.candidates(moves, rows) if moves else [None]:
        with contextlib.suppress(Unsupported):
            return _Translation(graph, eqns, rows, pairing).marker(norm)
    raise Unsupported


def _kind(graph: Graph, eqn: JaxprEqn) -> Kind:
    step = steps.step_of(graph, eqn)
    assert step is not None
    return step.kind


def _split(var: Any) -> list[Any]:
    return [*steps.split_axes(var).values()]


class _Translation:
    def __init__(
        self, graph: Graph, eqns: Sequence[JaxprEqn], rows: tuple[int, ...], pairing: Pairing | None
    ) -> None:
        self.graph, self.eqns, self.rows, self.pairing = graph, eqns, rows, pairing
        self.builder = Builder()
        self.is_slab = any(_kind(graph, eqn) == Kind.SLAB_NORM for eqn in eqns)
        self.outvars = results_of(graph, dict.fromkeys(eqns))
        self.values: dict[Any, Value] = {}
        self.operands: dict[str, tuple[Any, Operand]] = {}
        self.inputs_of_norms: dict[int, np.dtype] = {}
        self.max_axes: dict[Any, tuple[int, ...]] = {}
        self.users_nodes: set[int] = set()
        for eqn in eqns:
            for var, value in zip(eqn.outvars, self._values_of(eqn), strict=True):
                if value is None:
                    continue
                # What follows in the region sees a result as it is written.
                if var in self.outvars and var not in self.max_axes:
                    value = value._replace(node=self._rounded(value.node, dtype(var)))
                self.values[var] = value
        if len(self.builder.nodes) > _MAX_NODES:
            raise TooLarge

        self.builder, new = rounding.settle(self.builder.nodes, self.users_nodes)
        self.values = {var: v._replace(node=new[v.node]) for var, v in self.values.items()}
        self.inputs_of_norms = {new[n]: own for n, own in self.inputs_of_norms.items()}

    def marker(self, norm: JaxprEqn) -> JaxprEqn:
        names: dict[tuple[int, np.dtype], str] = {}  # Equal results are written once.
        results = []
        for var in self.outvars:
            name = slab_call.COUNT
            if var in self.values:
                name = names.setdefault((self.values[var].node, dtype(var)), f"y{len(names)}")
            is_moment = self.is_slab and var in norm.outvars[1:]
            results.append(Result(name, shape(var), dtype(var), self.max_axes.get(var), is_moment))
        nodes = {name: node for (node, _), name in names.items()}
        program = self.builder.finish(nodes, self.pairing)
        if "x" not in program.operands or len(self.max_axes) == len(results):
            raise Unsupported

        # Finishing renumbers the nodes, and does so in the same way for further results inside.
        needed = needed_for(self.builder.nodes, nodes.values())
        inner = {n: d for n, d in self.inputs_of_norms.items() if n in needed}
        renumbered = dict(self.builder.finish(nodes | numbered(inner)).results)
        norms = [eqn.params["norm"] for eqn in self.eqns if _kind(self.graph, eqn) in _NORMS]
        description = Description(
            program,
            tuple((name, own) for (_, own), name in names.items()),
            tuple((renumbered[str(i)], own) for i, own in enumerate(inner.values())),
            any(own.option("implementation") == "cuda" for own in norms),
            any("mask" in own.operands for own in norms),
        )
        operands = {name: self.operands[name] for name in ("x", *program.operands)}
        slab = self._slab_options(norm) if self.is_slab else {}
        self._check_size(operands, description, slab.get("layout"))
        region = Region(
            description,
            tuple((name, own) for name, (_, own) in operands.items()),
            tuple(results),
            self._labels(slab.get("layout")),
        )
        numbers = tuple(range(len(results)))
        op = slab_call.OP if self.is_slab else row_call.OP
        fused = Norm(op, tuple(operands), (("region", region), *slab.items()), numbers)
        invars = [var for var, _ in operands.values()]
        return norm.replace(invars=invars, outvars=self.outvars, params={"norm": fused})

    def _slab_options(self, eqn: JaxprEqn) -> dict[str, Any]:
        norm = eqn.params["norm"]
        channels_to = layout.channels_to(self.graph, eqn, eqn.invars[0], eqn.outvars[0])
        sync = {name: norm.option(name) for name in ("axis_name", "axis_index_groups")}
        return {"layout": slabs.layout_of(eqn, channels_to), **sync}

    def _check_size(
        self, operands: dict[str, tuple[Any, Operand]], description: Description, slab: Any
    ) -> None:
        wholes = [dtype(var) for var, own in operands.values() if own.shape == self.rows]
        if slab:
            kept = {*range(slab.mapped + (slab.group is not None)), *slab.channels}
            shapes = [own.shape for _, own in operands.values()]
            streams = sum(
                any(n > 1 and axis not in kept for axis, n in enumerate(s)) for s in shapes
            )
            results = sum(steps.size(var) == math.prod(self.rows) for var in self.outvars)
            is_large = streams + results > _MAX_SLAB_STREAMS
        else:
            wide = [own for _, own in operands.values() if own.shape[-1] > 1]
            total = sum(own.itemsize for own in wholes + [own for _, own in description.results])
            is_large = total > _MAX_BYTES or len(wide) - len(wholes) > _MAX_SHARED_INPUTS
        if is_large or len(operands) > _MAX_INPUTS:
            raise TooLarge

    def _labels(self, slab: Any) -> tuple[tuple[str, tuple[str, ...]], ...]:
        """Each norm's name, and the steps up to the next norm. The first also has those before."""
        norms: list[tuple[str, list[str]]] = []
        labels: list[str] = []
        others = {Kind.COLUMNS: "RoPE", Kind.MAXIMUM: "maximum"}
        for eqn in self.eqns:
            kind = _kind(self.graph, eqn)
            if kind in _NORMS:
                labels = [] if norms else labels
                labels += eqn.params["norm"].fused
                norms.append((eqn.params["norm"].op.name, labels))
            elif kind != Kind.RESHAPE:
                labels.append(others.get(kind) or steps.label(eqn))
        if slab and slab.channels_to:
            labels.append(layout.LABELS[slab.channels_to])
        return tuple((name, tuple(dict.fromkeys(own))) for name, own in norms)

    def _values_of(self, eqn: JaxprEqn) -> Sequence[Value | None]:
        step, var = steps.step_of(self.graph, eqn), eqn.invars[0]
        assert step is not None
        if step.kind == Kind.RESHAPE:
            return [self._input(eqn, 0, "whole", shape(var))]
        if step.kind == Kind.COLUMNS:
            assert self.pairing is not None
            args = [self.values[var] for var in eqn.invars]
            return Columns(self.builder, self.pairing, self.rows).apply(eqn, args)
        if step.kind == Kind.MAXIMUM:
            is_whole = not shape(eqn.outvars[0])
            axes = tuple(range(len(self.rows))) if is_whole else tuple(eqn.params["axes"])
            self.max_axes[eqn.outvars[0]] = axes
            return [Value(self.builder.apply("row_max", self.values[var].node))]

        parts = {value.part for v in eqn.invars if (value := self._own(v))} or {"whole"}
        if len(parts) > 1:
            raise Unsupported
        (part,) = parts
        nodes = [self._input(eqn, i, part).node for i in range(len(eqn.invars))]
        if step.program is None or step.marked is None:
            return self._slab_norm(eqn, nodes) if self.is_slab else self._norm(eqn, nodes)
        if part != "whole" and any(node.op not in _ON_PARTS for node in step.program.nodes):
            raise Unsupported
        start = len(self.builder.nodes)
        y = self.builder.inline(step.marked, numbered(nodes))["y"]
        self.users_nodes.update(range(start, len(self.builder.nodes)))
        return [Value(y, part)]

    def _norm(self, eqn: JaxprEqn, nodes: list[int]) -> list[Value]:
        norm = eqn.params["norm"]
        dtypes = dict(zip(norm.operands, map(dtype, eqn.invars), strict=True))
        total = as_program.dtype_of_total(dtypes, norm.option("residual_dtype"))

        def round_total(node: int) -> int:
            node = self._rounded(node, total)
            if self.builder.nodes[node].op != "operand":
                self.inputs_of_norms[node] = total
            return node

        arrays = dict(zip(norm.operands, nodes, strict=True))
        coarse = dtype(eqn.outvars[0]) == jnp.bfloat16
        leaves = as_program.add_nodes(
            self.builder, steps.CENTERED[norm.op], dict(norm.options), arrays, round_total, coarse
        )
        *outputs, _ = leaves
        leaves[:-1] = (
            rounding.marked(self.builder, y, dtype(eqn.outvars[0]).name) for y in outputs
        )
        return [Value(leaves[index]) for index in norm.results]

    def _slab_norm(self, eqn: JaxprEqn, nodes: list[int]) -> list[Value | None]:
        norm = eqn.params["norm"]
        arrays, coarse = (
            dict(zip(norm.operands, nodes, strict=True)),
            dtype(eqn.outvars[0]) == jnp.bfloat16,
        )
        total, leaves = slab_program.add_nodes(self.builder, dict(norm.options), arrays, coarse)
        assert leaves[0] is not None
        leaves[0] = rounding.marked(self.builder, leaves[0], dtype(eqn.outvars[0]).name)
        if "pre_bias" not in arrays:  # That is added in float32.
            self.inputs_of_norms[total] = dtype(eqn.invars[0])
        return [None if (leaf := leaves[index]) is None else Value(leaf) for index in norm.results]

    def _rounded(self, node: int, target: np.dtype) -> int:
        own = self.builder.nodes[node]
        is_exact = own.op == "operand" and dtype(self.operands[str(own.param)][0]) == target
        if is_exact or target == np.float32:
            return node
        return self.builder.apply("narrow", node, param=target.name)

    def _own(self, var: Any) -> Value | None:
        return None if self.graph.producer(var) is None else self.values.get(var)

    def _input(
        self, eqn: JaxprEqn, index: int, part: Part, whole: tuple[int, ...] | None = None
    ) -> Value:
        """One of a step's inputs. `whole` is its shape, if it is not to be broadcast."""
        var = eqn.invars[index]
        if value := self._own(var):
            return value
        source: Any
        source, view = (var, whole) if whole else steps.source_of(self.graph, eqn, index)

        def as_cast(node: int) -> int:
            return functools.reduce(
                self._rounded, steps.roundings_between(self.graph, source, var), node
            )

        if steps.is_constant(source):
            return Value(
                as_cast(self.builder.constant(np.asarray(source.val).astype(dtype(source))))
            )

        own = self._operand(view, whole or shape(eqn.outvars[0]), part)
        known = (n for n, (other, its) in self.operands.items() if other is source and its == own)
        is_x = own.shape == self.rows and dtype(source) in FLOATS and "x" not in self.operands
        is_x &= bool(whole) or _split(source) == _split(eqn.outvars[0])
        name = next(known, "x" if is_x else f"a{len(self.operands)}")
        self.operands[name] = source, own
        # Which of a slab's operands vary within a row is settled later. See _region/channels.py.
        is_word = own.shape[-1] < self.rows[-1] and own.part == "whole" and not self.is_slab
        span = Span.ROW if is_word else Span.ELEMENT
        node = as_cast(self.builder.operand(name, span, dtype(source) == np.bool_))
        return Value(self.builder.apply("first", node) if own.part == "half" else node, part)

    def _operand(self, view: tuple[int, ...], output: tuple[int, ...], part: Part) -> Operand:
        if part == "whole":
            if not (shapes := steps.regroup(view, output, self.rows)):
                raise Unsupported
            return Operand(view, *shapes)
        lead = len(self.rows) - 1
        if output[:lead] != self.rows[:lead]:
            raise Unsupported
        if math.prod(view[lead:]) == 1:
            return Operand(view, view, (*view[:lead], 1))
        filled = (*view[:lead], *output[lead:])
        return Operand(view, filled, (*view[:lead], math.prod(output[lead:])), part)
