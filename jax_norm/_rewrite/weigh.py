"""Decides whether a marker's norm is worth a kernel, in the layout that it would get."""

import dataclasses
from typing import Any

from jax.extend.core import JaxprEqn

from jax_norm._cost.decision import Occasion
from jax_norm._cost.regions import decided
from jax_norm._region.region import Region
from jax_norm._rewrite import layout
from jax_norm._rewrite.graph import Graph
from jax_norm._rewrite.steps import dtype


def weighed(graph: Graph, eqn: JaxprEqn, x: Any, y: Any, mapped: int) -> Region:
    """Returns the marker's region, with its path chosen.

    Args:
      x: The norm's input in the graph. Neither that nor `y` need be the marker's own yet.
      mapped: The size of the vmaps around the whole function.
    """
    region = eqn.params["region"]
    if region.reason:
        return region
    moved = layout.as_convolutions_have_it(graph, region, x, y)
    moved = decided(moved, dtype(eqn.invars[0]), Occasion.FUSION, mapped)
    return (
        dataclasses.replace(region, reason=moved.reason, is_decided=True) if moved.reason else moved
    )
