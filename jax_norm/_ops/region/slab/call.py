"""The function that the marker of a slab region stands for."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_norm._ops import marker
from jax_norm._ops.batch.mapped_axis import bind_axis
from jax_norm._ops.broadcasting import fill
from jax_norm._ops.marker import Norm, Op
from jax_norm._ops.region.call import Operand, Region, place
from jax_norm._ops.region.slab.passes import run_region
from jax_norm._ops.sync import Sync
from jax_norm._primitive import sharding
from jax_norm._primitive.kernel import Arrays

COUNT = "count"  # The name of an unmasked batch norm's count, which is no result of its program.


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where a norm's axes lie in its y.

    Attributes:
      mapped: The number of leading axes that come from `vmap`.
      channels: The axes of the channels.
      group: The channels that share statistics in each sample, or None for batch norm.
      channels_to: -1 or 1, if transposes around the call put the channels on that axis.
    """

    mapped: int
    channels: range
    group: int | None
    channels_to: int | None = None

    def collapse(self, array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Gives an array that broadcasts to y the axes (..., batch, outer, channels, inner)."""
        order = self._order(len(shape))
        array, shape = array.transpose(order), tuple(shape[axis] for axis in order)
        start = order.index(self.channels[0]) if self.channels else self.channels.start
        has_batch = self.mapped < (start if self.group is None else min(start, self.channels.start))
        edges = [
            *range(self.mapped + 1),
            self.mapped + has_batch,
            start,
            start + len(self.channels),
            len(shape),
        ]
        runs = [slice(*pair) for pair in itertools.pairwise(edges)]
        parts = [
            shape[run] if math.prod(array.shape[run]) != 1 else array.shape[run] for run in runs
        ]
        return fill(array, sum(parts, ())).reshape([*map(math.prod, parts)])

    def restore(self, array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """The inverse of `collapse`, for an array of y's size."""
        order = self._order(len(shape))
        return array.reshape([shape[axis] for axis in order]).transpose(
            [*map(order.index, range(len(shape)))]
        )

    def _order(self, rank: int) -> list[int]:
        order = [*range(rank)]
        if self.channels_to:
            order.insert(
                rank if self.channels_to == -1 else self.mapped + 1, order.pop(self.channels[0])
            )
        return order


def _run(
    *, region: Region, layout: Layout, axis_name: Any, axis_index_groups: Any, **arrays: jax.Array
) -> list[jax.Array]:
    inputs = {name: place(arrays[name], own) for name, own in region.operands}
    sync = Sync.create(axis_name, axis_index_groups)
    values = sharding.with_auto_axes(
        functools.partial(_run_collapsed, region, layout, sync), inputs
    )
    return [values[result.name].reshape(result.shape) for result in region.results]


def _run_collapsed(region: Region, layout: Layout, sync: Sync | None, inputs: Arrays) -> Arrays:
    shape = inputs["x"].shape
    inputs = {name: layout.collapse(array, shape) for name, array in inputs.items()}
    x, values = inputs["x"], run_region(inputs, region.description, layout.group, sync)
    *mapped, batch, outer, channels, inner = x.shape
    count = batch * outer * inner * (sync.size if sync else 1.0)
    return {COUNT: jnp.full((*mapped, channels), count, jnp.float32)} | {
        name: layout.restore(array, shape) if array.shape == x.shape else array
        for name, array in values.items()
    }


def _share_statistics(
    norm: Norm, mapped: frozenset[str], axis: Any, arrays: list[jax.Array]
) -> Any:
    """Where it can, this treats vmap's axis as one more axis to reduce, and keeps the marker."""
    region, layout = norm.option("region"), norm.option("layout")
    if norm.maps or layout.mapped or "x" not in mapped or norm.option("axis_index_groups"):
        return bind_axis(norm, mapped, axis, arrays)

    def longer(name: str, own: Operand) -> Operand:
        size = axis.size if name in mapped else 1
        return Operand((size, *own.view), (size, *own.filled), (size, *own.shape))

    whole = norm.with_options(
        region=dataclasses.replace(
            region,
            operands=tuple((name, longer(name, own)) for name, own in region.operands),
            results=tuple(
                r if r.is_moment else r._replace(shape=(axis.size, *r.shape))
                for r in region.results
            ),
        ),
        layout=dataclasses.replace(
            layout, channels=range(layout.channels.start + 1, layout.channels.stop + 1)
        ),
        axis_name=tuple(name for name in norm.axis_names if name != axis.name),
    )
    dims = [None if region.results[index].is_moment else 0 for index in norm.results]
    return marker.primitive.bind(*arrays, norm=whole), dims


OP = Op(_run, "region", over_own_axis=_share_statistics, is_generated=True)
