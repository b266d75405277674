"""Chooses the moves that a region takes, and edits its marker."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

from jax.extend.core import JaxprEqn

from jax_norm._backends.choose import assign
from jax_norm._region.arrays import is_symbolic
from jax_norm._region.from_jaxpr import FLOATS
from jax_norm._region.geometry import Channels
from jax_norm._region.index_maps import can_read, can_write, is_contiguous
from jax_norm._region.moves import Move
from jax_norm._region.region import Region
from jax_norm._rewrite import steps
from jax_norm._rewrite.annotations import AnnotatedGraph
from jax_norm._rewrite.limits import fits_a_kernel
from jax_norm._rewrite.moves.after import chain_after
from jax_norm._rewrite.moves.before import chain_before
from jax_norm._rewrite.moves.chain import Chain
from jax_norm._rewrite.steps import is_reshape
from jax_norm._rewrite.translate import result_for
from jax_norm._runtime import compiler

_MAX_DEPTH, _MAX_PARTS = 6, 4

# Backward keeps an operand's parts, and not the whole. They may be at most so many times as large.
_MOST_KEPT = 4

_WORDS = {"jit": "pad", "conv_general_dilated": "pad"}


def take_moves(graph: AnnotatedGraph, norm: JaxprEqn) -> None:
    """Has the marker read and write parts, wherever XLA would otherwise copy a whole."""
    region: Region = norm.params["region"]
    if not _may_have_moves(region):
        return
    before, after = {}, {}
    for (name, placement), var in zip(region.operands, norm.invars, strict=True):
        if placement.part == "whole" and _is_whole(region, var):
            follow = functools.partial(chain_before, graph, norm, var)
            before[name] = _longest(graph, follow, _is_worth_reading)
    names = [result.name for result in region.results]
    for name, var in zip(names, norm.outvars, strict=True):
        if names.count(name) == 1 and _is_whole(region, var):
            follow = functools.partial(chain_after, graph, norm, var)
            after[name] = _longest(graph, follow, can_write)
    chains = {name: chain for name, chain in (before | after).items() if chain}
    if not chains or not _has_generated_kernel(region, norm):
        return

    def parts(name: str, var: Any) -> list[Any]:
        return chains[name].parts if name in chains else [var]

    operands = zip(region.operand_names, norm.invars, strict=True)
    results = [
        (part, result_for(part, r.name)._replace(part=number) if r.name in chains else r)
        for r, var in zip(region.results, norm.outvars, strict=True)
        for number, part in enumerate(parts(r.name, var))
    ]
    eqns = graph.in_order({eqn for chain in chains.values() for eqn in chain.eqns})
    words = [
        _WORDS.get(e.primitive.name, e.primitive.name) for e in eqns if not is_reshape(graph, e)
    ]
    first, *others = region.labels
    moved = dataclasses.replace(
        region,
        results=tuple(result for _, result in results),
        labels=(first._replace(fused=tuple(dict.fromkeys([*first.fused, *words]))), *others),
        moves=tuple((name, chain.move) for name, chain in chains.items()),
    )
    marker = norm.replace(
        invars=[part for name, var in operands for part in parts(name, var)],
        outvars=[part for part, _ in results],
        params={"region": moved},
    )
    # What lies before the marker may have other readers, and is pruned only if it has none.
    following = [chain for chain in after.values() if chain]
    old = dict.fromkeys([norm, *(eqn for chain in following for eqn in chain.eqns)])
    graph.replace_and_prune(old, [marker, *(eqn for chain in following for eqn in chain.readers)])


def _may_have_moves(region: Region) -> bool:
    """Returns whether it runs on a kernel that gets its arrays of x's size as they are."""
    geometry, shape = region.geometry, region.shape
    may_be_folded = "mean" in region.operand_names  # Its statistics are given.
    if region.reason or not region.is_decided or may_be_folded or is_symbolic(shape):
        return False
    has_transposes = geometry.order(len(shape)) != [*range(len(shape))]
    return not has_transposes and math.prod(shape[i] for i in geometry.extent(shape, None).axes) > 1


def _is_whole(region: Region, var: Any) -> bool:
    return steps.dtype(var) in FLOATS and steps.size(var) == math.prod(region.shape)


def _is_worth_reading(move: Move) -> bool:
    kept = sum(map(math.prod, move.parts))
    return can_read(move) and kept <= _MOST_KEPT * math.prod(move.shape)


def _longest(
    graph: AnnotatedGraph, follow: Callable[[int], Chain], suits: Callable[[Move], bool]
) -> Chain | None:
    """Returns the deepest chain whose move suits a kernel, and would cost XLA a copy."""
    for depth in range(_MAX_DEPTH, 0, -1):
        chain = follow(depth)
        if all(is_reshape(graph, eqn) for eqn in chain.eqns):
            break
        if len(chain.parts) <= _MAX_PARTS and suits(chain.move):
            return None if is_contiguous(chain.move) else chain
    return None


def _has_generated_kernel(region: Region, norm: JaxprEqn) -> bool:
    """Returns whether one can run the region. No built kernel takes a move."""
    dtypes = tuple(map(steps.dtype, norm.invars))
    has_shortcut = isinstance(region.geometry, Channels) and len(region.labels) > 1
    fits = assign(region, dtypes).backend.is_generated or (
        fits_a_kernel(region, dtypes) and not has_shortcut
    )
    return fits and not compiler.why_unavailable()
