"""Replaces equations by their parts for the time of a search, and puts back those it left alone."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, Var

from jax_norm._region.from_jaxpr import inner_jaxprs
from jax_norm._rewrite.graph import variables


class Inlined:
    """`eqns` has each equation replaced by its `parts`, unless that function returns None."""

    def __init__(
        self, eqns: Sequence[JaxprEqn], parts: Callable[[JaxprEqn], list[JaxprEqn] | None]
    ) -> None:
        self._parts = {eqn: its for eqn in eqns if (its := parts(eqn)) is not None}
        self._owners = {part: eqn for eqn, parts in self._parts.items() for part in parts}
        self.eqns = [part for eqn in eqns for part in self._parts.get(eqn, [eqn])]

    def restored(self, eqns: Sequence[JaxprEqn]) -> list[JaxprEqn]:
        if not self._parts:
            return [*eqns]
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


def body_of(eqn: JaxprEqn, opens: Callable[[JaxprEqn], bool]) -> list[JaxprEqn] | None:
    """Returns the equations of a call that `opens` selects, with such calls in it opened too."""
    if not opens(eqn):
        return None
    parts = instantiate(inner_jaxprs(eqn)[0], eqn.invars, eqn.outvars, eqn)
    return [inner for part in parts for inner in body_of(part, opens) or [part]]
