"""A marker of batch norm under a vmap whose axis is the norm's own `axis_name`."""

import functools
from typing import Any

import jax
import numpy as np

from jax_norm._ops import marker
from jax_norm._ops.batch.arrays import LIKE_X
from jax_norm._ops.marker import Norm


def share_statistics(norm: Norm, mapped: frozenset[str], axis: Any, arrays: list[jax.Array]) -> Any:
    """Where it can, this treats vmap's axis as one more axis to reduce, and keeps the marker."""
    has_groups = bool(norm.option("axis_index_groups"))
    maps_only_x = mapped == LIKE_X.intersection(norm.operands)
    if maps_only_x and not (norm.maps or has_groups or norm.obstacle):
        rank = arrays[0].ndim - 1
        whole = norm.with_options(
            feature_axes=tuple(int(a) % rank + 1 for a in np.ravel(norm.option("feature_axes"))),
            axis_name=tuple(name for name in norm.axis_names if name != axis.name),
        )
        return marker.primitive.bind(*arrays, norm=whole), [None if i else 0 for i in norm.results]
    return bind_axis(norm, mapped, axis, arrays)


def bind_axis(norm: Norm, mapped: frozenset[str], axis: Any, arrays: list[jax.Array]) -> Any:
    """Runs the marker's call under that vmap. Without groups, its moments are not mapped."""
    dims = [0 if name in mapped else None for name in norm.operands]
    region = norm.option("region")
    are_moments = [region.results[i].is_moment if region else i > 0 for i in norm.results]
    out = [None if own and not norm.option("axis_index_groups") else 0 for own in are_moments]
    run = functools.partial(marker.expand, norm=norm)
    return jax.vmap(run, tuple(dims), out, axis.name, axis.size)(*arrays), out
