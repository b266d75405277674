"""Arrays that are sharded over Explicit mesh axes."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence

import jax
from jax.core import ShapedArray
from jax.sharding import NamedSharding, PartitionSpec

from jax_norm._region.arrays import Arrays


def spec_of(x: jax.Array) -> tuple[Hashable, ...]:
    """Returns the Explicit mesh axes that split each of x's axes."""
    spec = tuple(jax.typeof(x).sharding.spec)
    return (*spec, *[None] * (x.ndim - len(spec)))


def count_devices(x: ShapedArray) -> int:
    """Returns the number of devices over which XLA may split x, as far as its type tells."""
    mesh = x.sharding.mesh
    return math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes)


def beside(x: jax.Array, array: jax.Array) -> jax.Array:
    """Reshards an array that broadcasts to x, such as an FSDP parameter, so that it agrees."""
    if not any(jax.typeof(array).sharding.spec):
        return array
    axes = itertools.zip_longest(array.shape, jax.typeof(x).sharding.spec)
    spec = PartitionSpec(*(None if size == 1 else names for size, names in axes))
    return jax.reshard(array, NamedSharding(jax.typeof(array).sharding.mesh, spec))


def with_auto_axes(
    run: Callable[[Arrays], list[jax.Array]], arrays: Arrays, specs: Sequence[tuple[Hashable, ...]]
) -> list[jax.Array]:
    """Leaves Explicit axes to XLA meanwhile, so that both kinds take one path to the kernels."""
    shardings = [jax.typeof(array).sharding for array in arrays.values()]
    meshes = [sharding.mesh for sharding in shardings if any(sharding.spec)]
    if not meshes or meshes[0].manual_axes:
        return run(arrays)
    out = [NamedSharding(meshes[0], PartitionSpec(*spec)) for spec in specs]
    return jax.sharding.auto_axes(run, axes=meshes[0].explicit_axes, out_sharding=out)(arrays)
