"""Joins the two batch norms of `relu(norm(x) + norm(shortcut))`, once each has its neighbours.

The shortcut's output and its gradient then never go through memory.
"""

import dataclasses
from typing import Any

from jax.extend.core import JaxprEqn

from jax_norm._ops import marker
from jax_norm._ops.batch.arrays import as_shortcut
from jax_norm._ops.batch.ops import WITH_SHORTCUT, batch_norm
from jax_norm._ops.marker import Norm
from jax_norm._region.from_jaxpr import have_one_context
from jax_norm._rewrite.graph import Graph

_SHARED_OPTIONS = (
    "feature_axes",
    "epsilon",
    "dtype",
    "axis_name",
    "axis_index_groups",
    "implementation",
)
_MOMENTS = 3  # The main norm's results after y. The shortcut's moments follow them.


def has_shortcut(norm: Norm) -> bool:
    return norm.op is WITH_SHORTCUT


def join(graph: Graph, main: JaxprEqn) -> None:
    """Does nothing unless `main` adds the output of such a norm."""
    if not _is_batch_norm(main):
        return
    norm, operands = main.params["norm"], _operands(main)
    residual = operands.get("residual")
    if residual is None or norm.option("activation") != "relu":
        return
    source = graph.producer(residual)
    if source is None or not _is_batch_norm(source) or not graph.has_one_use(residual):
        return
    other, given = source.params["norm"], _operands(source)
    is_bare = "residual" not in given and not other.option("activation")
    is_alike = all(norm.option(name) == other.option(name) for name in _SHARED_OPTIONS)
    is_alike &= have_one_context(main, source)
    has_one_type = given["x"].aval == residual.aval == operands["x"].aval
    if not (is_bare and is_alike and has_one_type and residual is source.outvars[0]):
        return

    operands |= as_shortcut(given)
    joined = dataclasses.replace(
        norm,
        op=WITH_SHORTCUT,
        operands=tuple(operands),
        results=(*norm.results, *(_MOMENTS + index for index in other.results[1:])),
        fused=(*norm.fused, "shortcut's norm"),
    )
    outvars = [*main.outvars, *source.outvars[1:]]
    eqn = main.replace(invars=[*operands.values()], outvars=outvars, params={"norm": joined})
    graph.replace([source, main], [eqn])


def _is_batch_norm(eqn: JaxprEqn) -> bool:
    """Whether it is a batch norm on the kernels, outside any vmap, whose output is used."""
    if eqn.primitive is not marker.primitive:
        return False
    norm = eqn.params["norm"]
    is_own = not (norm.obstacle or norm.maps or "mask" in norm.operands)
    return norm.op is marker.op_of(batch_norm) and is_own and norm.results[0] == 0


def _operands(eqn: JaxprEqn) -> dict[str, Any]:
    return dict(zip(eqn.params["norm"].operands, eqn.invars, strict=True))
