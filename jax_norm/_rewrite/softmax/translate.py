"""Writes a chain as a region.

What leads to the chain is rounded as it is written, because `exp` magnifies those roundings. From
the maximum to the last sum, nothing is rounded, as it does inside a norm.
"""

from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jax_norm._primitive import marker
from jax_norm._region import rounding, softmax
from jax_norm._region.from_jaxpr import name_of
from jax_norm._region.geometry import Rows
from jax_norm._region.program import Builder, Program, Span, numbered
from jax_norm._region.region import Computation, Label, Region
from jax_norm._rewrite import steps
from jax_norm._rewrite.absorb import results_of
from jax_norm._rewrite.graph import variables
from jax_norm._rewrite.operands import Operands
from jax_norm._rewrite.softmax.chain import Chain
from jax_norm._rewrite.softmax.links import Link, Links
from jax_norm._rewrite.steps import dtype, shape
from jax_norm._rewrite.translate import Fused, result_for
from jax_norm._rewrite.words import word_for


def translate(links: Links, chain: Chain) -> Fused | None:
    """Returns the chain's region, or None if it reads no array of its own size."""
    return _Translation(links, chain).finish()


class _Translation:
    def __init__(self, links: Links, chain: Chain) -> None:
        self.links, self.graph, self.chain, self.builder = links, links.graph, chain, Builder()
        self.operands = Operands(self.graph, self.builder, links.rows, True, links.arithmetic)
        self.outvars = results_of(self.graph, dict.fromkeys(self.graph.in_order(chain.replaced)))
        self.values: dict[Any, int] = {}
        self.users_nodes: set[int] = set()
        self.reduced = self._leading_to(
            [e for e, link in chain.links.items() if link in (Link.REDUCTION, Link.TOTAL)]
        )
        for eqn, link in chain.links.items():
            (var,), node = eqn.outvars, self._value_of(eqn, link)
            # What follows in the region sees a result as it is written.
            is_written = var in self.outvars and links.is_whole(var)
            self.values[var] = self.operands.rounded(node, dtype(var)) if is_written else node

    def finish(self) -> Fused | None:
        nodes, new = rounding.settle(tuple(self.builder.nodes), frozenset(self.users_nodes))
        names: dict[tuple[int, np.dtype], str] = {}  # Equal results are written once.
        results = []
        for var in self.outvars:
            name = names.setdefault((new[self.values[var]], dtype(var)), f"y{len(names)}")
            results.append(result_for(var, name)._replace(sum_axes=self._summed_axes(var)))
        program = Program(nodes, tuple((name, node) for (node, _), name in names.items()))
        scores = (
            softmax.without_widening(nodes, nodes[n].args[0])
            for n in program.nodes_with_op("row_max")
        )
        computation = Computation.of(
            program,
            {name: written for (_, written), name in names.items()},
            {
                n: np.dtype(str(nodes[n].param))
                if nodes[n].op == "narrow"
                else self.links.arithmetic
                for n in list(scores)[:2]
                if nodes[n].span == Span.ELEMENT
            },
            self.links.arithmetic,
        )
        if "x" not in computation.program.operands:
            return None
        operands = {n: self.operands.named[n] for n in ("x", *computation.program.operands)}
        markers = [region for eqn in self.chain.links if (region := marker.region_of(eqn))]
        region = Region(
            computation,
            Rows((len(self.links.rows) - 1,)),
            tuple((name, placement) for name, (_, placement) in operands.items()),
            tuple(results),
            (Label(_name_of(computation.program), self._neighbours()),),
            "cuda" if any(region.implementation == "cuda" for region in markers) else None,
            is_softmax=True,
        )
        return Fused(
            region, [var for var, _ in operands.values()], self.outvars, [*self.chain.replaced]
        )

    def _value_of(self, eqn: JaxprEqn, link: Link) -> int:
        builder, (var, *_) = self.builder, eqn.invars
        if link == Link.LABELS:
            column = self.links.column_among(eqn)
            args = [
                builder.apply("column") if i == column else self._input(eqn, i) for i in range(2)
            ]
            return builder.apply(name_of(eqn), *args, is_bool=True)
        if link in (Link.VIEW, Link.REDUCTION, Link.TOTAL):
            node = (
                self.values[var]
                if var in self.values
                else self.operands.read(eqn, 0, whole=shape(var))
            )
            op = "row_max" if name_of(eqn) == "reduce_max" else "row_sum"
            return node if link == Link.VIEW else builder.apply(op, node)
        args = [self._input(eqn, index) for index in range(len(eqn.invars))]
        if region := marker.region_of(eqn):
            args[0] = builder.apply("widen", self.operands.rounded(args[0], dtype(var)))
            self.users_nodes.add(args[0])
            y = builder.inline(
                region.computation.program, dict(zip(region.operand_names, args, strict=True))
            )["y"]
            return (
                y
                if eqn in self.reduced
                else rounding.marked(builder, y, dtype(eqn.outvars[0]).name)
            )

        step = steps.step_of(self.graph, eqn)
        assert step and step.program and step.marked
        if step.only_op() == "narrow" and self._is_widened_sum(args[0], dtype(eqn.outvars[0])):
            return args[0]
        is_inner = eqn in self.chain.late and (
            eqn in self.reduced or not self.links.is_whole(eqn.outvars[0])
        )
        is_inner |= name_of(eqn) == "exp" and eqn in self.reduced
        start = len(builder.nodes)
        y = builder.inline(step.program.exact() if is_inner else step.marked, numbered(args))["y"]
        self.users_nodes.update(range(start, len(builder.nodes)))
        return y

    def _input(self, eqn: JaxprEqn, index: int) -> int:
        var = eqn.invars[index]
        is_inner = self.graph.producer(var) in self.chain.links
        return self.values[var] if is_inner else self.operands.read(eqn, index)

    def _is_widened_sum(self, number: int, target: np.dtype) -> bool:
        """Returns whether it is a sum that is cast to 16 bits, as `jnp.sum` does for such terms."""
        return target.itemsize == 2 and self.builder.nodes[number].op == "row_sum"

    def _summed_axes(self, var: Any) -> tuple[int, ...] | None:
        eqn = self.graph.producer(var)
        if eqn is None or self.chain.links[eqn] != Link.TOTAL:
            return None
        return tuple(eqn.params["axes"] if shape(var) else range(len(self.links.rows)))

    def _leading_to(self, last: list[JaxprEqn]) -> set[JaxprEqn]:
        """Returns those links, and the ones that they depend on."""
        found = set(last)
        for eqn in reversed(self.chain.links):
            if eqn in found:
                found.update(filter(None, map(self.graph.producer, variables(eqn))))
        return found

    def _neighbours(self) -> tuple[str, ...]:
        """Names the element-wise steps before the seed, and those after the normalized values."""
        chain, before = self.chain, self._leading_to([self.links.seed])
        wholes = [
            e
            for e, link in chain.links.items()
            if link == Link.ELEMENTWISE and self.links.is_whole(e.outvars[0])
        ]
        early = [e for e in wholes if e in before and e not in chain.late and name_of(e) != "exp"]
        late = [eqn for eqn in wholes if eqn in chain.late and eqn not in self.reduced]
        return tuple(
            dict.fromkeys(map(word_for, early + late[Link.MARKER not in chain.links.values() :]))
        )


def _name_of(program: Program) -> str:
    """Returns what `explain` calls a chain."""
    if any(program.nodes[number].span > Span.ROW for _, number in program.results):
        has_weights = any(
            softmax.exponent_of_weights(program.nodes, n) is not None
            for n in range(len(program.nodes))
        )
        shifts = len(program.nodes_with_op("exp")) == 1 and program.nodes_with_op("log")
        return "log_softmax" if shifts and not has_weights else "softmax"
    return "cross_entropy" if len(program.nodes_with_op("row_sum")) > 1 else "logsumexp"
