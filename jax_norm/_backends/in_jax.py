"""Runs a task as plain JAX. Higher derivatives, forward mode and other platforms all come here."""

import collections
import dataclasses
import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from jax_norm._backends.task import ArrayType, RowSkeleton, Task, shape_of_x
from jax_norm._region.arrays import Arrays, Names, Shape
from jax_norm._region.evaluate import evaluate
from jax_norm._region.pool import Pool
from jax_norm._region.program import Program
from jax_norm._region.stages import evaluate_in_stages


def run_task(
    task: Task,
    operands: Arrays,
    results: Names,
    is_small: bool = False,
    reduce: Callable[[Program], Arrays] | None = None,
) -> Arrays:
    """Returns those results.

    Args:
      is_small: Whether XLA's launches cost more than its work.
      reduce: Runs a slab program whose results are reductions, if not plain JAX.
    """
    shape = shape_of_x(operands)
    program, extent = task.program_for(operands), task.skeleton.extent(shape)
    program, values = program.only(task.value_names(results)), dict(operands)
    for name in operands:
        if packing := task.packing_of(name):
            values |= packing.unpack(name, operands, shape)
    if isinstance(task.skeleton, RowSkeleton):
        computed = evaluate(
            program, values, dataclasses.replace(extent, in_one_pass=is_small), task.arithmetic
        )
    else:
        reduce = reduce or (
            lambda reductions: evaluate(reductions, values, extent, task.arithmetic)
        )
        computed = evaluate_in_stages(
            program, values, extent, Pool(task.skeleton.group), reduce, task.arithmetic
        )
    return {name: as_result(task, name, computed, shape) for name in results}


def as_result(task: Task, name: str, values: Arrays, shape: Shape) -> jax.Array:
    """Gives a result its type. A gradient is the sum of that of each row or element."""
    wanted, extent = task.type_of(name), task.skeleton.extent(shape)
    if wanted.packing:
        return wanted.packing.pack(name, values, shape).astype(wanted.dtype)
    if not task.is_backward:
        return jnp.broadcast_to(values[name], wanted.shape(shape)).astype(wanted.dtype)
    reduced = extent.axes if task.is_per_row(name, shape) else ()
    each = [1 if axis in reduced else size for axis, size in enumerate(shape)]
    return sum_to(jnp.broadcast_to(values[name], each), wanted, shape)


def sum_to(array: jax.Array, wanted: ArrayType, x_shape: Shape) -> jax.Array:
    """Sums over the axes along which the type does not vary, and casts to it."""
    axes = [i for i, size in enumerate(wanted.shape(x_shape)) if size != array.shape[i]]
    return (array.sum(axes, keepdims=True) if axes else array).astype(wanted.dtype)


def sum_all_to(arrays: Arrays, types: Mapping[str, ArrayType], x_shape: Shape) -> Arrays:
    """Applies `sum_to`. Small arrays that need the same sum are stacked, to share one launch."""
    alike = collections.defaultdict(list)
    for name, wanted in types.items():
        shape = arrays[name].shape
        is_shared = shape != wanted.shape(x_shape) and math.prod(shape) < math.prod(x_shape)
        alike[wanted, shape, is_shared or name].append(name)
    results: Arrays = {}
    for (wanted, *_), names in alike.items():
        if len(names) == 1:
            results[names[0]] = sum_to(arrays[names[0]], wanted, x_shape)
        else:
            stack = jnp.stack([arrays[name] for name in names])
            sums = sum_to(
                stack, wanted._replace(varies=(True, *wanted.varies)), (len(names), *x_shape)
            )
            results |= zip(names, jnp.unstack(sums), strict=True)
    return results
