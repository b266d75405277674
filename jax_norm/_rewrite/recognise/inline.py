"""Opens the small `jit`s in which `jnp.var`, `jnp.where` and their kin hide a norm's steps."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, Var

from jax_norm._region.from_jaxpr import (
    count_eqns,
    have_one_context,
    inner_jaxprs,
    is_plain_jit,
    name_of,
)
from jax_norm._rewrite.graph import variables
from jax_norm._rewrite.recognise.symbolic import has_rule, is_sum

_MAX_EQNS = 256  # With those of the functions that it calls.

# No rule follows these, but they may stand beside a norm in a function of its own.
_BESIDE_A_NORM = ("stop_gradient", "custom_jvp_call", "custom_vjp_call", "iota")

_are_small: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def is_small_jit(eqn: JaxprEqn) -> bool:
    if not is_plain_jit(eqn) or eqn.effects:
        return False
    (jaxpr,) = inner_jaxprs(eqn)
    if jaxpr not in _are_small:
        steps = (has_rule(e) or name_of(e) in _BESIDE_A_NORM or is_small_jit(e) for e in jaxpr.eqns)
        _are_small[jaxpr] = not jaxpr.constvars and count_eqns(jaxpr) <= _MAX_EQNS and all(steps)
    return _are_small[jaxpr] and all(have_one_context(eqn, inner) for inner in jaxpr.eqns)


def has_sum(eqn: JaxprEqn) -> bool:
    return any(map(has_sum, inner_jaxprs(eqn)[0].eqns)) if is_small_jit(eqn) else is_sum(eqn)


class Inlined:
    """Equations with every small `jit` opened, and a way to close those that stay as they were."""

    def __init__(self, eqns: Sequence[JaxprEqn]) -> None:
        self._parts = {eqn: _opened(eqn) for eqn in eqns if is_small_jit(eqn)}
        self._owners = {part: eqn for eqn, parts in self._parts.items() for part in parts}
        self.eqns = [part for eqn in eqns for part in self._parts.get(eqn, [eqn])]

    def restored(self, eqns: Sequence[JaxprEqn]) -> list[JaxprEqn]:
        inner = {var: eqn for part, eqn in self._owners.items() for var in part.outvars}
        for eqn in self._parts:
            for var in eqn.outvars:
                inner.pop(var, None)
        must_stay_open = {
            inner[var]
            for eqn in eqns
            for var in variables(eqn)
            if var in inner and inner[var] is not self._owners.get(eqn)
        }
        result: list[JaxprEqn] = []
        for owner, run in itertools.groupby(eqns, self._owners.get):
            parts = [*run]
            is_whole = owner and owner not in must_stay_open and parts == self._parts[owner]
            result += [owner] if owner and is_whole else parts
        return result


def _opened(eqn: JaxprEqn) -> list[JaxprEqn]:
    if not is_small_jit(eqn):
        return [eqn]
    parts = instantiate(inner_jaxprs(eqn)[0], eqn.invars, eqn.outvars, eqn)
    return [inner for part in parts for inner in _opened(part)]


def instantiate(
    jaxpr: Any, args: Sequence[Any], results: Sequence[Any], source: JaxprEqn
) -> list[JaxprEqn]:
    """Returns a jaxpr's equations on other variables, at the place in the code of `source`."""
    names, copied = dict(zip(jaxpr.invars, args, strict=True)), []
    for inner, outer in zip(jaxpr.outvars, results, strict=True):
        if isinstance(inner, Literal) or inner in names:
            copied.append((inner, outer))
        elif type(outer) is Var:  # A dropped one cannot be read.
            names[inner] = outer

    def renamed(eqn: JaxprEqn, invars: Sequence[Any], outvars: list[Any]) -> JaxprEqn:
        invars = [var if isinstance(var, Literal) else names[var] for var in invars]
        return eqn.replace(invars=invars, outvars=outvars, source_info=source.source_info)

    eqns = [
        renamed(eqn, eqn.invars, [names.setdefault(var, Var(var.aval)) for var in eqn.outvars])
        for eqn in jaxpr.eqns
    ]
    for inner, outer in copied:
        copy = jax.make_jaxpr(jnp.copy)(jax.ShapeDtypeStruct((), jnp.float32)).eqns[0]
        eqns.append(renamed(copy, [inner], [outer]))
    return eqns
