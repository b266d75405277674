"""The marker: one equation that holds a region, until that is differentiated, lowered or run.

While `fuse` or `accelerate` traces, each public norm leaves a marker, which the rewriter edits.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend.core
import numpy as np
from jax.core import ShapedArray
from jax.interpreters import batching, mlir
from jax.interpreters import partial_eval as pe

from jax_norm._backends.choose import assign
from jax_norm._cost.decision import Occasion
from jax_norm._cost.regions import count_mapped, decided, with_obstacles
from jax_norm._primitive import composite, debugging, upcoming
from jax_norm._primitive.primitive import drop_unused
from jax_norm._primitive.run import run_region, sync_of
from jax_norm._region.geometry import Channels
from jax_norm._region.moves import part_names
from jax_norm._region.region import Region

# The frameworks whose `accelerate` is tracing, with None for `fuse` itself. Norms leave markers
# unless it is empty. It is part of jit's cache key, so a function that was traced without markers
# is traced again.
marking_for = jax.make_user_context(default_value=frozenset())


def marking(framework: str | None = None) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which norms leave markers."""
    return marking_for(marking_for.value | {framework})


def call_or_mark(region: Region, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Returns the results of a norm that has just been called."""
    x = arrays[0]
    region = with_obstacles(region, jax.typeof(x), jax.sharding.get_abstract_mesh())
    if marking_for.value:
        return primitive.bind(*arrays, region=region)
    region, sync = decided(region, _dtypes(arrays), Occasion.CALL, count_mapped(x)), sync_of(region)
    # Over an axis of vmap, it waits for that vmap even outside `fuse`. Otherwise JAX could trace
    # the collectives in its derivative rule after the vmap has returned, when the axis has no name.
    if sync and sync.mapped_axes and not region.reason and not debugging.is_under_float_checks():
        return primitive.bind(*arrays, region=region)
    return expand(*arrays, region=region)


def region_of(eqn: jax.extend.core.JaxprEqn) -> Region | None:
    """Returns the equation's region, or None if it is no marker.

    One that is final counts as none.
    """
    is_open = eqn.primitive is primitive and not eqn.params["region"].is_final
    return eqn.params["region"] if is_open else None


def expand(*arrays: jax.Array, region: Region) -> list[jax.Array]:
    """Makes the call that a marker stands for."""
    region = decided(region, _dtypes(arrays), Occasion.UNSEEN)
    return run_region(region, dict(zip(region.array_names, arrays, strict=True)))


def trace_what_is_used(region: Region, arrays: Sequence[Any]) -> tuple[Any, Any]:
    """Returns the jaxpr that a marker stands for, and its constants."""
    closed = jax.make_jaxpr(functools.partial(expand, region=region))(*arrays)
    return pe.dce_jaxpr(closed.jaxpr, True, instantiate=True)[0], closed.consts


def _expand_what_is_used(*arrays: jax.Array, region: Region) -> list[jax.Array]:
    return jax.core.eval_jaxpr(*trace_what_is_used(region, arrays), *arrays)


def _dtypes(arrays: Sequence[Any]) -> tuple[np.dtype, ...]:
    return tuple(array.dtype for array in arrays)


def _is_generated(region: Region, arrays: Sequence[Any]) -> bool:
    return not region.reason and assign(region, _dtypes(arrays)).backend.is_generated


def _queue_for_compilation(region: Region, types: tuple[ShapedArray, ...]) -> None:
    if not region.axis_names and _is_generated(region, types):  # Later, that axis is unbound.
        upcoming.note(_note_kernels, region, tuple((t.shape, t.dtype) for t in types))


def _note_kernels(_: Any, region: Region, types: tuple[Any, ...]) -> None:
    """Removes the dead code of the marker's call, which notes the kernel in it."""
    trace_what_is_used(region, [jax.ShapeDtypeStruct(*pair) for pair in types])


def _batch(axis: Any, arrays: Sequence[jax.Array], dims: Sequence[Any], *, region: Region) -> Any:
    """Gives the region one more first axis, and keeps the marker."""
    is_synced = axis.name in region.axis_names
    if not is_synced and all(dim is None for dim in dims):
        return primitive.bind(*arrays, region=region), [None] * len(region.results)
    names, mesh_axes = region.array_names, axis.explicit_mesh_axis
    mapped = {"x", *(name for name, dim in zip(names, dims, strict=True) if dim is not None)}
    mapped.update(part_names(dict(region.moves), dict(region.moves)))
    arrays = [
        batching.bdim_at_front(array, dim, axis.size, mesh_axes) if name in mapped else array
        for name, array, dim in zip(names, arrays, dims, strict=True)
    ]
    if is_synced:
        return _batch_over_synced_axis(axis, arrays, mapped, region)
    longer = region.with_first_axis(
        region.geometry.with_mapped_axis(), axis.size, mapped, mesh_axes
    )
    return primitive.bind(*arrays, region=longer), [0] * len(region.results)


def _batch_over_synced_axis(
    axis: Any, arrays: Sequence[jax.Array], mapped: set[str], region: Region
) -> Any:
    """Treats vmap's axis as one more to reduce where it can, and otherwise runs the collectives."""
    geometry = region.geometry
    assert isinstance(geometry, Channels)
    has_groups = geometry.axis_index_groups is not None
    out = [None if result.is_moment and not has_groups else 0 for result in region.results]
    if not (has_groups or geometry.mapped or region.reason):
        others = tuple(name for name in geometry.axis_names if name != axis.name)
        geometry = dataclasses.replace(geometry.with_reduced_axis(), axis_names=others)
        whole = region.with_first_axis(geometry, axis.size, mapped, axis.explicit_mesh_axis)
        if _is_generated(region, arrays) or not _is_generated(whole, arrays):
            return primitive.bind(*arrays, region=whole), out
    dims = tuple(0 if name in mapped else None for name in region.array_names)
    run = functools.partial(expand, region=region)
    return jax.vmap(run, dims, out, axis.name, axis.size)(*arrays), out


class _Marker(jax.extend.core.Primitive):
    def bind(self, *args: Any, **params: Any) -> Any:
        debugging.warn_if_hidden_from_checkify()
        return super().bind(*args, **params)


primitive = _Marker("jax_norm")
composite.define_as(primitive, expand)
primitive.def_impl(expand)
batching.fancy_primitive_batchers[primitive] = _batch
pe.dce_rules[primitive] = functools.partial(drop_unused, "region", _queue_for_compilation)
mlir.register_lowering(primitive, mlir.lower_fun(_expand_what_is_used, multiple_results=True))
