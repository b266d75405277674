"""A jaxpr's equations, open to edits that keep them in a valid order.

An edit looks only at the equations that it touches or moves, so a pass takes linear time.
"""

import collections
import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jax_norm._region.from_jaxpr import inner_jaxprs

# Tuples sort as the equations do, and there is always room for another right after one.
Position = tuple[int, ...]


class Graph:
    def __init__(self, eqns: Iterable[JaxprEqn], outvars: Iterable[Any]) -> None:
        self._outputs = {var for var in outvars if isinstance(var, Var)}
        self._positions: dict[JaxprEqn, Position] = {}
        self._producers: dict[Any, JaxprEqn] = {}
        self._users: dict[Any, dict[JaxprEqn, None]] = collections.defaultdict(dict)
        self._edits = itertools.count(1)
        self.is_edited = False
        for index, eqn in enumerate(eqns):
            self._link(eqn, (index,))

    def __contains__(self, eqn: JaxprEqn) -> bool:
        return eqn in self._positions

    def eqns(self) -> list[JaxprEqn]:
        return self.in_order(self._positions)

    def in_order(self, eqns: Iterable[JaxprEqn]) -> list[JaxprEqn]:
        return sorted(eqns, key=self._positions.__getitem__)

    def position(self, eqn: JaxprEqn) -> Position:
        return self._positions[eqn]

    def producer(self, var: Any) -> JaxprEqn | None:
        return None if isinstance(var, Literal) else self._producers.get(var)

    def users(self, var: Any) -> Collection[JaxprEqn]:
        return () if isinstance(var, Literal) else self._users[var].keys()

    def is_used_outside(self, var: Any, eqns: Collection[JaxprEqn]) -> bool:
        """Returns whether it is an output of the jaxpr, or an equation other than these uses it."""
        return var in self._outputs or not all(map(eqns.__contains__, self.users(var)))

    def has_one_use(self, var: Any) -> bool:
        users = self.users(var)
        is_private = len(users) == 1 and var not in self._outputs
        return is_private and variables(next(iter(users))).count(var) == 1

    def replace(self, old: Collection[JaxprEqn], new: list[JaxprEqn]) -> bool:
        """Puts `new` in the place of the last of `old`, and after it whatever needs its results.

        Returns False, and changes nothing, if that makes a cycle or would move an effect.
        """
        last = max(map(self.position, old))
        late, moved = [var for eqn in new for var in eqn.outvars], set()
        for var in late:
            for user in self.users(var):
                if user not in old and user not in moved and self.position(user) < last:
                    moved.add(user)
                    late.extend(user.outvars)
        unready = {*late}
        for eqn in new:
            if not unready.isdisjoint(variables(eqn)):
                return False
            unready.difference_update(eqn.outvars)
        if any(eqn.effects for eqn in moved):
            return False

        self.is_edited = True
        for eqn in old:
            self._unlink(eqn)
        edit = -next(self._edits)  # What an earlier edit put after `last` may need these.
        for index, eqn in enumerate(new + self.in_order(moved)):
            self._link(eqn, (*last, edit, index) if index else last)
        return True

    def replace_and_prune(self, old: Collection[JaxprEqn], new: list[JaxprEqn]) -> bool:
        """Replaces, and also removes the broadcasts and casts that only `old` read."""
        sources = [var for eqn in old for var in eqn.invars if self.producer(var) not in old]
        if not self.replace(old, new):
            return False
        for var in sources:
            self._remove_if_unused(var)
        return True

    def _remove_if_unused(self, var: Any) -> None:
        """Removes its producer if nothing uses that, and then does the same for that's inputs."""
        eqn = self.producer(var)
        if eqn is None or eqn.effects or any(self.is_used_outside(v, ()) for v in eqn.outvars):
            return
        self._unlink(eqn)
        for source in variables(eqn):
            self._remove_if_unused(source)

    def _link(self, eqn: JaxprEqn, position: Position) -> None:
        self._positions[eqn] = position
        for var in eqn.outvars:
            self._producers[var] = eqn
        for atom in eqn.invars:
            if not isinstance(atom, Literal):
                self._users[atom][eqn] = None

    def _unlink(self, eqn: JaxprEqn) -> None:
        del self._positions[eqn]
        for var in eqn.outvars:
            self._producers.pop(var, None)
        for var in variables(eqn):
            self._users[var].pop(eqn, None)


def all_eqns(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yields its equations and those inside them. A function that is called often comes once."""
    jaxprs, seen = [jaxpr], {jaxpr}
    for current in jaxprs:
        for eqn in current.eqns:
            yield eqn
            new = [inner for inner in inner_jaxprs(eqn) if inner not in seen]
            jaxprs += new
            seen.update(new)


def variables(eqn: JaxprEqn) -> list[Any]:
    """Returns its inputs, without the literals."""
    return [var for var in eqn.invars if isinstance(var, Var)]
