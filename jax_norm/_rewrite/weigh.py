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
from jax_norm._region.geometry import Channels
from jax_norm._region.region import Region
from jax_norm._rewrite import layout
from jax_norm._rewrite.graph import Graph
from jax_norm._rewrite.steps import dtype

WOULD_BE_KEPT = (
    "the kernel after it would keep its output, and instead takes all but its statistics"
)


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
        reason = None if region.implementation else self.losers.get(source.source_info)
        # A call of a public function has no steps that another kernel could take.
        if reason and not (reason == WOULD_BE_KEPT and source.primitive is marker.primitive):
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

    def new_losers(self, eqns: Sequence[JaxprEqn], outvars: Sequence[Any]) -> dict[Any, str]:
        """Weighs the finished markers among the equations."""
        if not (markers := [*filter(_runs_on_kernels, eqns)]):
            return {}
        losers, graph = {}, Graph(eqns, outvars)
        for eqn in markers:
            region = eqn.params["region"]
            work = work_of(region, tuple(map(dtype, eqn.invars)), self.mapped)
            reason = decide(Case(Occasion.FUSED, region.implementation, work=work)).reason
            if reason or _would_be_kept(graph, eqn):
                losers[eqn.source_info] = reason or WOULD_BE_KEPT
        return losers


def _runs_on_kernels(eqn: JaxprEqn) -> bool:
    region = eqn.params["region"] if eqn.primitive is marker.primitive else None
    return bool(region and region.is_decided and not region.reason and is_weighed(region))


def _would_be_kept(graph: Graph, eqn: JaxprEqn) -> bool:
    """Returns whether it is a batch norm whose output only another's kernel reads, and keeps.

    In `silu(norm(x) + norm(shortcut))`, XLA keeps only x and the shortcut. So does the first norm's
    kernel, if the second is left as it is written: it then takes that norm's element-wise steps.
    """
    region, y = eqn.params["region"], eqn.outvars[0]
    if not (isinstance(region.geometry, Channels) and not region.geometry.group):
        return False
    if region.is_final or not graph.has_one_use(y):
        return False
    (user,) = graph.users(y)
    if not _runs_on_kernels(user) or (other := user.params["region"]).geometry != region.geometry:
        return False
    name, dtypes = other.array_names[user.invars.index(y)], tuple(map(dtype, user.invars))
    _, backward = work_of(other, dtypes).directions
    return name != "x" and name in backward.operands


def estimate_of(eqn: JaxprEqn, share: float = 1.0) -> Estimate:
    """Returns that for a marker, on a device that has that share of its x."""
    return Estimate.of(work_of(eqn.params["region"], tuple(map(dtype, eqn.invars))).cut(share))
