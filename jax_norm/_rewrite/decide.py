"""Asks the cost model whether a marker's norm is worth a kernel."""

import dataclasses
import functools
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jax_norm._ops import marker, path
from jax_norm._ops.batch.ops import batch_norm_inference
from jax_norm._ops.marker import Norm
from jax_norm._ops.path import Choice
from jax_norm._region.from_jaxpr import without_a_mesh
from jax_norm._rewrite import layout
from jax_norm._rewrite.graph import Graph
from jax_norm._rewrite.steps import dtype, shape

GIVEN_STATISTICS = "with given statistics it is element-wise, and XLA fuses it with its neighbours"


def choice_for(graph: Graph, eqn: JaxprEqn, x: Any, y: Any, mapped: int) -> Choice:
    """The norm's path, in the layout that it would get.

    Args:
      x: The norm's input in the graph. Neither that nor `y` need be the marker's own yet.
      mapped: The size of the vmaps around the whole function.
    """
    norm = eqn.params["norm"]
    if norm.option("axis_name") not in (None, ()):  # A synced norm always takes the kernels.
        return Choice(None)
    if norm.op is marker.op_of(batch_norm_inference) and not norm.option("implementation"):
        return Choice(GIVEN_STATISTICS)
    norm = dataclasses.replace(norm, channels_to=layout.channels_to(graph, eqn, x, y))
    return _choice(norm, tuple((shape(var), dtype(var)) for var in eqn.invars), mapped)


def handed_back(eqn: JaxprEqn, reason: str) -> JaxprEqn:
    norm = eqn.params["norm"].with_options(implementation="xla")
    return eqn.replace(params={"norm": dataclasses.replace(norm, obstacle=reason)})


@functools.lru_cache(maxsize=1024)
def _choice(norm: Norm, types: tuple[Any, ...], mapped: int) -> Choice:
    arrays = {n: jax.ShapeDtypeStruct(*own) for n, own in zip(norm.operands, types, strict=True)}
    with path.recording(weighs=True, outside=mapped) as choices, without_a_mesh():
        jax.eval_shape(lambda arrays: norm.call(arrays), arrays)
    return choices[0]
