"""Brings a call's arrays into the shapes that the kernel can take.

The kernel sums a gradient over one run of x's leading axes, its *rows*. Plain JAX adds up the rest,
which is small. It does the same for an operand that has one value a row, whose gradient the kernel
writes for every row. A wide row that gives only totals, as in cross-entropy, is reduced in pieces,
and plain JAX merges those.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from jax_norm._backends.backend import Launch
from jax_norm._backends.codegen.broadcasts import in_two_runs
from jax_norm._backends.in_jax import as_result, sum_to
from jax_norm._backends.packing import Pieces
from jax_norm._backends.row.spec import ONE_BLOCK_WIDTH, spec_of
from jax_norm._backends.task import ArrayType, RowSkeleton, Task, shape_of_x
from jax_norm._region.arrays import FLOAT64, Arrays, Names, Shape
from jax_norm._region.dropout import SEED_DTYPE
from jax_norm._region.evaluate import evaluate
from jax_norm._region.program import Program, Span
from jax_norm._region.separate import into_pieces

# An operand is worth a table in shared memory if it is the same in so many adjacent rows.
_ROWS_FOR_A_TABLE = 64


def arrange(task: Task, operands: Arrays, results: Names, launch: Launch) -> Arrays | None:
    first, x = next(iter(operands.items()))
    program, shape = task.program_for(operands).only(results), x.shape
    types = {name: task.type_of(name) for name in results}
    arrays = {first: x} | {name: operands[name] for name in program.operands}
    for name, number in program.operands.items():
        arrays[name] = _as_read(task, arrays[name], program.nodes[number].span, shape)

    is_reduced = all(task.is_per_row(name, shape) for name in results)
    if (
        is_reduced
        and shape[-1] * task.real_words > ONE_BLOCK_WIDTH
        and (halves := into_pieces(program))
    ):
        values = _in_pieces(task, *halves, arrays, launch)
        return values and {name: as_result(task, name, values, shape) for name in results}
    return _launch(task, program, arrays, types, launch)


def _as_read(task: Task, array: jax.Array, span: Span, shape: Shape) -> jax.Array:
    """Returns an operand in a dtype that the kernel can read in its place."""
    if array.dtype == SEED_DTYPE:
        return array
    is_double = task.arithmetic == FLOAT64
    if span == Span.ROW or (is_double and array.shape != shape and array.dtype != bool):
        return array.astype(task.arithmetic)
    # A vector of two doubles would have two bytes of a mask, and no copy is so small.
    return array.astype(jnp.bfloat16) if is_double and array.dtype == bool else array


def _in_pieces(
    task: Task, of_pieces: Program, merge: Program, arrays: Arrays, launch: Launch
) -> Arrays | None:
    first, x = next(iter(arrays.items()))
    written = ArrayType(task.arithmetic, (*[True] * (x.ndim - 1), False), Pieces(task.real_words))
    operands = {first: x} | {name: arrays[name] for name in of_pieces.operands}
    totals = _launch(task, of_pieces, operands, {n: written for n, _ in of_pieces.results}, launch)
    extent = RowSkeleton().extent(written.shape(x.shape))
    return totals and evaluate(merge, arrays | totals, extent, task.arithmetic)


def _launch(
    task: Task, program: Program, arrays: Arrays, types: Mapping[str, ArrayType], launch: Launch
) -> Arrays | None:
    shape = shape_of_x(arrays)
    pieces = Pieces(task.real_words) if any(t.packing for t in types.values()) else None
    sums = [t.shape(shape) for t in types.values() if _is_shared(t.shape(shape), shape)]
    shared = [array.shape for array in arrays.values() if _is_shared(array.shape, shape)]
    rows = _choose_rows(shape, sums, shared)
    arrays = {name: in_two_runs(array, shape, len(shape) - 1) for name, array in arrays.items()}
    written = {name: _as_written(task, wanted, shape, rows) for name, wanted in types.items()}
    names = sorted(written, key=lambda name: _is_shared(written[name].shape(shape), shape))
    shapes = {n: jax.ShapeDtypeStruct(written[n].shape(shape), written[n].dtype) for n in names}
    arranged = dataclasses.replace(
        task, skeleton=RowSkeleton(rows, pieces), program=program, types=tuple(written.items())
    )
    if not spec_of(arranged, arrays, shapes).fits():
        return None
    values = launch(arranged, arrays, tuple(names))
    return {name: sum_to(values[name], wanted, shape) for name, wanted in types.items()}


def _as_written(task: Task, wanted: ArrayType, shape: Shape, rows: range) -> ArrayType:
    """Returns the kernel's type for a result. It varies along all leading axes but a sum's rows."""
    is_sum = _is_shared(wanted.shape(shape), shape)
    varies = [not (is_sum and axis in rows) for axis in range(-len(shape), -1)]
    written = wanted._replace(varies=(*varies, wanted.varies[-1]))
    is_final = written.shape(shape) == wanted.shape(shape) and wanted.shape(shape)[-1] == shape[-1]
    is_final &= not (is_sum and task.arithmetic == FLOAT64)
    return written if is_final else written._replace(dtype=task.arithmetic)


def _is_shared(shape: Shape, x_shape: Shape) -> bool:
    """Returns whether an array has x's width, and is smaller than x."""
    return shape[-1] == x_shape[-1] and shape != x_shape


def _choose_rows(x_shape: Shape, sums: Sequence[Shape], shared: Sequence[Shape]) -> range:
    def size(run: range) -> int:
        return math.prod(x_shape[axis] for axis in run)

    def longest(shapes: Sequence[Shape], ends: Sequence[int]) -> range:
        runs = (range(start, end) for end in ends for start in range(-len(x_shape), end + 1))
        return max((r for r in runs if all(s[axis] == 1 for s in shapes for axis in r)), key=size)

    if sums:
        return longest(sums, range(-1, -len(x_shape) - 1, -1))
    rows = longest(shared, [-1])
    return rows if size(rows) >= _ROWS_FOR_A_TABLE else range(-len(x_shape), -1)
