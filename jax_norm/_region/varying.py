"""The mesh axes over which shard_map knows that an array varies."""

from collections.abc import Hashable, Iterable, Mapping

import jax


def axes_of(array: jax.Array) -> frozenset[Hashable]:
    """Returns those axes. There are none outside shard_map, or with `check_vma=False`."""
    return frozenset(jax.typeof(array).manual_axis_type.varying)


def is_mesh_axis(name: Hashable) -> bool:
    """Returns whether pmap or shard_map bound this name, rather than vmap."""
    return name in jax.sharding.get_abstract_mesh().manual_axes


def unify(arrays: Mapping[str, jax.Array], also: Iterable[Hashable] = ()) -> dict[str, jax.Array]:
    """Makes every array vary over each axis that any does, and over the mesh axes in `also`."""
    axes = frozenset(filter(is_mesh_axis, also)).union(*map(axes_of, arrays.values()))
    return {
        name: jax.lax.pcast(array, tuple(sorted(axes - axes_of(array), key=str)), to="varying")
        for name, array in arrays.items()
    }
