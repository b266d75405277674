"""Runs a task on one device's shard, with the collectives that make its results those of the whole.

An array is split as x is, along each axis but its last that has x's size there.
"""

import functools

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jax_norm._backends.packing import DenseBits, Pooled
from jax_norm._backends.task import RowSkeleton, Task, shape_of_x
from jax_norm._primitive.call import Bind, Call
from jax_norm._primitive.split import run_split
from jax_norm._region import pool
from jax_norm._region.arrays import Arrays, Names, Shape
from jax_norm._region.moments import Moments
from jax_norm._region.program import Program, numbered
from jax_norm._region.stages import MOMENT_OPS

# For each axis of an array, the mesh axes that split it.
MeshAxes = tuple[Names, ...]


def takes(call: Call, shape: Shape, shard: Shape) -> bool:
    """Returns whether the kernel can run on such a shard of x. It needs whole rows or channels.

    Pooling also needs whole images.
    """
    whole_axes = 1 if isinstance(call.task.skeleton, RowSkeleton) else 2
    packings = [call.task.packing_of(name) for name in call.operands + call.results]
    whole_axes += any(isinstance(packing, Pooled) for packing in packings)
    has_whole_bits = all(p.can_split(shape, shard) for p in packings if isinstance(p, DenseBits))
    return shard[-whole_axes:] == shape[-whole_axes:] and has_whole_bits


def spec_of(task: Task, name: str, shape: Shape, x_shape: Shape, x_spec: MeshAxes) -> MeshAxes:
    sizes = zip(x_spec, x_shape, shape[:-1], strict=False)
    leading = tuple(names if size == x_size else () for names, x_size, size in sizes)
    if isinstance(task.packing_of(name), DenseBits):
        return (*leading, x_spec[-4] + x_spec[-3])
    return (*leading, ())


def run(
    bind: Bind, call: Call, operands: Arrays, x_spec: MeshAxes, specs: dict[str, MeshAxes]
) -> Arrays:
    """Returns the shards of the call's results, which `specs` describes. Sums are not rounded."""
    task, shape = call.task, shape_of_x(operands)
    positions = sum((x_spec[axis] for axis in task.skeleton.extent(shape).axes), ())
    is_split = bool(positions) and task.slabs.measures
    # The mesh axes over which each result is still to be summed, which comes before its rounding.
    partial: dict[str, Names] = {}
    for name, spec in specs.items():
        merged = positions if is_split and task.is_per_row(name, shape) else ()
        if axes := tuple(a for a in sum(x_spec, ()) if a not in sum(spec, merged)):
            partial[name] = axes
    task = task.with_types({n: task.type_of(n)._replace(dtype=task.arithmetic) for n in partial})

    def run_task(task: Task, fixed: Arrays, linear: Arrays, results: Names) -> Arrays:
        return bind(Call(task, (), results, call.demands_kernel), fixed | linear)

    if is_split and task.program.nodes_with_op("row_sum", *MOMENT_OPS):
        merge, parts = functools.partial(_merge, positions), jax.lax.axis_size(positions)
        local = pool.Pool(task.slabs.group)
        results = run_split(run_task, local, task, operands, {}, call.results, merge, parts)
    else:
        results = run_task(task, operands, {}, call.results)
    for axes in dict.fromkeys(partial.values()):
        results |= _sum_together({n: results[n] for n, a in partial.items() if a == axes}, axes)
    return results


def _merge(axis_names: Names, reductions: Program, results: Arrays) -> Arrays:
    """Turns the results of a program of reductions into those of all devices together."""
    ops = {name: reductions.nodes[number].op for name, number in reductions.results}
    if "row_sum" in ops.values():
        return _sum_together(results, axis_names)

    def add_up(*arrays: jax.Array) -> list[jax.Array]:
        return [*_sum_together(numbered(arrays), axis_names).values()]

    by_op = {op: results[name] for name, op in ops.items()}
    unused = jnp.zeros_like(next(iter(by_op.values())))
    local = Moments(*(by_op.get(op, unused) for op in MOMENT_OPS))
    whole = pool.merge(local, add_up, None if "count" in by_op else jax.lax.axis_size(axis_names))
    return {name: whole[MOMENT_OPS.index(op)] for name, op in ops.items()}


def _sum_together(arrays: Arrays, axis_names: Names) -> Arrays:
    """Adds arrays up over devices, in one collective."""
    flat, unravel = ravel_pytree(arrays)
    return unravel(jax.lax.psum(flat, axis_names))
