"""Guesses which array a sum is a moment of. The algebra then decides."""

from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jax_norm._region.arrays import arithmetic_for
from jax_norm._region.from_jaxpr import COMPUTED, FLOATS, is_offloaded, name_of
from jax_norm._rewrite.graph import Graph
from jax_norm._rewrite.recognise.symbolic import (
    VIEWS,
    are_equal,
    has_numbers,
    has_rule,
    is_rounding,
    is_sum,
)
from jax_norm._rewrite.steps import dtype, shape, size

# So many steps with a scalar may lie between an array, or its square, and the sum.
_MAX_SCALINGS = 3


def summed_arrays(graph: Graph, eqn: JaxprEqn) -> list[Any]:
    """Returns the arrays that the equation may be a sum over, the likeliest first."""
    if not is_sum(eqn) or not has_numbers(eqn) or is_offloaded(eqn):
        return []
    found: list[Any] = []
    if name_of(eqn) == "dot_general":
        found.append(_squared(graph, eqn))
    elif any(isinstance(axis, int | np.integer) for axis in eqn.params["axes"]):
        var: Var | Literal | None = eqn.invars[0]
        for _ in range(1 + _MAX_SCALINGS):
            found.append(_unviewed(graph, var))
            source = graph.producer(_unviewed(graph, var, through_rounding=True))
            found.insert(0, source and _squared(graph, source))
            if source is None or (var := _scaled(source)) is None:
                break
    return [x for x in found if isinstance(x, Var) and dtype(x) in FLOATS]


def _squared(graph: Graph, eqn: JaxprEqn) -> Any:
    """Returns the array that the equation may be the square of, or None."""
    name = name_of(eqn)
    is_power = name in ("square", "pow") or (name == "integer_pow" and eqn.params["y"] == 2)
    if not (is_power or (name in ("mul", "dot_general") and has_rule(eqn))):
        return None
    first, last = (_unviewed(graph, var) for var in (eqn.invars[0], eqn.invars[-1]))
    if not is_power and not are_equal(graph, first, last):
        return None
    source = graph.producer(first)
    return _unviewed(graph, source.invars[0]) if source and name_of(source) == "abs" else first


def _scaled(eqn: JaxprEqn) -> Any:
    """Returns the array that the equation combines with a scalar, or None."""
    arrays = (
        [var for var in eqn.invars if shape(var)] if name_of(eqn) in ("mul", "div", "add") else []
    )
    return arrays[0] if len(arrays) == 1 else None


def _unviewed(graph: Graph, var: Any, through_rounding: bool = False) -> Any:
    """Returns the array before any reshapes, transposes and casts that lose nothing."""
    while (eqn := graph.producer(var)) is not None and name_of(eqn) in VIEWS:
        source = eqn.invars[0]
        is_exact = not is_rounding(eqn)
        if size(source) != size(var) or dtype(source) not in COMPUTED[arithmetic_for(dtype(var))]:
            break
        if not (is_exact or through_rounding):
            break
        var = source
    return var
