"""Joins the two batch norms of `relu(norm(x) + norm(shortcut))`, once each has its neighbours.

The shortcut's output and its gradient then never go through memory.
"""

import dataclasses
from typing import Any

from jax.extend.core import JaxprEqn

from jax_norm._backends.built.reading import read
from jax_norm._backends.choose import assign
from jax_norm._primitive import marker
from jax_norm._region.formula import SHORTCUT
from jax_norm._region.from_jaxpr import have_one_context
from jax_norm._region.geometry import Channels
from jax_norm._region.program import Builder
from jax_norm._region.region import Computation, Label, Region
from jax_norm._rewrite.graph import Graph
from jax_norm._rewrite.steps import dtype


def join(graph: Graph, main: JaxprEqn) -> None:
    """Joins the marker with the norm whose output it adds, if a built kernel takes the two."""
    first = main.params["region"]
    if not _is_batch_norm(first):
        return
    operands = dict(zip(first.operand_names, main.invars, strict=True))
    reading = read(first, tuple(map(dtype, main.invars)))
    name = reading.sources["shortcut"].name if reading and "shortcut" in reading.sources else "x"
    source = None if name == "x" else graph.producer(shortcut := operands.pop(name))
    if source is None or not (second := marker.region_of(source)) or not _is_batch_norm(second):
        return
    is_alike = (first.geometry, first.implementation) == (second.geometry, second.implementation)
    has_one_type = source.invars[0].aval == shortcut.aval == operands["x"].aval
    if not (is_alike and has_one_type and have_one_context(main, source)):
        return
    if shortcut is not source.outvars[0] or not graph.has_one_use(shortcut):
        return

    joined = _joined(first, name, second)
    invars: list[Any] = [*operands.values(), *source.invars]
    if not assign(joined, tuple(map(dtype, invars))).backend.is_generated:
        outvars = [*main.outvars, *source.outvars[1:]]
        graph.replace(
            [source, main],
            [main.replace(invars=invars, outvars=outvars, params={"region": joined})],
        )


def _is_batch_norm(region: Region) -> bool:
    """Returns whether it is one measured batch norm on the kernels, whose output is used."""
    geometry = region.geometry
    if not isinstance(geometry, Channels) or geometry.group or geometry.mapped or region.reason:
        return False
    return region.gives_output and len(region.computation.program.nodes_with_op("mean")) == 1


def _joined(first: Region, operand: str, second: Region) -> Region:
    """Returns the region in which the second's output takes the place of the first's operand."""
    names = {n: SHORTCUT + n for n in (*second.operand_names, *dict(second.computation.dtypes))}
    names["x"], builder = "shortcut", Builder()
    values = builder.inline(second.computation.program.renamed(names), {})
    output, *moments = (result._replace(name=names[result.name]) for result in second.results)
    values |= builder.inline(first.computation.program, {operand: values.pop(output.name)})
    dtypes = dict(first.computation.dtypes) | {moment.name: moment.dtype for moment in moments}
    ((norm, fused),), placements = first.labels, [p for p in first.operands if p[0] != operand]
    return dataclasses.replace(
        first,
        computation=Computation.of(builder.finish(values), dtypes, {}),
        operands=(*placements, *((names[name], placement) for name, placement in second.operands)),
        results=(*first.results, *moments),
        labels=(Label(norm, (*fused, "shortcut's norm")), *second.labels),
    )
