"""Statistics over a named axis. Every collective is a psum."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_norm._region import varying
from jax_norm._region.moments import Moments, pool

# Up to this many devices, each sends its moments in a slot of its own, in one psum. That message
# grows with the devices, so beyond this two psums of constant size take its place.
_MAX_SLOTS = 16


@dataclasses.dataclass(frozen=True)
class Sync:
    """The devices, or vmap elements, that share statistics.

    It holds sizes and kinds of axes, because their names may be unbound when a backward rule runs.
    """

    names: tuple[Hashable, ...]
    groups: tuple[tuple[int, ...], ...] | None
    size: int  # Of one group.
    mapped_axes: tuple[tuple[Hashable, int], ...]  # Name and size of those that vmap bound.

    @classmethod
    def create(cls, axis_name: Any, axis_index_groups: Any) -> "Sync | None":
        names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
        if axis_name is None or not names:
            if axis_index_groups is not None:
                raise ValueError("axis_index_groups needs an axis_name")
            return None
        try:
            size = jax.lax.axis_size(names)
        except (NameError, TypeError):
            raise ValueError(
                f"axis_name must name an axis of an enclosing pmap, shard_map or vmap, "
                f"got {axis_name!r}"
            ) from None
        groups = None if axis_index_groups is None else _check_groups(axis_index_groups, size)
        mapped = tuple((n, jax.lax.axis_size(n)) for n in names if not varying.is_mesh_axis(n))
        return cls(names, groups, len(groups[0]) if groups else size, mapped)

    @property
    def is_alone(self) -> bool:
        """Whether each device has its statistics to itself."""
        return self.size == 1

    def merge(self, local: Moments) -> Moments:
        """Returns the whole group's moments. Counts may differ, and may be zero."""
        if self.size <= _MAX_SLOTS:
            slots = _in_slot(jnp.stack(local), self._place(1), self.size)
            local = Moments(*jnp.unstack(self.psum(slots), axis=1))
            count = local.count.sum(0, keepdims=True)
            weight = local.count / jnp.maximum(count, 1)
            mean, var = pool(
                local.mean, local.var, lambda *xs: [(weight * x).sum(0, keepdims=True) for x in xs]
            )
            return Moments(mean[0], var[0], count[0])

        counts = []

        def average(*arrays: jax.Array) -> list[jax.Array]:
            weighted = jnp.stack([local.count, *(local.count * array for array in arrays)])
            count, *sums = jnp.unstack(self.psum(weighted))
            counts.append(count)
            return [total / jnp.maximum(count, 1) for total in sums]

        return Moments(*pool(local.mean, local.var, average), counts[0])

    def psum(self, array: jax.Array) -> jax.Array:
        if self.groups is None:
            return jax.lax.psum(array, self.names)
        if not self.mapped_axes and not varying.axes_of(array):
            return jax.lax.psum(array, self.names, axis_index_groups=self.groups)
        # JAX has no grouped psum under vmap or check_vma, so each group sums in a slot of its own.
        group, count = self._place(0), len(self.groups)
        sums = jax.lax.psum(_in_slot(array, group, count), self.names)
        return jnp.where(_is_slot(group, count, array.ndim), sums, 0).sum(0)

    def _place(self, which: int) -> jax.Array:
        """Returns this device's group (0), or its place in that group (1)."""
        index = jax.lax.axis_index(self.names)
        if self.groups is None:
            return index
        return jnp.asarray(np.divmod(np.argsort(np.ravel(self.groups)), self.size)[which])[index]


def _is_slot(slot: jax.Array, count: int, rank: int) -> jax.Array:
    return (jnp.arange(count) == slot).reshape(count, *[1] * rank)


def _in_slot(array: jax.Array, slot: jax.Array, count: int) -> jax.Array:
    return jnp.where(_is_slot(slot, count, array.ndim), array[None], 0)


def _check_groups(groups: Any, axis_size: int) -> tuple[tuple[int, ...], ...]:
    try:
        table = np.asarray(groups)
    except ValueError:  # Ragged.
        table = np.empty(0)
    if table.ndim != 2 or table.dtype.kind not in "iu" or sorted(table.flat) != [*range(axis_size)]:
        raise ValueError(
            f"axis_index_groups must split the indices 0 to {axis_size - 1} into lists of equal "
            f"length, got {groups!r}"
        )
    return tuple(map(tuple, table.tolist()))
