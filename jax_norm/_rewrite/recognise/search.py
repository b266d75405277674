"""Follows each sum to the norm that it may belong to, and replaces that norm's equations."""

import contextlib
import functools
import heapq
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from jax_norm._primitive import marker
from jax_norm._region.arrays import arithmetic_for
from jax_norm._region.from_jaxpr import have_one_context, inside_shard_map_of, name_of
from jax_norm._rewrite import layout
from jax_norm._rewrite.annotations import AnnotatedGraph
from jax_norm._rewrite.graph import Graph, variables
from jax_norm._rewrite.inlined import Inlined, body_of, instantiate
from jax_norm._rewrite.recognise import algebra, emit, inline, proof
from jax_norm._rewrite.recognise.algebra import Element, Moment, Operand, Polynomial, Stacked
from jax_norm._rewrite.recognise.indexing import NotProved
from jax_norm._rewrite.recognise.plan import Plan, plan_for
from jax_norm._rewrite.recognise.sums import summed_arrays
from jax_norm._rewrite.recognise.symbolic import VIEWS, Values, has_numbers, is_rounding, is_sum
from jax_norm._rewrite.steps import dtype, have_one_type, shape, size
from jax_norm._rewrite.weigh import Weighing
from jax_norm._runtime import compiler

# It looks at so many equations after a sum, and so many more for a scale and a bias.
_MAX_TO_NORM, _MAX_AFTER_NORM = 64, 16


class NearMiss(NamedTuple):
    """An array that meets a function of its own second moment, but is left as it is."""

    eqn: JaxprEqn  # Where the two meet.
    reason: str
    norm: str | None = None  # Its name, if it is a norm that XLA runs faster.


class _Loses(Exception):
    """The cost model leaves the norm to XLA. Its arguments are those of a `NearMiss`."""


class _Candidate(NamedTuple):
    y: Any
    form: proof.Form
    plan: Plan
    old: list[JaxprEqn]  # What it makes unused.
    statistics: list[Any]  # The variables that it must compute besides y.


def recognise(
    eqns: list[JaxprEqn], outvars: Sequence[Any], keeps_names: bool, weighing: Weighing
) -> tuple[list[JaxprEqn], list[NearMiss]]:
    """Returns the equations, with a marker for every norm that it can prove."""
    if not any(map(inline.has_sum, eqns)):
        return eqns, []
    inlined = Inlined(eqns, functools.partial(body_of, opens=inline.is_small_jit))
    graph = AnnotatedGraph(inlined.eqns, outvars, keeps_names)
    misses: dict[JaxprEqn, NearMiss] = {}
    trace = functools.cache(_trace)  # Equal layers have equal replacements.
    for eqn in graph.eqns():
        for x in summed_arrays(graph, eqn) if eqn in graph else ():
            if eqn in graph and (miss := _Search(graph, x, trace, weighing).run(eqn)):
                misses.setdefault(miss.eqn, miss)
    left = [miss for eqn, miss in misses.items() if eqn in graph]
    return inlined.restored(graph.annotated()) if graph.is_edited else eqns, left


