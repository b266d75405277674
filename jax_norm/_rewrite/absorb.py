"""Chooses the equations around a norm that its region takes.

The region grows in three directions: upstream of the norm, downstream of it, and then upstream of
what the downstream steps read. A value that something outside also uses becomes one more result.
"""

import dataclasses
import heapq
from collections.abc import Collection
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jax_norm._primitive import marker
from jax_norm._region import from_jaxpr
from jax_norm._region.dropout import SEED_DTYPE
from jax_norm._region.from_jaxpr import DTYPES
from jax_norm._rewrite import steps
from jax_norm._rewrite.graph import Graph, variables
from jax_norm._rewrite.steps import StepKind, shape, size

MAX_STEPS = 96
_MAX_NORMS = 2

# Downstream, it looks past at most so many equations that need its results. That keeps it linear.
MAX_PASSED = 128

_SUMS = ("reduce_sum", "scatter-add")


@dataclasses.dataclass(frozen=True)
class Limits:
    kinds: frozenset[StepKind]
    steps: int = MAX_STEPS
    takes_shared: bool = True  # Whether it may take an upstream step whose value has another use.
    banned: frozenset[JaxprEqn] = frozenset()
    only: frozenset[JaxprEqn] | None = None  # If it is given, all other equations are banned.


@dataclasses.dataclass(frozen=True)
class Selection:
    eqns: list[JaxprEqn]  # In order, with the norm among them.
    limits: Limits  # Those that it ended up with.


def absorb(graph: Graph, norm: JaxprEqn, limits: Limits) -> Selection:
    """Returns equations around the norm that one can replace, with the same inputs and values."""
    while True:
        growth = _Growth(graph, norm, limits)
        growth.grow_upstream([norm], limits.takes_shared)
        if not growth.grow_downstream():
            limits = dataclasses.replace(limits, takes_shared=False)
            continue
        growth.trim()
        if stuck := growth.unwritable():
            limits = dataclasses.replace(limits, banned=limits.banned | stuck)
            continue
        growth.grow_upstream(list(growth.taken), takes_shared=False)
        growth.trim()
        return Selection(graph.in_order(growth.taken), limits)


def results_of(graph: Graph, eqns: Collection[JaxprEqn]) -> list[Any]:
    return [var for eqn in eqns for var in eqn.outvars if graph.is_used_outside(var, eqns)]


def _rows_shape(norm: JaxprEqn) -> tuple[int, ...]:
    region = marker.region_of(norm)
    assert region is not None
    return steps.rows_shape(region)


