"""Brings a call's arrays into the shapes that the kernel can take.

The kernel sums a gradient over one run of x's leading axes, its *rows*. Plain JAX adds up the rest,
which is small. It does the same for an operand that has one value a row, whose gradient the kernel
writes for every row.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_norm._codegen.row.spec import spec_of
from jax_norm._ops.region.options import Type, in_two_runs, sum_to
from jax_norm._ops.region.row.options import RowOptions
from jax_norm._primitive.kernel import Arrays, Call, Run
from jax_norm._region.program import Span

TARGET = "jax_norm_row_region"

# An operand is worth a table in shared memory if it is the same in so many adjacent rows.
_ROWS_FOR_A_TABLE = 64

Shape = tuple[int, ...]


def arrange(run: Run, call: Call, operands: Arrays) -> Arrays | None:
    options: Any = call.options
    first, x = next(iter(operands.items()))
    program = options.program_for(operands).only(call.results)
    types = {name: own for name, own in options.types if name in call.results}
    arrays = {first: x} | {name: operands[name] for name in program.operands}
    for name, number in program.operands.items():
        if program.nodes[number].span == Span.ROW:
            arrays[name] = arrays[name].astype(jnp.float32)

    sums = [own.shape(x.shape) for own in types.values() if _is_shared(own.shape(x.shape), x.shape)]
    shared = [array.shape for array in arrays.values() if _is_shared(array.shape, x.shape)]
    rows = _choose_rows(x.shape, sums, shared)
    arrays = {name: in_two_runs(array, x.shape, x.ndim - 1) for name, array in arrays.items()}
    results = _run(run, dataclasses.replace(options, program=program), arrays, types, rows)
    return results and {name: sum_to(results[name], types[name], x.shape) for name in types}


def _run(
    run: Run, options: RowOptions, operands: Arrays, types: dict[str, Type], rows: range
) -> Arrays | None:
    """The results vary along all leading axes, except that sums do not along the rows."""
    shape = next(iter(operands.values())).shape
    written: dict[str, Type] = {}
    for name, own in types.items():
        is_sum = _is_shared(own.shape(shape), shape)
        varies = [not (is_sum and axis in rows) for axis in range(-len(shape), -1)]
        written[name] = Type(own.dtype, (*varies, own.varies[-1]))
        if written[name].shape(shape) != own.shape(shape) or own.shape(shape)[-1] != shape[-1]:
            written[name] = written[name]._replace(dtype=np.dtype(np.float32))

    names = sorted(written, key=lambda name: _is_shared(written[name].shape(shape), shape))
    results = {n: jax.ShapeDtypeStruct(written[n].shape(shape), written[n].dtype) for n in names}
    if not spec_of(options.program, operands, results, rows).fits():
        return None
    options = dataclasses.replace(options, types=tuple(written.items()), rows=rows)
    return run(TARGET, operands, tuple(names), options)


def _is_shared(shape: Shape, x_shape: Shape) -> bool:
    """Whether an array has x's width, and is smaller than x."""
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