class _Search:
    def __init__(self, graph: Graph, x: Any, trace: Callable[..., Any], weighing: Weighing) -> None:
        self.graph, self.x, self.trace, self.values = graph, x, trace, Values(graph, x)
        self.weighing, self.has_second_moment = weighing, False

    def run(self, start: JaxprEqn) -> NearMiss | None:
        with algebra.precision_of(arithmetic_for(dtype(self.x))):
            return self._run(start)

    def _run(self, start: JaxprEqn) -> NearMiss | None:
        miss = None
        for eqn, y in self._meetings(start):
            try:
                proof.prove(self.values.of(y), size(y))
            except NotProved as error:
                reason = self._obstacle() or str(error)
                miss = miss or (
                    NearMiss(eqn, reason) if reason and self.has_second_moment else None
                )
                continue
            try:
                self._replace(self._longest(y), eqn)
            except NotProved as error:
                return NearMiss(eqn, str(error) or "its scale or bias cannot be separated")
            except _Loses as loss:
                return NearMiss(eqn, *loss.args)
            return None
        return miss

    def _meetings(self, start: JaxprEqn) -> Iterator[tuple[JaxprEqn, Any]]:
        """Yields, in order, the variables of x's size that follow from the sum and contain x."""
        queue, seen = [(self.graph.position(start), start)], {start}
        for _ in range(_MAX_TO_NORM):
            if not queue:
                return
            _, eqn = heapq.heappop(queue)
            for var in eqn.outvars if has_numbers(eqn) else ():
                value = self.values.of(var)
                self.has_second_moment |= self._is_second_moment(eqn, value)
                if size(var) == size(self.x) and algebra.has(value, Element):
                    yield eqn, var
                # Past an obstacle, it goes on only to find out whether that made a near miss.
                if var in self.values.derived or size(var) <= size(start.outvars[0]):
                    for user in self.graph.users(var):
                        if user not in seen:
                            seen.add(user)
                            heapq.heappush(queue, (self.graph.position(user), user))

    def _is_second_moment(self, eqn: JaxprEqn, value: Polynomial) -> bool:
        """Returns whether it is a sum of squares, even one that the algebra could not take."""
        if is_sum(eqn) and eqn in self.values.obstacles:
            terms = self.values.of(eqn.invars[0])
            return any(isinstance(atom, Element) and n == 2 for m, _ in terms for atom, n in m)
        return any(isinstance(atom, Moment) and atom.power == 2 for atom in algebra.atoms(value))

    def _obstacle(self) -> str:
        """Returns the first step on a statistic that the algebra could not follow."""
        for eqn, reason in self.values.obstacles.items():
            name = name_of(eqn)
            if name == "stop_gradient":
                return "stop_gradient cuts the gradient of one of its steps"
            if name in ("custom_jvp_call", "custom_vjp_call"):
                return "one of its steps has a derivative rule of its own"
            if is_sum(eqn):
                return reason or "its sums are not a mean and a variance over the same axes"
            if reason or size(eqn.outvars[0]) < size(self.x):
                return reason or f"its statistics pass through {name}, which is no step of a norm"
        return ""

    def _longest(self, y: Any) -> _Candidate:
        """Goes on from the first value that is a norm, over a scale, a bias and a rounding."""
        is_near = layout.is_stored_channels_last(self.graph, self.x, y)
        best, failure, has_gained = None, NotProved(), False
        for _ in range(_MAX_AFTER_NORM):
            try:
                form = proof.prove(self.values.of(y), size(self.x))
            except NotProved:
                break
            try:
                found = self._candidate(y, form, is_near)
                is_reshaped_back = best and shape(best.y) != shape(y) == shape(self.x)
                if not best or (found.plan.has_parameters and (has_gained or is_reshaped_back)):
                    best, has_gained = found, False
            except NotProved as error:
                failure = error
            if not self.graph.has_one_use(y):
                break
            (user,) = self.graph.users(y)
            if len(user.outvars) != 1 or not has_numbers(user) or size(user.outvars[0]) != size(y):
                break
            has_gained |= is_rounding(user) or name_of(user) not in VIEWS
            y = user.outvars[0]
        if best is None:
            raise failure
        return best

    def _candidate(self, y: Any, form: proof.Form, is_near_convolution: bool) -> _Candidate:
        graph, derived = self.graph, self.values.derived
        pending = [y]
        steps: dict[JaxprEqn, None] = {}
        for var in pending:
            if var in derived and derived[var] not in steps:
                steps[derived[var]] = None
                pending.extend(variables(derived[var]))

        # A step goes if nothing else uses its values, or the norm's moments can give them.
        old: dict[JaxprEqn, None] = {}
        statistics = []
        for eqn in reversed(graph.in_order(steps)):
            used = [v for v in eqn.outvars if v is not y and graph.is_used_outside(v, old)]
            if all(self._is_statistic(self.values.of(var), form) for var in used):
                old[eqn] = None
                statistics += used
        if any(is_sum(eqn) and eqn not in old for eqn in steps):
            raise NotProved("its statistics are also used elsewhere")
        if any(self._is_lasting_rounding(eqn, y) for eqn in steps):
            raise NotProved("a cast rounds one of its steps more coarsely than its result")
        if not all(have_one_context(eqn, derived[y]) for eqn in steps):
            raise NotProved("set_xla_metadata or compute_on tells its steps apart")
        plan = plan_for(form, shape(y), bool(statistics), is_near_convolution)
        return _Candidate(y, form, plan, [*old], statistics)

    def _is_lasting_rounding(self, eqn: JaxprEqn, y: Any) -> bool:
        """Returns whether it is a cast whose rounding would show in y, if a kernel left it out.

        That of a statistic to x's own dtype does not count: `jnp.mean` and `jnp.var` end on one.
        """
        if not is_rounding(eqn):
            return False
        (var,) = eqn.outvars
        is_usual = dtype(var) == dtype(self.x) and size(var) < size(self.x)
        return dtype(var) != dtype(y) and not is_usual

    def _is_statistic(self, value: Polynomial, form: proof.Form) -> bool:
        """Returns whether it follows from the norm's moments, which are in x's order."""
        moments = {(a.indexing, a.over) for a in algebra.atoms(value) if isinstance(a, Moment)}
        is_in_order = all(digit.stride == digit.source for digit in form.x)
        if algebra.has(value, Element, Operand, Stacked) or not is_in_order:
            return False
        return [over for _, over in moments] == [form.over]

    def _replace(self, found: _Candidate, source: JaxprEqn) -> None:
        form, results = found.form, [found.y, *found.statistics]
        if form.factor is not None and (reason := compiler.why_unavailable()):
            raise NotProved(reason)
        atoms = algebra.atoms(form.scale | form.bias | (form.factor or algebra.ZERO))
        numbers = sorted({atom.number for atom in atoms if isinstance(atom, Operand)})
        operands = {number: self.values.operands[number] for number in numbers}
        replacement = emit.Replacement(
            form,
            found.plan,
            tuple(map(self.values.of, found.statistics)),
            tuple((shape(var), dtype(var)) for var in results),
        )
        types = tuple((number, var.aval) for number, var in operands.items())
        jaxpr = self.trace(replacement, self.x.aval, types, found.y.aval)
        for eqn in jaxpr.eqns:
            if (region := marker.region_of(eqn)) and region.reason:
                raise NotProved(region.reason)
            weighed = region and self.weighing.norm(self.graph, eqn, self.x, found.y, source)
            if weighed and weighed.reason:
                raise _Loses(weighed.reason, weighed.labels[0].norm)
        if not all(map(have_one_type, jaxpr.outvars, results)):
            raise NotProved("a kernel's results would have another type or sharding")
        new = instantiate(jaxpr, [self.x, *operands.values()], results, source)
        new = [eqn.replace(ctx=source.ctx) for eqn in new]
        if not self.graph.replace_and_prune(dict.fromkeys(found.old), new):
            raise NotProved("its steps cannot become one without moving what lies between them")


def _trace(replacement: emit.Replacement, x: Any, operands: Any, y: Any) -> Any:
    """Takes the arrays' types."""

    def trace() -> Any:
        with marker.marking():
            return jax.make_jaxpr(emit.run, static_argnums=0)(replacement, x, dict(operands)).jaxpr

    # JAX has no public class for the error of a reshape that an Explicit sharding cannot follow.
    with contextlib.suppress(*[Exception] * bool(y.sharding.mesh.explicit_axes)):
        return inside_shard_map_of(y, trace)
    raise NotProved("its sharding cannot follow the reshape that a kernel needs")
