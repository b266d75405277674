"""Turns a sharding that XLA chose into a mesh and its axes' names.

The program's own mesh will not do. After a reshape, one part of a mesh axis may split one axis of
an array, and the rest another.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_norm._region.arrays import Names


class Tiling(NamedTuple):
    mesh: Mesh
    axis_names: tuple[Names, ...]  # For each axis of the array, the mesh axes that split it.

    def sharding(self, spec: Any) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(*spec))


def placeholders(count: int) -> tuple[Any, ...]:
    """Returns stand-ins for so many devices, which may not exist on this machine."""
    return (jax.devices()[0],) * count


def replicated(devices: int, rank: int) -> Tiling:
    return Tiling(Mesh(np.array(placeholders(devices)), ("all",)), ((),) * rank)


def shard_shape(array: jax.ShapeDtypeStruct, devices: int) -> tuple[int, ...]:
    """Returns the shape of a device's shard. XLA pads uneven ones."""
    pairs = zip(array.shape, _tiles(array, devices).shape, strict=False)
    return tuple(-(-size // count) for size, count in pairs)


def tiling_of(array: jax.ShapeDtypeStruct, devices: int) -> Tiling | None:
    """Returns the tiling, or None if shards are uneven or no mesh has the devices in that order."""
    tiles = _tiles(array, devices)
    if any(size % count for size, count in zip(array.shape, tiles.shape, strict=False)):
        return None
    # Along one mesh axis, the devices' numbers grow in equal steps.
    runs = []  # Each mesh axis's step, its size, and the axis that it splits, from the last.
    for axis in reversed(range(tiles.ndim)):
        numbers = np.moveaxis(tiles, axis, -1).ravel()[: tiles.shape[axis]]
        while len(numbers) > 1:
            step = numbers[1] - numbers[0]
            size = int(np.cumprod(numbers == numbers[0] + step * np.arange(len(numbers))).sum())
            runs.append((step, size, axis))
            numbers = numbers[::size]
    in_mesh, in_tiles = sorted(runs, reverse=True), runs[::-1]
    sizes = [size for _, size, _ in in_mesh]
    if np.prod(sizes) != tiles.size:
        return None
    order = np.arange(tiles.size).reshape(sizes).transpose([*map(in_mesh.index, in_tiles)])
    if not np.array_equal(order.ravel(), tiles.ravel()):
        return None
    names = {run: f"jax_norm{index}" for index, run in enumerate(in_mesh)}
    mesh = Mesh(np.reshape(placeholders(tiles.size), sizes), tuple(names.values()))
    axes = (tuple(names[run] for run in in_tiles if run[2] == axis) for axis in range(array.ndim))
    return Tiling(mesh, tuple(axes))


def _tiles(array: jax.ShapeDtypeStruct, devices: int) -> np.ndarray:
    """Returns the devices' numbers, along the array's axes and a last one for equal shards."""
    sharding = array.sharding._to_xla_hlo_sharding(array.ndim)
    if sharding.is_replicated() or not sharding.is_tiled():
        return np.arange(devices).reshape(*[1] * array.ndim, -1)
    counts = sharding.tile_assignment_dimensions()[: array.ndim]
    return np.reshape(sharding.tile_assignment_devices(), (*counts, -1))
