"""Matches a region against the forms that the built kernels have, which need no compiling:

    casts -> [add of a residual and of a bias] -> row norm -> [ReLU or SiLU] -> casts
    casts -> batch norm -> [add] -> [ReLU or SiLU] -> casts
    casts -> group norm -> [ReLU or SiLU] -> casts

A kernel rounds only its total and its result, so the casts before it must widen, and one after it
must start from float32. These forms are frozen. A match may cover only some of the region's steps.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jax_norm._ops import activation, marker
from jax_norm._ops.marker import Norm
from jax_norm._ops.row import ops as rows
from jax_norm._ops.row.as_program import dtype_of_total
from jax_norm._region.from_jaxpr import FLOATS
from jax_norm._region.program import Builder, numbered
from jax_norm._rewrite import steps
from jax_norm._rewrite.graph import Graph
from jax_norm._rewrite.slabs import BATCH_NORMS
from jax_norm._rewrite.steps import dtype, have_one_type, shape

_WITH_ADD = {
    marker.op_of(rows.layer_norm): marker.op_of(rows.add_layer_norm),
    marker.op_of(rows.rms_norm): marker.op_of(rows.add_rms_norm),
}


@dataclasses.dataclass(frozen=True)
class Match:
    """A call of a built kernel, and the steps that it stands for."""

    graph: Graph
    region: Collection[JaxprEqn]
    norm: Norm
    operands: dict[str, Any]
    outvars: list[Any]
    covered: tuple[JaxprEqn, ...]
    copies: tuple[JaxprEqn, ...] = ()  # They give y to further variables.

    @property
    def y(self) -> Any:
        return self.outvars[0]

    def eqns(self) -> list[JaxprEqn]:
        invars, params = [*self.operands.values()], {"norm": self.norm}
        call = self.covered[0].replace(invars=invars, outvars=self.outvars, params=params)
        return [call, *(copy.replace(invars=[self.y]) for copy in self.copies)]

    def op(self, eqn: JaxprEqn | None) -> str | None:
        """The op of a step that is a single primitive, with "cast" for a cast between floats."""
        step = steps.step_of(self.graph, eqn) if eqn in self.region and eqn else None
        op = step and step.only_op()
        if eqn and op in ("widen", "narrow") and eqn.primitive.name == "convert_element_type":
            return "cast" if {dtype(eqn.invars[0]), dtype(eqn.outvars[0])} <= {*FLOATS} else None
        return op if eqn and eqn.primitive.name == op else None

    def extended(
        self,
        label: str,
        eqns: list[JaxprEqn],
        operands: dict[str, Any],
        y: Any = None,
        **options: Any,
    ) -> "Match":
        added = operands.keys() - self.operands.keys()
        norm = dataclasses.replace(
            self.norm,
            operands=tuple(self.operands | operands),
            options=tuple(pair for pair in self.norm.options if pair[0] not in added),
            maps=tuple(mapped | (added & {"residual"}) for mapped in self.norm.maps),
            fused=(*self.norm.fused, label),
        )
        return dataclasses.replace(
            self,
            norm=norm.with_options(**options),
            operands=self.operands | operands,
            outvars=[self.y if y is None else y, *self.outvars[1:]],
            covered=(*self.covered, *eqns),
        )


def match(graph: Graph, eqn: JaxprEqn, region: Collection[JaxprEqn]) -> Match:
    """Applies the first rule that fits, for as long as one does."""
    norm = eqn.params["norm"]
    # The operands' dtypes may change, and these must not follow them.
    pinned = {"dtype": dtype(eqn.outvars[0])}
    operands = dict(zip(norm.operands, eqn.invars, strict=True))
    if norm.op in _WITH_ADD.values():
        dtypes = {name: dtype(var) for name, var in operands.items()}
        pinned["residual_dtype"] = dtype_of_total(dtypes, norm.option("residual_dtype"))
    found = Match(graph, region, norm.with_options(**pinned), operands, [*eqn.outvars], (eqn,))
    while "mask" not in operands and (
        longer := next(filter(None, (rule(found) for rule in _RULES)), None)
    ):
        found = longer
    return found


def _cast_before(found: Match) -> Match | None:
    for name in ("x", "residual")[: 1 + (found.norm.op in _WITH_ADD.values())]:
        var = found.operands.get(name)
        cast = None if var is None else found.graph.producer(var)
        if not cast or found.op(cast) != "cast" or not found.graph.has_one_use(var):
            continue
        if dtype(var) != np.float32:
            continue
        # Batch norm takes its parameters in x's dtype or in float32.
        others = {dtype(v) for n, v in found.operands.items() if n not in ("x", "residual")}
        if found.norm.op not in BATCH_NORMS or others <= {dtype(cast.invars[0]), np.dtype("f4")}:
            return found.extended("cast", [cast], {name: cast.invars[0]})
    return None


def _add_before(found: Match) -> Match | None:
    norm, x = found.norm, found.operands["x"]
    add = found.graph.producer(x)
    if norm.op not in _WITH_ADD or not add or found.op(add) != "add" or _broadcasts(found, add):
        return None
    if sum(var is x for var in found.operands.values()) > 1:
        return None
    rank = len(shape(x)) - len(norm.maps)
    if not _is_mapped(norm, "x") or [*np.ravel(norm.option("axis")) % rank] != [rank - 1]:
        return None
    options = tuple(pair for pair in norm.options if pair[0] not in ("axis", "mask"))
    norm = dataclasses.replace(norm, op=_WITH_ADD[norm.op], options=options, results=(0, 1))
    found = dataclasses.replace(found, norm=norm, outvars=[found.y, x])
    terms = dict(zip(("residual", "x"), add.invars, strict=True))
    return found.extended("add", [add], terms, residual_dtype=dtype(x))


def _bias_before(found: Match) -> Match | None:
    """The bias of the dense layer that made one of the two terms."""
    norm, operands = found.norm, found.operands
    if norm.op not in _WITH_ADD.values() or "pre_bias" in operands or not _is_mapped(norm, "x"):
        return None
    # Where nothing else happens to x, either term may be the branch.
    is_plain = {*operands} <= {"x", "residual", "scale", "bias"}
    may_swap = is_plain and "residual" in operands and _is_mapped(norm, "residual")
    for name in ("x", "residual")[: 1 + may_swap]:
        add = found.graph.producer(operands[name])
        if not add or found.op(add) != "add" or not found.graph.has_one_use(operands[name]):
            continue
        if dtype(operands[name]) != norm.option("residual_dtype"):  # A cast has rounded this sum.
            continue
        for whole, bias in ((0, 1), (1, 0)):
            vector = _vector_behind(found.graph, add, bias)
            if vector is not None and _is_whole(found, add, whole):
                changed = {name: operands["x"]} | {"x": add.invars[whole], "pre_bias": vector}
                return found.extended("bias", [add], changed)
    return None


def _casts_after(found: Match) -> Match | None:
    """Several equal casts are one, as where three projections read a layer norm."""
    casts = _users_of_y(found)
    if {found.op(cast) for cast in casts} != {"cast"} or dtype(found.y) != np.float32:
        return None
    y, *others = (cast.outvars[0] for cast in casts)
    if any(dtype(other) != dtype(y) for other in others):
        return None
    longer = found.extended("cast", casts, {}, y, dtype=dtype(y))
    return dataclasses.replace(longer, copies=tuple(casts[1:]))


def _activation_after(found: Match) -> Match | None:
    """It goes by what the steps and their derivatives compute, whatever they are called."""
    users = _users_of_y(found)
    if found.norm.option("activation") or not 1 <= len(users) <= 2:
        return None
    builder = Builder()
    nodes = {found.y: builder.operand("0")}
    for eqn in users:
        step = steps.step_of(found.graph, eqn)
        if not (step and step.program and all(any(v is own for own in nodes) for v in eqn.invars)):
            return None
        program = step.program.exact()
        nodes[eqn.outvars[0]] = builder.inline(program, numbered(nodes[v] for v in eqn.invars))["y"]
    *between, y = (eqn.outvars[0] for eqn in users)
    if not have_one_type(y, found.y) or any(found.graph.is_used_outside(v, users) for v in between):
        return None
    for name in ("relu", "silu"):
        if builder.inline(activation.program_of(name), {})["0"] == nodes[y]:
            return found.extended(name, users, {}, y, activation=name)
    return None


def _add_after(found: Match) -> Match | None:
    norm, users = found.norm, _users_of_y(found)
    if norm.op not in BATCH_NORMS or "residual" in found.operands or norm.option("activation"):
        return None
    if not users or not found.graph.has_one_use(found.y) or found.op(users[0]) != "add":
        return None
    if _broadcasts(found, users[0]):
        return None
    (residual,) = (var for var in users[0].invars if var is not found.y)
    return found.extended("add", users, {"residual": residual}, users[0].outvars[0])


_RULES: tuple[Callable[[Match], Match | None], ...] = (
    _cast_before,
    _add_before,
    _bias_before,
    _casts_after,
    _activation_after,
    _add_after,
)


def why_not_more(found: Match) -> list[str]:
    """Why the nearest steps after the match are left to XLA."""
    users = found.graph.users(found.y)
    names = {user.primitive.name for user in users}
    if found.norm.option("activation") or not users:
        return []
    if "max" in names:
        return ["jnp.maximum's slope at a tie is 0.5, and jax.nn.relu's is 0"]
    if not found.graph.has_one_use(found.y):
        has_neighbour = any(steps.step_of(found.graph, user) for user in users)
        return ["its output has another use"] * has_neighbour
    (user,) = users
    if user.primitive is marker.primitive:
        return ["another norm takes its output"]
    if names == {"add"} and user not in found.region:
        return ["what lies between it and the add needs its result"]
    return ["the add after it broadcasts"] if names == {"add"} and _broadcasts(found, user) else []


def _users_of_y(found: Match) -> list[JaxprEqn]:
    """None at all, unless every use is a step of the region."""
    has_second_y = {"parallel_scale", "parallel_bias"} & {*found.operands}
    if has_second_y or found.copies or found.graph.is_used_outside(found.y, found.region):
        return []
    return found.graph.in_order(found.graph.users(found.y))


def _is_mapped(norm: Norm, name: str) -> bool:
    return all(name in mapped for mapped in norm.maps)


def _is_whole(found: Match, add: JaxprEqn, index: int) -> bool:
    source, _ = steps.source_of(found.graph, add, index)
    is_own = source is add.invars[index] and not steps.is_constant(source)
    return is_own and have_one_type(source, add.outvars[0])


def _broadcasts(found: Match, add: JaxprEqn) -> bool:
    return not (_is_whole(found, add, 0) and _is_whole(found, add, 1))


def _vector_behind(graph: Graph, add: JaxprEqn, index: int) -> Any:
    """The array of one axis that an add's input is, if that lies along the last axis."""
    var, width = add.invars[index], shape(add.outvars[0])[-1:]
    if steps.source_of(graph, add, index)[1][-1:] != width:
        return None
    while len(shape(var)) > 1 and (eqn := graph.producer(var)):
        is_widened = eqn.primitive.name == "convert_element_type" and dtype(var) == np.float32
        if not (is_widened or eqn.primitive.name in ("reshape", "broadcast_in_dim")):
            break
        var = eqn.invars[0]
    return var if shape(var) == width and dtype(var) in FLOATS else None
