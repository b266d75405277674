"""The types of a slab program's forward results, for its built and generated kernels alike."""

from collections.abc import Mapping

import numpy as np

from jax_norm._backends.backend import Request
from jax_norm._backends.task import ArrayType, SlabSkeleton
from jax_norm._region.program import POOLS, Program, Span

BYTE = np.dtype(np.uint8)


def result_types(
    request: Request, forward: Program, dtypes: Mapping[str, np.dtype]
) -> dict[str, ArrayType]:
    """Returns the types of the results that `dtypes` names."""
    assert isinstance(request.skeleton, SlabSkeleton)
    types, channels = {}, request.skeleton.channels_shape(request.shape)
    for name, number in forward.results:
        node = forward.nodes[number]
        shape = channels if node.span == Span.ROW else request.shape
        if request.pool.across_samples and node.op in POOLS:
            shape = (*shape[:-4], 1, *shape[-3:])
        if name in dtypes:
            types[name] = ArrayType.of(dtypes[name], shape, request.shape)
    return types
