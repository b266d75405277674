"""Reads the marker of a batch, group or instance norm."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jax_norm._ops import marker
from jax_norm._ops.batch import ops as batch
from jax_norm._ops.group import ops as group
from jax_norm._ops.region.slab.call import Layout

BATCH_NORMS = marker.op_of(batch.batch_norm), marker.op_of(batch.batch_norm_inference)
NORMS = (*BATCH_NORMS, marker.op_of(group.group_norm), marker.op_of(group.instance_norm))


def feature_axes(eqn: JaxprEqn) -> list[int]:
    """Among y's axes, which begin with those of any vmap."""
    norm = eqn.params["norm"]
    y: Any = eqn.outvars[0].aval
    rank = len(y.shape) - len(norm.maps)
    return sorted(
        len(norm.maps) + int(a) % rank for a in np.ravel(norm.option(norm.op.feature_option))
    )


def layout_of(eqn: JaxprEqn, channels_to: int | None) -> Layout:
    norm, axes = eqn.params["norm"], feature_axes(eqn)
    y: Any = eqn.outvars[0].aval
    mapped = len(norm.maps)
    if norm.op not in BATCH_NORMS:
        size = y.shape[axes[0]] // (norm.option("num_groups") or y.shape[axes[0]])
        return Layout(mapped, range(axes[0], axes[0] + 1), size, channels_to)
    axes = [axis for axis in axes if y.shape[axis] != 1] or axes[-1:]
    channels = range(axes[0], axes[-1] + 1) if axes else range(len(y.shape), len(y.shape))
    return Layout(mapped, channels, None, channels_to)


def parameter_axes(eqn: JaxprEqn, rank: int) -> Sequence[int]:
    """The axes of y along which a parameter of that rank lies, inside any vmap."""
    norm, axes = eqn.params["norm"], feature_axes(eqn)
    return axes if norm.op in BATCH_NORMS or rank == 1 else [len(norm.maps), *axes]
