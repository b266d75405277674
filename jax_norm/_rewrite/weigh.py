"""Decides whether a marker's norm is worth a kernel.

A norm is weighed twice. Alone, only a clear loser is left to XLA. Once it has its neighbours and
its moves, it must be a winner. If it is not, the passes start again and leave it as it is written.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jax_norm._cost.decision import Case, Estimate, Occasion, decide
from jax_norm._cost.regions import decided, is_weighed
from jax_norm._cost.work import work_of
from jax_norm._primitive import marker
from jax_norm._region.region import Region
from jax_norm._rewrite import layout
from jax_norm._rewrite.graph import Graph
from jax_norm._rewrite.steps import dtype


@dataclasses.dataclass(frozen=True)
class Weighing:
    """What the passes over one jaxpr weigh its norms by.

    Attributes:
      mapped: The size of the vmaps around the whole function.
      losers: For each norm that has lost with its neighbours, the reason. Its key is the
        `source_info` that its marker inherits from the user's equation.
    """

    mapped: int = 1
    losers: Mapping[Any, str] = dataclasses.field(default_factory=dict)

    def region(self, region: Region, arrays: Sequence[Any], source: JaxprEqn) -> Region:
        """Returns the region with its path chosen. `arrays` are the variables of its operands."""
        if not region.implementation and (reason := self.losers.get(source.source_info)):
            return dataclasses.replace(region, reason=region.reason or reason, is_decided=True)
        return decided(region, tuple(map(dtype, arrays)), Occasion.FUSION, self.mapped)

    def norm(self, graph: Graph, eqn: JaxprEqn, x: Any, y: Any, source: JaxprEqn) -> Region:
        """Does the same for a marker, in the layout that it would get.

        Args:
          x: The norm's input in the graph. Neither that nor `y` need be the marker's own yet.
        """
        region = eqn.params["region"]
        if region.reason:
            return region
        moved = self.region(layout.as_convolutions_have_it(graph, region, x, y), eqn.invars, source)
        if moved.reason:
            return dataclasses.replace(region, reason=moved.reason, is_decided=True)
        return moved

    def new_losers(self, eqns: Sequence[JaxprEqn]) -> dict[Any, str]:
        """Weighs the finished markers among the equations."""
        losers = {}
        for eqn in eqns:
            region = eqn.params["region"] if eqn.primitive is marker.primitive else None
            if region and region.is_decided and not region.reason and is_weighed(region):
                work = work_of(region, tuple(map(dtype, eqn.invars)), self.mapped)
                if reason := decide(Case(Occasion.FUSED, region.implementation, work=work)).reason:
                    losers[eqn.source_info] = reason
        return losers


def estimate_of(eqn: JaxprEqn) -> Estimate:
    """Returns that for a marker. Its x must have a known size."""
    return Estimate.of(work_of(eqn.params["region"], tuple(map(dtype, eqn.invars))))
