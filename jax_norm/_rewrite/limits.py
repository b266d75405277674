"""The largest region that the rewriter gives to a generated kernel, mostly for shared memory."""

import math

import numpy as np

from jax_norm._cost.regions import grows_as_rows
from jax_norm._region.geometry import Channels, collapsed_shape, runs_on_rows
from jax_norm._region.region import Region

_MAX_INPUTS = 12
_MAX_NODES = 512  # A step may be a whole function, so the limit on steps does not bound these.

# A row kernel's bytes for each element, in all inputs and results of x's size together, and its
# smaller inputs that have x's width.
_MAX_BYTES, _MAX_SHARED_INPUTS = 24, 6

_MAX_SLAB_STREAMS = 5  # A slab kernel's arrays that vary among a channel's positions.


def fits_a_kernel(region: Region, dtypes: tuple[np.dtype, ...]) -> bool:
    """Returns whether the region is within the limits. `dtypes` are those of its operands."""
    geometry, shape = region.geometry, region.shape
    if len(dtypes) > _MAX_INPUTS or len(region.computation.program.nodes) > _MAX_NODES:
        return False
    placed = [placement.shape for _, placement in region.operands]
    shapes = [collapsed_shape(geometry, sizes, shape) for sizes in placed]
    if isinstance(geometry, Channels) and not runs_on_rows(geometry):
        positions = (-3, -1) if geometry.group else (-4, -3, -1)
        inputs = sum(any(sizes[axis] > 1 for axis in positions) for sizes in shapes)
        results = sum(math.prod(result.shape) == math.prod(shape) for result in region.results)
        return inputs + results <= _MAX_SLAB_STREAMS
    if isinstance(geometry, Channels) and any(grows_as_rows(geometry, s, shape) for s in placed):
        return False
    wholes = [dtype for dtype, sizes in zip(dtypes, placed, strict=True) if sizes == shape]
    total = sum(dtype.itemsize for dtype in wholes + [d for _, d in region.computation.dtypes])
    total //= region.computation.arithmetic.itemsize // 4  # A thread has half as many doubles.
    return (
        total <= _MAX_BYTES and sum(s[-1] > 1 for s in shapes) - len(wholes) <= _MAX_SHARED_INPUTS
    )
