"""Puts a norm's region to `decide`, and notes the answer in it."""

import dataclasses
import math

import jax
import numpy as np
from jax.core import ShapedArray
from jax.sharding import AbstractMesh

from jax_norm._cost.decision import Case, Occasion, decide
from jax_norm._cost.work import parameters_of, work_of
from jax_norm._region.arrays import Shape, is_symbolic
from jax_norm._region.dropout import SEEDS
from jax_norm._region.geometry import Channels, Rows, merged_shape
from jax_norm._region.region import Region

NOT_LAST = "an axis that is not among x's last"
SHARDED_ROWS = "x sharded over a normalized axis"

_SYMBOLIC = "x of a symbolic shape"


def with_obstacles(region: Region, x: ShapedArray, mesh: AbstractMesh) -> Region:
    """Returns the region, already decided for XLA if no kernel can take it or its user says so."""
    case = Case(Occasion.UNSEEN, region.implementation, _obstacle(region, x, mesh))
    reason = decide(case).reason
    return dataclasses.replace(region, reason=reason, is_decided=True) if reason else region


def decided(
    region: Region, dtypes: tuple[np.dtype, ...], occasion: Occasion, mapped: int = 1
) -> Region:
    """Returns the region with its path chosen. It must be a norm with no neighbours yet.

    Args:
      dtypes: Those of its operands.
      mapped: The size of the vmaps around the call that its shape does not show.
    """
    if region.is_decided:
        return region
    geometry, names = region.geometry, region.operand_names
    case = Case(occasion, region.implementation, has_given_statistics="mean" in names)
    if is_symbolic(region.shape):  # A vmap can make it so.
        case = dataclasses.replace(case, obstacle=_SYMBOLIC)
    elif is_weighed(region):
        work = work_of(region, dtypes, mapped)
        case = dataclasses.replace(case, work=work, may_be_rows=_may_be_rows(region))
    decision = decide(case)
    if decision.as_rows and isinstance(geometry, Channels):
        geometry = dataclasses.replace(geometry, as_rows=True)
    return dataclasses.replace(region, geometry=geometry, reason=decision.reason, is_decided=True)


def is_weighed(region: Region) -> bool:
    """Returns whether estimates decide its path. With dropout or collectives XLA is far slower."""
    has_size = not is_symbolic(region.shape) and math.prod(region.shape) > 0
    return has_size and not (region.axis_names or SEEDS[0] in region.operand_names)


def count_mapped(x: jax.Array) -> int:
    """Returns how many such arrays the vmaps around x process at once. A jit hides outer ones."""
    whole = x
    while isinstance(inner := getattr(whole, "val", getattr(whole, "primal", None)), jax.Array):
        whole = inner
    if whole is x or is_symbolic(whole.shape):
        return 1
    return max(whole.size // max(x.size, 1), 1)


def grows_as_rows(geometry: Channels, operand: Shape, shape: Shape) -> bool:
    """Returns whether a sample's own operand would grow to x's size on the row kernels."""
    *_, batch, _, _, _ = merged_shape(geometry, operand, shape)
    *_, outer, _, inner = merged_shape(geometry, shape, shape)
    return operand != shape and batch > 1 and outer * inner > 1


def _obstacle(region: Region, x: ShapedArray, mesh: AbstractMesh) -> str | None:
    geometry, shape = region.geometry, region.shape
    split = {axis for axis, names in enumerate(x.sharding.spec) if names}
    obstacles = {
        _SYMBOLIC: is_symbolic(shape),
        # There JAX cannot differentiate what `sharding.with_auto_axes` would do.
        "a shard_map that leaves Explicit axes": bool(mesh.manual_axes)
        and any(mesh.shape[name] > 1 for name in mesh.explicit_axes),
    }
    if isinstance(geometry, Rows):
        obstacles[SHARDED_ROWS] = not split.isdisjoint(geometry.axes)
        obstacles[NOT_LAST] = geometry.first_axis(shape) is None  # The rewriter may lift this one.
    elif geometry.group is None:
        between = (axis for axis in geometry.span(shape) if axis not in geometry.axes)
        obstacles["feature_axes that are not adjacent"] = any(shape[axis] != 1 for axis in between)
        is_split = not split <= {0} - {*geometry.axes}
        obstacles["x sharded over any axis but a leading batch axis"] = is_split
    else:
        obstacles["x sharded over any axis but the batch"] = not split <= {0} - {*geometry.axes}
    return next((name for name, is_present in obstacles.items() if is_present), None)


def _may_be_rows(region: Region) -> bool:
    geometry, shape, names = region.geometry, region.shape, region.operand_names
    if isinstance(geometry, Rows) or geometry.group is None or "mask" in names:
        return False
    *_, outer, _, inner = merged_shape(geometry, shape, shape)
    if "pre_bias" in names and outer * inner > 1:  # Their sum would be kept in float32.
        return False
    return not any(grows_as_rows(geometry, other, shape) for other in parameters_of(region))
