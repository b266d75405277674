"""Moves each marker's neighbours into its region."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jax_norm._backends.choose import assign
from jax_norm._primitive import marker
from jax_norm._rewrite import layout, remarks, shortcuts, steps
from jax_norm._rewrite.absorb import Limits, Selection, absorb
from jax_norm._rewrite.annotations import AnnotatedGraph
from jax_norm._rewrite.graph import Graph
from jax_norm._rewrite.limits import fits_a_kernel
from jax_norm._rewrite.moves.hoist import hoist_transpose
from jax_norm._rewrite.moves.take import take_moves
from jax_norm._rewrite.steps import StepKind
from jax_norm._rewrite.translate import Fused, translate
from jax_norm._rewrite.weigh import Weighing
from jax_norm._runtime import compiler

# What each kind of norm can take.
_NEIGHBOURS = {
    StepKind.NORM: frozenset(StepKind) - {StepKind.SLAB_NORM},
    StepKind.SLAB_NORM: frozenset([StepKind.ELEMENTWISE, StepKind.RESHAPE]),
}


def fuse_markers(
    eqns: list[JaxprEqn], outvars: Sequence[Any], keeps_names: bool, weighing: Weighing
) -> list[JaxprEqn]:
    """Returns the equations, rewritten."""
    if not any(map(marker.region_of, eqns)):
        return eqns
    graph = AnnotatedGraph(eqns, outvars, keeps_names)
    for edit in (
        functools.partial(_fuse, weighing=weighing),
        shortcuts.join,
        layout.move_channels_last,
        take_moves,
    ):
        for eqn in graph.eqns():
            if marker.region_of(eqn) and eqn in graph:
                edit(graph, eqn)
    return graph.annotated()


def _fuse(graph: AnnotatedGraph, norm: JaxprEqn, weighing: Weighing) -> None:
    """Decides the norm's path, and gives it the largest region that can run."""
    if not (step := steps.step_of(graph, norm)):
        return
    region = weighing.norm(graph, norm, norm.invars[0], norm.outvars[0], norm)
    old, norm = norm, norm.replace(params={"region": region})
    graph.replace([old], [norm])
    if region.reason:  # XLA fuses the JAX path itself.
        return
    y = _grow(graph, norm, step.kind)
    if (grown := graph.producer(y)) and (hoisted := hoist_transpose(graph, grown)):
        _grow(graph, hoisted, step.kind)


def _grow(graph: Graph, norm: JaxprEqn, kind: StepKind) -> Any:
    """Gives the norm its neighbours, and returns one of the new marker's results."""
    selection, largest = _largest(graph, norm, Limits(_NEIGHBOURS[kind]))
    warning = None if _is_built(largest) else compiler.why_unavailable()
    if warning or not _put(graph, norm, largest, selection):
        smaller = _largest_built(graph, norm, selection)
        region = dataclasses.replace(
            smaller.region, warning=warning if len(largest.eqns) > 1 else None
        )
        largest = smaller._replace(region=region)
        _put(graph, norm, largest, selection)
    return norm.outvars[0] if norm in graph else largest.outvars[0]


def _largest(graph: Graph, norm: JaxprEqn, limits: Limits) -> tuple[Selection, Fused]:
    """Returns the first region that a kernel takes, under ever tighter limits."""
    while len((selection := absorb(graph, norm, limits)).eqns) > 1:
        fused = translate(graph, norm, selection.eqns)
        if fused and (_is_built(fused) or fits_a_kernel(fused.region, fused.dtypes)):
            return selection, fused
        if fused is None and StepKind.COLUMNS in limits.kinds:
            limits = dataclasses.replace(limits, kinds=limits.kinds - {StepKind.COLUMNS})
        else:
            limits = dataclasses.replace(
                limits, steps=min(limits.steps, len(selection.eqns) - 1) * 3 // 4
            )
    return selection, _alone(norm)


def _largest_built(graph: Graph, norm: JaxprEqn, within: Selection) -> Fused:
    """Grows the norm by the nearest of those steps, for as long as a built kernel covers them."""

    def larger(fused: Fused) -> Iterator[Fused]:
        before = ([graph.producer(var)] for var in fused.invars)
        for more in (*before, *map(graph.users, fused.outvars)):
            allowed = frozenset(within.eqns).intersection([*fused.eqns, *more])
            eqns = absorb(graph, norm, dataclasses.replace(within.limits, only=allowed)).eqns
            if len(eqns) > len(fused.eqns) and (found := translate(graph, norm, eqns)):
                yield found

    best = _alone(norm)
    while found := next(filter(_is_built, larger(best)), None):
        best = found
    return best


def _alone(norm: JaxprEqn) -> Fused:
    return Fused(norm.params["region"], [*norm.invars], [*norm.outvars], [norm])


def _is_built(fused: Fused) -> bool:
    return not assign(fused.region, fused.dtypes).backend.is_generated


def _put(graph: Graph, norm: JaxprEqn, fused: Fused, selection: Selection) -> bool:
    """Replaces the region's equations by its marker. Returns False if the graph forbids that."""
    if _is_built(fused):
        why = remarks.why_not_more(graph, fused, selection)
        labels = (remarks.label_of_built(graph, norm, fused),)
        fused = fused._replace(region=dataclasses.replace(fused.region, labels=labels, remarks=why))
    return graph.replace_and_prune(dict.fromkeys(fused.eqns), [fused.marker(norm)])
