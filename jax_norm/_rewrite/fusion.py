"""Moves each marker's neighbours into it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jax_norm._codegen import compiler
from jax_norm._ops import marker
from jax_norm._primitive.extension import Unavailable
from jax_norm._primitive.kernel import is_symbolic
from jax_norm._region.from_jaxpr import Unsupported
from jax_norm._rewrite import built, decide, layout, shortcuts, steps
from jax_norm._rewrite.absorb import Limits, absorb
from jax_norm._rewrite.annotations import AnnotatedGraph
from jax_norm._rewrite.graph import Graph
from jax_norm._rewrite.steps import Kind
from jax_norm._rewrite.translate import TooLarge, translate

# What each kind of norm can take. None is for a norm that has only its built kernels.
_NEIGHBOURS = {
    Kind.NORM: frozenset(Kind) - {Kind.SLAB_NORM},
    Kind.SLAB_NORM: frozenset([Kind.ELEMENTWISE, Kind.RESHAPE]),
    None: frozenset([Kind.ELEMENTWISE]),
}


def fuse_markers(
    eqns: list[JaxprEqn], outvars: Sequence[Any], keeps_names: bool, mapped: int
) -> list[JaxprEqn]:
    """`mapped` is the size of the vmaps around the whole function."""
    if not any(eqn.primitive is marker.primitive for eqn in eqns):
        return eqns
    graph = AnnotatedGraph(eqns, outvars, keeps_names)
    for fuse in (functools.partial(_fuse, mapped=mapped), shortcuts.join, layout.as_rows):
        for eqn in graph.eqns():
            if eqn.primitive is marker.primitive and eqn in graph:
                fuse(graph, eqn)
    return graph.annotated()


@marker.generates_masked_norms
def _as_region(norm: marker.Norm, types: Sequence[Any]) -> tuple[marker.Norm, list[int]] | None:
    """Returns a masked norm alone as a region, and the places of that's operands among the norm's.

    This is for markers that `fuse_markers` cannot reach: those inside a `custom_vjp`, those that
    are differentiated or run at once, and those of which only the moments are used.
    """
    whole = dataclasses.replace(norm, results=tuple(sorted({0, *norm.results})))
    jaxpr = jax.make_jaxpr(functools.partial(marker.primitive.bind, norm=whole))(*types).jaxpr
    (eqn,) = fuse_markers(jaxpr.eqns, jaxpr.outvars, keeps_names=False, mapped=1)
    region = eqn.params["norm"]
    if not region.op.is_generated:
        return None
    results = tuple(eqn.outvars.index(jaxpr.outvars[whole.results.index(n)]) for n in norm.results)
    return dataclasses.replace(region, results=results), [*map(jaxpr.invars.index, eqn.invars)]


def _fuse(graph: Graph, eqn: JaxprEqn, mapped: int) -> None:
    """Takes a built kernel if one covers the whole region, and otherwise tries to generate one."""
    norm = eqn.params["norm"]
    is_done = norm.op.is_generated or norm.channels_to or shortcuts.has_shortcut(norm)
    if is_done or norm.obstacle or norm.results[0] != 0:  # XLA fuses the JAX path itself.
        return
    if is_symbolic(steps.shape(eqn.outvars[0])):  # A vmap can make it so.
        return
    choice = decide.choice_for(graph, eqn, eqn.invars[0], eqn.outvars[0], mapped)
    if choice.reason:
        graph.replace([eqn], [decide.handed_back(eqn, choice.reason)])
        return
    step = None if choice.as_rows else steps.step_of(graph, eqn)
    can_generate, limits = step is not None, Limits(_NEIGHBOURS[step and step.kind])
    has_built_form = norm.option("factor") is None and "mask" not in norm.operands
    while True:
        selection = absorb(graph, eqn, limits)
        region = dict.fromkeys(selection.eqns)
        found = built.match(graph, eqn, region)
        is_built = len(found.covered) == len(region) and has_built_form
        if not can_generate or is_built:
            break
        try:
            compiler.require()
            if graph.replace_and_prune(region, [translate(graph, eqn, selection.eqns)]):
                return
            can_generate = False
        except Unavailable as error:
            if norm.option("implementation") == "cuda" and not has_built_form:
                raise
            found = dataclasses.replace(
                found, norm=dataclasses.replace(found.norm, warning=str(error))
            )
            break
        except (Unsupported, TooLarge) as error:
            can_generate = len(region) > 1
            if isinstance(error, Unsupported) and Kind.COLUMNS in limits.kinds:
                limits = dataclasses.replace(limits, kinds=limits.kinds - {Kind.COLUMNS})
            else:
                limits = dataclasses.replace(
                    limits, steps=min(limits.steps, len(region) - 1) * 3 // 4
                )

    reasons = built.why_not_more(found)
    if not selection.limits.takes_shared:
        reasons.append("what lies between it and the step before it needs its result")
    target = has_built_form and layout.channels_to(graph, eqn, found.operands["x"], found.y)
    norm = layout.transposed(found.norm, target) if target else found.norm
    found = dataclasses.replace(found, norm=dataclasses.replace(norm, left_alone=tuple(reasons)))
    graph.replace_and_prune(dict.fromkeys(found.covered), found.eqns())
