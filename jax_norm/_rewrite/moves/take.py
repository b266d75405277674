"""Chooses the moves that a region takes, and edits its marker."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Var

from jax_norm._backends.choose import assign
from jax_norm._backends.row.tile import can_have_a_tile
from jax_norm._region.arrays import is_symbolic
from jax_norm._region.from_jaxpr import FLOATS
from jax_norm._region.geometry import Channels, Rows, collapsed_shape
from jax_norm._region.index_maps import can_read, can_write, is_contiguous, turned
from jax_norm._region.moves import Move, rest_name
from jax_norm._region.region import Region, Result
from jax_norm._region.windows import POOLED
from jax_norm._rewrite import layout, steps
from jax_norm._rewrite.annotations import AnnotatedGraph
from jax_norm._rewrite.limits import fits_a_kernel
from jax_norm._rewrite.moves.after import chain_after
from jax_norm._rewrite.moves.before import chain_before
from jax_norm._rewrite.moves.chain import Chain
from jax_norm._rewrite.moves.pooling import is_only_pooled, take_pooling
from jax_norm._rewrite.moves.sharing import other_readers
from jax_norm._rewrite.steps import is_reshape
from jax_norm._rewrite.translate import result_for
from jax_norm._runtime import compiler

_MAX_DEPTH, _MAX_PARTS = 6, 4

# Backward keeps an operand's parts, and not the whole. They may be at most so many times as large.
_MOST_KEPT = 4

_MOST_SPARE = 1 / 4  # The share of a result's parts that may be padding.

_WORDS = {"jit": "pad", "conv_general_dilated": "pad"}


class _Found(NamedTuple):
    """The chain that a kernel takes for an array, or else whether XLA must write that for it."""

    chain: Chain | None = None
    is_copied: bool = False


def take_moves(graph: AnnotatedGraph, norm: JaxprEqn) -> None:
    """Has the marker read and write parts, wherever XLA would otherwise copy a whole."""
    if not _may_have_moves(norm.params["region"]) or not _has_generated_kernel(norm):
        return
    norm = take_pooling(graph, norm)
    region: Region = norm.params["region"]
    as_followed = functools.partial(_as_followed, graph, norm)
    found: dict[str, _Found] = {}
    for (name, placement), var in zip(region.operands, norm.invars, strict=True):
        if placement.part == "whole" and _is_whole(region, var):
            follow = functools.partial(chain_before, graph, norm, var)
            found[name] = _longest(graph, follow, lambda m: _is_worth_reading(as_followed(m)))
    names = [result.name for result in region.results]
    for name, var in zip(names, norm.outvars, strict=True):
        if names.count(name) == 1 and name != POOLED and _is_whole(region, var):
            follow = functools.partial(chain_after, graph, norm, var)
            found[name] = _longest(graph, follow, lambda m: _is_worth_writing(as_followed(m)))
            if not found[name].chain and is_only_pooled(graph, var):
                found[name] = _Found(is_copied=True)
    chains = {name: own.chain for name, own in found.items() if own.chain}
    if copied := tuple(name for name, own in found.items() if own.is_copied):
        region = dataclasses.replace(region, copied=copied)
        old, norm = norm, norm.replace(params={"region": region})
        graph.replace([old], [norm])
    if chains:
        _edit(graph, norm, chains)


def _edit(graph: AnnotatedGraph, norm: JaxprEqn, chains: dict[str, Chain]) -> None:
    region: Region = norm.params["region"]

    def parts(name: str, var: Any) -> list[Any]:
        return chains[name].parts if name in chains else [var]

    operands = zip(region.operand_names, norm.invars, strict=True)
    invars = [part for name, var in operands for part in parts(name, var)]
    results = {
        part: result_for(part, r.name)._replace(part=number) if r.name in chains else r
        for r, var in zip(region.results, norm.outvars, strict=True)
        for number, part in enumerate(parts(r.name, var))
    }
    eqns = graph.in_order({eqn for chain in chains.values() for eqn in chain.eqns})
    words = [
        _WORDS.get(e.primitive.name, e.primitive.name) for e in eqns if not is_reshape(graph, e)
    ]
    first, *others = region.labels
    moved = dataclasses.replace(
        region,
        labels=(first._replace(fused=tuple(dict.fromkeys([*first.fused, *words]))), *others),
        moves=tuple((name, chain.move) for name, chain in chains.items()),
    )
    # What lies before the marker may have other readers, and is pruned only if it has none.
    following = [chain for name, chain in chains.items() if name not in region.operand_names]
    old = [norm, *(eqn for chain in following for eqn in chain.eqns)]
    readers = [eqn for chain in following for eqn in chain.added]
    makers = [eqn for name in region.operand_names if name in chains for eqn in chains[name].added]

    def replace(results: dict[Any, Result], changed: dict[JaxprEqn, JaxprEqn]) -> bool:
        new = dataclasses.replace(moved, results=tuple(results.values()))
        marker = norm.replace(invars=invars, outvars=[*results], params={"region": new})
        return graph.replace_and_prune(
            dict.fromkeys([*old, *changed]), [*makers, marker, *readers, *changed.values()]
        )

    for name in filter(chains.__contains__, region.operand_names):
        (part, *_), sharing = chains[name].parts, other_readers(graph, chains[name])
        if sharing and invars.count(part) == 1:
            rest = Var(part.aval)
            changed = {eqn: eqn.replace(invars=[rest]) for eqn in sharing}
            if replace(results | {rest: result_for(rest, rest_name(name))}, changed):
                return
    replace(results, {})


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


def _as_followed(graph: AnnotatedGraph, norm: JaxprEqn, move: Move) -> Move:
    """Returns the move as the kernel would follow it. Only a row kernel can turn an array.

    Near a convolution, XLA does not store an array in the order of its axes.
    """
    region: Region = norm.params["region"]
    rows = collapsed_shape(region.geometry, region.shape, region.shape)
    if not isinstance(region.geometry, Rows) or not can_have_a_tile(rows[-1]):
        return move
    is_free = layout.is_stored_channels_last(graph, norm.invars[0], norm.outvars[0])
    return move if is_free else turned(move.reshaped(rows)) or move


def _is_worth_writing(move: Move) -> bool:
    return can_write(move) and math.prod(move.shape) >= (1 - _MOST_SPARE) * move.stored


def _is_worth_reading(move: Move) -> bool:
    return can_read(move) and move.stored <= _MOST_KEPT * math.prod(move.shape)


def _longest(
    graph: AnnotatedGraph, follow: Callable[[int], Chain], suits: Callable[[Move], bool]
) -> _Found:
    """Finds the deepest chain whose move suits a kernel, and would cost XLA a copy."""
    is_copied = False
    for depth in range(_MAX_DEPTH, 0, -1):
        chain = follow(depth)
        if all(is_reshape(graph, eqn) for eqn in chain.eqns):
            break
        is_copied = not is_contiguous(chain.move)
        if len(chain.parts) <= _MAX_PARTS and suits(chain.move):
            return _Found(chain if is_copied else None)
    return _Found(is_copied=is_copied)


def _has_generated_kernel(norm: JaxprEqn) -> bool:
    """Returns whether one can run the region. No built kernel takes a move."""
    region, dtypes = norm.params["region"], tuple(map(steps.dtype, norm.invars))
    has_shortcut = isinstance(region.geometry, Channels) and len(region.labels) > 1
    fits = assign(region, dtypes).backend.is_generated or (
        fits_a_kernel(region, dtypes) and not has_shortcut
    )
    return fits and not compiler.why_unavailable()