class _Growth:
    def __init__(self, graph: Graph, norm: JaxprEqn, limits: Limits) -> None:
        self.graph, self.norm, self.limits = graph, norm, limits
        self.y, self.arithmetic = norm.outvars[0], norm.params["region"].computation.arithmetic
        self.is_row = self._kind(norm) == StepKind.NORM
        self.shape = _rows_shape(norm)
        self.taken: dict[JaxprEqn, StepKind] = {norm: StepKind.NORM}
        self.upstream: set[JaxprEqn] = set()
        self.given_back: set[JaxprEqn] = set()

    def grow_upstream(self, users: list[JaxprEqn], takes_shared: bool) -> None:
        """Takes the producers of inputs of x's size that nothing else uses, and their producers.

        It may also take one whose value is used elsewhere, if it merges several arrays of x's size,
        as a residual add does. Otherwise XLA might never have written that value.
        """
        for user in users:
            for var in variables(user):
                eqn = self.graph.producer(var)
                if eqn is None or eqn in self.taken or size(var) != size(self.y):
                    continue
                kind = self._kind_if_it_fits(eqn)
                if kind not in (StepKind.ELEMENTWISE, StepKind.RESHAPE) or not (
                    wholes := self._wholes(eqn)
                ):
                    continue
                # A mask is smaller than what it is computed from, unless that is in memory anyway.
                if steps.dtype(var) == np.bool_ and not all(map(self._is_stored, wholes)):
                    continue
                if self.graph.is_used_outside(var, self.taken):
                    if not takes_shared or len(wholes) < 2 or not self._can_write(var):
                        continue
                    takes_shared = False
                self.taken[eqn] = kind
                self.upstream.add(eqn)
                users.append(eqn)

    def grow_downstream(self) -> bool:
        """Takes the users of the region's values, in order, unless they need a *late* value.

        That is one which something outside computes from the region's values. Returns False if a
        step that was taken before turns out to need one.
        """
        graph, waiting = self.graph, set(self.taken)
        values = {var for eqn in self.taken for var in eqn.outvars}
        late = set() if self.is_row else set(self.norm.outvars[1:])
        queue = [(graph.position(eqn), eqn) for eqn in graph.in_order(self.taken)]
        seen, passed = set(self.taken), 0
        while queue and waiting and passed < MAX_PASSED:
            _, eqn = heapq.heappop(queue)
            is_late = not late.isdisjoint(variables(eqn))
            if eqn in self.taken:
                if is_late:
                    return False
            elif eqn.effects:  # It cannot be moved behind the region.
                break
            elif not is_late and (kind := self._kind_downstream(eqn, values)):
                self.taken[eqn] = kind
                (late if kind == StepKind.MAXIMUM else values).update(eqn.outvars)
            else:
                late.update(eqn.outvars)
                passed += 1
            waiting.discard(eqn)
            for user in (user for var in eqn.outvars for user in graph.users(var)):
                if eqn in self.taken:
                    waiting.add(user)
                if user not in seen:
                    seen.add(user)
                    heapq.heappush(queue, (graph.position(user), user))
        return not self.limits.takes_shared or waiting.isdisjoint(self.taken)

    def trim(self) -> None:
        """Gives back the steps at the region's edges that gain nothing."""
        order = self.graph.in_order(self.taken)
        from_norms: set[JaxprEqn] = set()
        for eqn in order:
            sources = [self.graph.producer(var) for var in eqn.invars]
            if self.taken[eqn] == StepKind.NORM or from_norms.intersection(sources):
                from_norms.add(eqn)
            is_first = eqn in self.upstream and sources[0] not in self.taken
            if is_first and self.taken[eqn] == StepKind.RESHAPE:
                del self.taken[eqn]
        for eqn in reversed(order):
            users = (user for var in eqn.outvars for user in self.graph.users(var))
            if self.taken.get(eqn, StepKind.NORM) == StepKind.NORM or any(
                u in self.taken for u in users
            ):
                continue
            if eqn not in from_norms or not self._is_worth_writing(eqn):
                del self.taken[eqn]
                self.given_back.add(eqn)

    def unwritable(self) -> set[JaxprEqn]:
        """Returns the steps with a value that is used outside, but that the kernel cannot write."""
        results = results_of(self.graph, self.taken)
        eqns = {self.graph.producer(var) for var in results if not self._can_write(var)}
        return {e for e in eqns if e and self.taken[e] not in (StepKind.NORM, StepKind.MAXIMUM)}

    def _is_worth_writing(self, eqn: JaxprEqn) -> bool:
        """Returns whether to keep a step whose values only leave the region."""
        kind, (var, *_) = self.taken[eqn], eqn.outvars
        if kind == StepKind.MAXIMUM:
            return any(self._can_write(result) for result in results_of(self.graph, self.taken))
        if not self._can_write(var):
            return False
        if steps.dtype(var).itemsize > steps.dtype(self.y).itemsize and self._is_only_summed(var):
            return False
        if kind != StepKind.ELEMENTWISE:  # RoPE may end on a reshape that restores the rows.
            source = (
                None if shape(eqn.invars[0]) == self.shape else self.graph.producer(eqn.invars[0])
            )
            return StepKind.COLUMNS in (kind, source and self.taken.get(source))
        step, sources = steps.step_of(self.graph, eqn), variables(eqn)
        op = step and step.only_op()
        if op == "widen":  # Only as the one way in which the norm's own output is written.
            is_alone = not self.graph.is_used_outside(sources[0], self.taken)
            return is_alone and self.graph.producer(sources[0]) is self.norm
        return op != "stop_gradient" and bool(step and step.program and len(step.program.nodes) > 1)

    def _is_only_summed(self, var: Any) -> bool:
        """Returns whether XLA would never write the value, but fuse it into sums, as in a loss."""
        values = [var]
        for value in values:
            users = self.graph.users(value)
            others = [user for user in users if user.primitive.name not in _SUMS]
            if self.graph.is_used_outside(value, users) or not self.given_back.issuperset(others):
                return False
            values += [user.outvars[0] for user in others if user.outvars[0] not in values]
        return True

    def _can_write(self, var: Any) -> bool:
        """Returns whether a kernel can give the value. Its results are never weakly typed."""
        is_float = steps.dtype(var) != np.bool_ and not var.aval.weak_type
        return size(var) == size(self.y) and is_float

    def _is_stored(self, var: Any) -> bool:
        """Returns whether the array is in memory whatever the region takes."""
        return self.graph.producer(var) is None or len(self.graph.users(var)) > 1

    def _wholes(self, eqn: JaxprEqn) -> set[Any]:
        """Returns its inputs of x's size that are no broadcasts."""
        if self._kind(eqn) == StepKind.RESHAPE:
            return set(variables(eqn))
        sources = (steps.source_of(self.graph, eqn, i)[0] for i in range(len(eqn.invars)))
        return {v for v in sources if size(v) == size(self.y) and not isinstance(v, Literal)}

    def _kind(self, eqn: JaxprEqn) -> StepKind | None:
        step = steps.step_of(self.graph, eqn)
        is_allowed = step and step.kind in self.limits.kinds and step.suits(self.arithmetic)
        return step.kind if step and is_allowed else None

    def _kind_downstream(self, eqn: JaxprEqn, values: set[Any]) -> StepKind | None:
        inner = [var for var in variables(eqn) if var in values]
        kind = self._kind_if_it_fits(eqn) if inner else None
        if kind in (StepKind.ELEMENTWISE, StepKind.NORM):
            # The region's values are never broadcast.
            return kind if all(shape(var) == shape(eqn.outvars[0]) for var in inner) else None
        return kind if len(inner) == len(eqn.invars) else None

    def _kind_if_it_fits(self, eqn: JaxprEqn) -> StepKind | None:
        if eqn in self.limits.banned or len(self.taken) > self.limits.steps:
            return None
        if self.limits.only is not None and eqn not in self.limits.only:
            return None
        if not from_jaxpr.have_one_context(eqn, self.norm):
            return None
        if not all(hasattr(var.aval, "sharding") for var in (*eqn.invars, *eqn.outvars)):
            return None
        if len(eqn.outvars) == 0 or (kind := self._kind(eqn)) is None:
            return None
        if kind == StepKind.MAXIMUM:
            (var,), axes = eqn.invars, eqn.params["axes"]
            is_over_rows = shape(var) == self.shape and len(self.shape) - 1 in axes
            is_whole = self._can_write(var) and len(axes) == len(shape(var))
            return kind if (is_over_rows and self._can_write(var)) or is_whole else None
        if not all(map(self._lies_like_y, eqn.outvars)):
            return None
        if kind == StepKind.NORM:
            has_room = list(self.taken.values()).count(StepKind.NORM) < _MAX_NORMS
            if not has_room or _rows_shape(eqn) != self.shape:
                return None
        return kind if kind in (StepKind.RESHAPE, StepKind.COLUMNS) or self._can_read(eqn) else None

    def _lies_like_y(self, var: Any) -> bool:
        """Returns whether it is y reshaped, or some columns of y, and is sharded as y is."""
        lead, sizes = len(self.shape) - 1, shape(var)
        has_same_rows = sizes[:lead] == self.shape[:lead] and len(sizes) > lead
        is_part = (
            StepKind.COLUMNS in self.limits.kinds and has_same_rows and 0 < size(var) < size(self.y)
        )
        if steps.dtype(var) not in DTYPES[self.arithmetic] or not (
            size(var) == size(self.y) or is_part
        ):
            return False
        split = steps.split_axes(var), steps.split_axes(self.y)
        is_sharded_alike = split[0] == split[1] and (has_same_rows or not split[0])
        return is_sharded_alike and steps.varies_alike(var, self.y)

    def _can_read(self, eqn: JaxprEqn) -> bool:
        output = shape(eqn.outvars[0])
        for index in range(len(eqn.invars)):
            source, view = steps.source_of(self.graph, eqn, index)
            is_seed = marker.region_of(eqn) and steps.dtype(source) == SEED_DTYPE
            if not (
                steps.is_constant(source)
                or is_seed
                or steps.dtype(source) in DTYPES[self.arithmetic]
            ):
                return False
            if size(eqn.outvars[0]) == size(self.y) and not steps.regroup(view, output, self.shape):
                return False
        return True
