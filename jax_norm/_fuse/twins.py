"""Moves the sum of a residual block's two gradients into the backward kernel of its batch norm.

The block's output feeds both the next block and its shortcut. XLA would add their gradients in a
pass of its own. So the last user gets a *twin*: the same array, with a gradient of its own.
"""

import collections
import dataclasses
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jax_norm._batch.ops import batch_norm_with_twin
from jax_norm._core import marker
from jax_norm._core.marker import Norm

_TWIN = 4  # Among the leaves of the result, after y and the moments.


def has_twin(norm: Norm) -> bool:
    return norm.function is batch_norm_with_twin


def add_twins(eqns: list[JaxprEqn]) -> list[JaxprEqn]:
    users = collections.defaultdict(list)
    for place, eqn in enumerate(eqns):
        for var in {var for var in eqn.invars if isinstance(var, Var)}:
            users[var].append(place)

    eqns = list(eqns)
    for place, eqn in enumerate(eqns):
        if not _may_have_twin(eqn) or len(users[y := eqn.outvars[0]]) < 2:
            continue
        norm, twin = eqn.params["norm"], Var(y.aval)
        norm = dataclasses.replace(
            norm,
            function=batch_norm_with_twin,
            results=(*norm.results, _TWIN),
            fused=(*norm.fused, "gradient sum"),
        )
        eqns[place] = eqn.replace(outvars=[*eqn.outvars, twin], params={"norm": norm})
        last = users[y][-1]
        eqns[last] = eqns[last].replace(invars=[twin if v is y else v for v in eqns[last].invars])
    return eqns


def _may_have_twin(eqn: JaxprEqn) -> bool:
    if eqn.primitive is not marker.primitive:
        return False
    norm: Any = eqn.params["norm"]
    is_add_relu = "residual" in norm.operands and norm.option("activation") == "relu"
    is_fused = not (norm.obstacle or has_twin(norm)) and norm.option("axis_name") in (None, ())
    return norm.name == "batch_norm" and is_add_relu and is_fused and norm.results[0] == 0
