"""Grows a chain from each sum of exponentials, and replaces it if a kernel gains."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jax_norm._cost.regions import NOT_LAST, SHARDED_ROWS, with_obstacles
from jax_norm._primitive import marker
from jax_norm._region.from_jaxpr import FLOATS, is_offloaded, name_of
from jax_norm._region.region import Region
from jax_norm._rewrite import steps
from jax_norm._rewrite.annotations import AnnotatedGraph
from jax_norm._rewrite.graph import Graph, variables
from jax_norm._rewrite.inlined import Inlined, body_of
from jax_norm._rewrite.limits import fits_a_kernel
from jax_norm._rewrite.recognise.search import NearMiss
from jax_norm._rewrite.softmax import opening
from jax_norm._rewrite.softmax.chain import Chain, Limits, grow
from jax_norm._rewrite.softmax.links import Link, Links, rows_of
from jax_norm._rewrite.softmax.translate import translate
from jax_norm._rewrite.steps import dtype, size
from jax_norm._rewrite.translate import Fused
from jax_norm._rewrite.weigh import Weighing
from jax_norm._runtime import compiler

_EXPONENTIALS = ("exp", "exp2")

# So many casts, masks and weights may lie between the exponentials and their sum.
_MAX_BETWEEN = 4

_NEVER_WRITTEN = "XLA never writes its scores, which a kernel would have to read"
_ONLY_SUMMED = "XLA would compute its exponentials anyway, and never writes them"


def take_softmaxes(
    eqns: list[JaxprEqn],
    outvars: Sequence[Any],
    recognises: bool,
    keeps_names: bool,
    weighing: Weighing,
) -> tuple[list[JaxprEqn], list[NearMiss]]:
    """Returns the equations with a marker for each chain.

    Unless it `recognises` plain JAX, only the public functions' markers start one.
    """
    if not any(_is_marker(eqn) or (recognises and _may_hold_a_seed(eqn)) for eqn in eqns):
        return eqns, []
    calls = Inlined(eqns, functools.partial(body_of, opens=opening.hides_steps))
    plain = Graph(calls.eqns, outvars)
    if not any(_is_marker(eqn) or _exponential_in(plain, eqn) for eqn in calls.eqns):
        return eqns, []
    gathers = Inlined(calls.eqns, functools.partial(opening.gather_as_sum, plain))
    graph = AnnotatedGraph(gathers.eqns, outvars, keeps_names)
    misses: list[NearMiss] = []
    left: set[JaxprEqn] = set()  # The links of chains that stay with XLA.
    for eqn in graph.eqns():
        if eqn in graph and _is_marker(eqn):
            _grow_marker(graph, eqn, weighing)
        elif recognises and eqn in graph and eqn not in left:
            misses += _take_sum(graph, eqn, weighing, left)
    return calls.restored(gathers.restored(graph.annotated())) if graph.is_edited else eqns, misses


def _is_marker(eqn: JaxprEqn) -> bool:
    region = marker.region_of(eqn)
    return region is not None and region.is_softmax


def _may_hold_a_seed(eqn: JaxprEqn) -> bool:
    names = opening.names_in(eqn) if opening.hides_steps(eqn) else {name_of(eqn)}
    return not names.isdisjoint((*_EXPONENTIALS, marker.primitive.name))


def _exponential_in(graph: Graph, eqn: JaxprEqn) -> JaxprEqn | None:
    """Returns the `exp` whose values the equation sums, if it does."""
    if name_of(eqn) != "reduce_sum" or is_offloaded(eqn) or dtype(eqn.invars[0]) not in FLOATS:
        return None
    (x,), eqns = eqn.invars, [eqn]
    if steps.is_unsized(x) or size(eqn.outvars[0]) == size(x):
        return None
    for _ in range(1 + _MAX_BETWEEN):
        wholes = (var for e in eqns for var in variables(e) if steps.shape(var) == steps.shape(x))
        eqns = [*dict.fromkeys(filter(None, map(graph.producer, wholes)))]
        if power := next((e for e in eqns if name_of(e) in _EXPONENTIALS), None):
            return power
        eqns = [e for e in eqns if steps.label(e) in ("cast", "where", "select_n", "mul")]
    return None


def _grow_marker(graph: AnnotatedGraph, old: JaxprEqn, weighing: Weighing) -> None:
    region = weighing.region(old.params["region"], old.invars, old)
    seed = old.replace(params={"region": region})
    graph.replace([old], [seed])
    if not (region.reason or steps.is_unsized(seed.invars[0]) or compiler.why_unavailable()):
        links = Links(graph, seed, steps.rows_shape(region))
        if links.rows[-1] > 1:
            _replace(graph, links, seed, lambda f: dataclasses.replace(f.region, is_decided=True))


def _take_sum(
    graph: AnnotatedGraph, seed: JaxprEqn, weighing: Weighing, left: set[JaxprEqn]
) -> list[NearMiss]:
    """Replaces the sum's chain, or says why not. It says nothing of a sum that is no softmax."""
    if (power := _exponential_in(graph, seed)) is None:
        return []
    rows, split = rows_of(seed), steps.split_axes(seed.invars[0])
    is_split = any(axis in split for axis in seed.params["axes"])
    if rows is None or is_split:
        source, obstacle = graph.producer(power.invars[0]), SHARDED_ROWS if is_split else NOT_LAST
        is_shifted = source is not None and name_of(source) == "sub"
        return [NearMiss(power, f"no kernel for {obstacle}", "softmax")] * is_shifted
    x, misses = cast(ShapedArray, seed.invars[0].aval), []

    def weighed(fused: Fused) -> Region:
        region = with_obstacles(fused.region, x, x.sharding.mesh)
        region = weighing.region(region, fused.invars, power)
        return dataclasses.replace(region, reason=region.reason or compiler.why_unavailable())

    if outcome := _replace(graph, Links(graph, seed, rows), power, weighed):
        chain, name, reason = outcome
        left.update(chain.links)
        misses.append(NearMiss(power, reason, name))
    return misses


