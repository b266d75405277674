"""Runs the passes over a jaxpr, and over the jaxprs inside it."""

import weakref
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jax_norm._primitive import folded, marker, primitive
from jax_norm._region.from_jaxpr import (
    REMAT3,
    as_jaxpr,
    inner_jaxprs,
    is_offloaded,
    name_of,
    params_of,
)
from jax_norm._rewrite.folding import fold_norms
from jax_norm._rewrite.fusion import fuse_markers
from jax_norm._rewrite.graph import all_eqns
from jax_norm._rewrite.recognise.inline import is_small_jit
from jax_norm._rewrite.recognise.search import NearMiss, recognise
from jax_norm._rewrite.softmax.opening import hides_steps
from jax_norm._rewrite.softmax.search import take_softmaxes
from jax_norm._rewrite.weigh import Weighing

DIFFERENTIATED = "it was differentiated first: put grad around fuse or accelerate, not inside"
HAS_OWN_RULES = "it is inside a custom_vjp or custom_jvp, whose own rules run under a gradient"

CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")
_CHECKPOINTS = ("checkpoint", "remat2", REMAT3)

# Norms are recognised only inside these. A Pallas kernel, for one, could not call ours.
_ORDINARY = ("jit", "closed_call", "scan", "while", "cond", "shard_map", *_CHECKPOINTS)

# A loser's neighbours may go to another norm, which may then lose in turn. See weigh.py.
_MAX_ROUNDS = 3


class _Scope(NamedTuple):
    recognises: bool
    finds_softmaxes: bool
    keeps_names: bool = False  # Whether a checkpoint with a policy is around it.
    mapped: int = 1  # The size of the vmaps around the whole function.


class Rewritten(NamedTuple):
    jaxpr: Any
    misses: tuple[NearMiss, ...]


# A jitted function that is called often stays one function. A jaxpr of None stands for no change.
_done: weakref.WeakKeyDictionary[Any, dict[_Scope, Rewritten]] = weakref.WeakKeyDictionary()


def rewrite(jaxpr: Any, recognises: bool = False, mapped: int = 1) -> Rewritten:
    """Returns the rewritten jaxpr, which is the same object if it has no norm."""
    return _rewrite(jaxpr, _Scope(recognises, recognises, mapped=mapped))


def is_norm(eqn: JaxprEqn) -> bool:
    """Returns whether it is a marker, a fold, or the forward kernel of a differentiated norm."""
    if eqn.primitive is not primitive.primitive:
        return eqn.primitive in (marker.primitive, folded.primitive)
    call = eqn.params["call"]
    x_shape, call = call.type_of_x([eqn.invars[0].aval]).shape, call.without_moves()
    gives_only_statistics = all(call.task.is_per_row(name, x_shape) for name in call.results)
    return not (call.task.is_backward or gives_only_statistics)


def _rewrite(value: Any, scope: _Scope) -> Rewritten:
    """Takes any parameter of an equation, and rewrites the jaxprs in it."""
    if type(value) is tuple:
        parts = [_rewrite(part, scope) for part in value]
        is_same = all(new.jaxpr is old for new, old in zip(parts, value, strict=True))
        misses = tuple(miss for part in parts for miss in part.misses)
        return Rewritten(value if is_same else tuple(part.jaxpr for part in parts), misses)
    jaxpr = as_jaxpr(value)
    if jaxpr is None:
        return Rewritten(value, ())
    known = _done.setdefault(value, {})
    if scope not in known:
        eqns, misses = _run_passes(jaxpr, scope)
        new = jaxpr.replace(eqns=eqns)
        new = new if value is jaxpr else value.replace(jaxpr=new)
        known[scope] = Rewritten(None if eqns == jaxpr.eqns else new, misses)
    return known[scope]._replace(jaxpr=known[scope].jaxpr or value)


def _run_passes(jaxpr: Any, scope: _Scope) -> tuple[list[JaxprEqn], tuple[NearMiss, ...]]:
    weighing = Weighing(scope.mapped)
    for _ in range(_MAX_ROUNDS):
        eqns, misses = _take_norms(jaxpr, scope, weighing)
        losers = weighing.new_losers(eqns, jaxpr.outvars)
        if losers.keys() <= weighing.losers.keys():
            break
        weighing = Weighing(scope.mapped, {**weighing.losers, **losers})
    if scope.recognises:
        eqns = fold_norms(eqns, jaxpr.outvars, scope.mapped)
    return eqns, tuple(misses)


def _take_norms(
    jaxpr: Any, scope: _Scope, weighing: Weighing
) -> tuple[list[JaxprEqn], list[NearMiss]]:
    eqns = list(jaxpr.eqns)
    misses: list[NearMiss] = []
    if scope.recognises:
        eqns, misses = recognise(eqns, jaxpr.outvars, scope.keeps_names, weighing)
    eqns, more = take_softmaxes(
        eqns, jaxpr.outvars, scope.finds_softmaxes, scope.keeps_names, weighing
    )
    misses = [_as_seen_from(miss.eqn, miss) for miss in misses + more]
    for index, eqn in enumerate(eqns):
        if inner_jaxprs(eqn):
            eqns[index], inside = _rewrite_inside(eqn, scope)
            misses += [_as_seen_from(eqn, miss) for miss in inside]
    return fuse_markers(eqns, jaxpr.outvars, scope.keeps_names, weighing), misses


def _rewrite_inside(eqn: JaxprEqn, outer: _Scope) -> tuple[JaxprEqn, list[NearMiss]]:
    name, params = name_of(eqn), params_of(eqn)
    if name in CUSTOM_RULES:
        return eqn, _hidden_norms(eqn, outer) if outer.recognises and not hides_steps(eqn) else []
    is_searched = name in _ORDINARY and not is_offloaded(eqn)
    has_policy = name in _CHECKPOINTS and params["policy"] is not None
    scope = _Scope(
        # A search has already opened the small jits.
        outer.recognises and is_searched and not is_small_jit(eqn),
        outer.finds_softmaxes and is_searched and not hides_steps(eqn),
        outer.keeps_names or has_policy,
        outer.mapped,
    )
    results = {key: _rewrite(value, scope) for key, value in params.items()}
    misses = [miss for result in results.values() for miss in result.misses]
    new = {key: result.jaxpr for key, result in results.items()}
    if all(new[key] is value for key, value in params.items()):
        return eqn, misses
    if name == REMAT3:
        new = eqn.params | {"_prim": type(eqn.params["_prim"])(**new)}
    return eqn.replace(params=new), misses


def _hidden_norms(eqn: JaxprEqn, scope: _Scope) -> list[NearMiss]:
    """Returns the norms that only their function's custom derivative keeps from being taken."""
    (body,) = inner_jaxprs(eqn)
    before, after = (
        [inner for inner in all_eqns(jaxpr) if inner.primitive is marker.primitive]
        for jaxpr in (body, _rewrite(body, scope).jaxpr)
    )
    return [] if before else [NearMiss(inner, HAS_OWN_RULES) for inner in after]


def _as_seen_from(eqn: JaxprEqn, miss: NearMiss) -> NearMiss:
    """Gives a miss in a derivative that as its reason: a derivative uses a norm's inner values."""
    is_differentiated = "jvp(" in str(eqn.source_info.name_stack)
    return miss._replace(reason=DIFFERENTIATED) if is_differentiated else miss