def _replace(
    graph: AnnotatedGraph, links: Links, source: JaxprEqn, weighed: Callable[[Fused], Region]
) -> tuple[Chain, str, str] | None:
    """Replaces the largest chain that can run. If it leaves one, returns that, its name and why."""
    limits, outcome = Limits(), None
    while limits.steps and (chain := grow(links, limits)) and _gains(links, chain):
        if (fused := translate(links, chain)) is None:
            return chain, "softmax", _NEVER_WRITTEN
        if source not in fused.eqns and not any(map(links.is_whole, fused.outvars)):
            return chain, "softmax", _ONLY_SUMMED
        region = weighed(fused)
        outcome = chain, region.labels[0].norm, region.reason or "its steps cannot become one call"
        if region.reason:
            return outcome
        if fits_a_kernel(region, fused.dtypes):
            new = fused._replace(region=region).marker(source.replace(primitive=marker.primitive))
            if graph.replace_and_prune(dict.fromkeys(fused.eqns), [new]):
                return None
        constrained = {e for e in chain.replaced if graph.is_constrained(e.outvars[0])} - chain.late
        if constrained:
            limits = dataclasses.replace(limits, banned=limits.banned | constrained)
        elif limits.takes_siblings:
            limits = dataclasses.replace(limits, takes_siblings=False)
        else:
            limits = dataclasses.replace(limits, steps=min(limits.steps, len(chain.links)) * 3 // 4)
    return outcome


def _gains(links: Links, chain: Chain) -> bool:
    """Returns whether XLA would need more than one pass over x for the chain."""
    if {Link.LABELS, Link.MARKER}.intersection(chain.links.values()):
        return True
    return any(links.is_whole(eqn.outvars[0]) for eqn in chain.late)
