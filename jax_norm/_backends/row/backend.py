"""The back end that generates a row kernel for any region."""

import dataclasses
import math
from collections.abc import Mapping

import jax
import numpy as np

from jax_norm._backends.backend import (
    Backend,
    CustomCall,
    Directions,
    Launch,
    Request,
    bytes_per_element,
)
from jax_norm._backends.codegen import attributes
from jax_norm._backends.row.arrange import arrange
from jax_norm._backends.row.limits import exceeded_width, sums_written_last
from jax_norm._backends.row.printer import source_of
from jax_norm._backends.row.spec import spec_of
from jax_norm._backends.task import ArrayType, RowSkeleton, Shaped, Task, shape_of_x
from jax_norm._region.arrays import Arrays, Names
from jax_norm._region.backward import Saved, backward, gradient_name
from jax_norm._region.masked_rows import with_sums
from jax_norm._region.moves import Move
from jax_norm._region.program import Program, Span
from jax_norm._region.reductions import REDUCTIONS
from jax_norm._region.saving import differentiate
from jax_norm._region.separate import hoist_sums
from jax_norm._region.softmax import with_fast_exponentials
from jax_norm._runtime import extension

# The kernel divides a row's index in 31 bits, and the planner counts up to four phases for each.
_MAX_ROWS = 2**29 - 1


@dataclasses.dataclass(frozen=True)
class GeneratedRows(Backend):
    is_generated = True

    def directions(self, request: Request) -> Directions:
        """Keeps the statistics, and whichever is smaller: the region's inputs or the norms'."""
        computation = request.computation.rewritten(with_sums)
        program, leading = computation.program, request.types["x"].varies[:-1]
        inputs = {n: d for n, d in computation.inputs_of_norms if program.nodes[n].op != "operand"}
        wholes = {n: d for n, d in computation.dtypes if not _is_per_row(program, n)}
        sizes = bytes_per_element(request.types) | {n: d.itemsize for n, d in wholes.items()}
        if all(size < 4 for size in sizes.values()):
            program = with_fast_exponentials(program)
        forward, reverse, saved = (not wholes and _as_a_loss(program, request)) or differentiate(
            program, request.given, request.wanted, sizes, inputs
        )
        dtypes = {name: inputs.get(n, computation.arithmetic) for name, n in saved} | wholes
        types = {
            name: ArrayType(computation.arithmetic, (*leading, False))
            if _is_per_row(forward, name)
            else ArrayType(dtypes[name], (*leading, True))
            for name, _ in forward.results
        }
        return Directions(forward, reverse, types, frozenset(reverse.operands))

    def exceeded_limit(self, task: Task, operands: Mapping[str, Shaped]) -> str | None:
        *rows, width = shape_of_x(operands)
        too_many = f"x with more than {_MAX_ROWS} rows" if math.prod(rows) > _MAX_ROWS else None
        return exceeded_width(width, task.real_words) or too_many

    def xla_launches(self, task: Task, results: Names) -> int | None:
        nodes = dict(task.program.results)
        keeps = any(
            task.program.nodes[nodes[name]].op in ("row_sum", "variance") for name in results
        )
        return None if task.is_backward or keeps else 2

    def arrange(
        self, task: Task, operands: Arrays, results: Names, launch: Launch
    ) -> Arrays | None:
        return arrange(task, operands, results, launch)

    def moves_taken(
        self, task: Task, operands: Mapping[str, Shaped], results: Names
    ) -> tuple[tuple[str, Move], ...]:
        shape, types = shape_of_x(operands), map(task.type_of, results)
        written = (jax.ShapeDtypeStruct(t.shape(shape), t.dtype) for t in types)
        spec = spec_of(task, operands, dict(zip(results, written, strict=True)))
        return task.moves if spec.tile else super().moves_taken(task, operands, results)

    def custom_call(
        self,
        task: Task,
        operands: Mapping[str, Shaped],
        results: Mapping[str, Shaped],
        target: extension.Target,
    ) -> CustomCall:
        assert isinstance(task.skeleton, RowSkeleton) and task.skeleton.rows is not None
        rows, shape, native = task.skeleton.rows, shape_of_x(operands), extension.require().row
        compiled = attributes.start(source_of(spec_of(task, operands, results)), target)
        runs = shape[: rows.start], shape[rows.start : rows.stop], shape[rows.stop : -1]
        sums = sum(t.varies[-1] and not all(t.varies) for _, t in task.types)
        reductions = 0 if task.skeleton.pieces else len(task.program.nodes_with_op(*REDUCTIONS))
        sizes = native.Shape(*map(math.prod, runs), shape[-1] * task.real_words)
        return CustomCall(
            "jax_norm_row_region",
            task.buffer_names(operands),
            task.buffer_names(results),
            {},
            lambda: (
                {"rows_start": np.int32(rows.start), "rows_end": np.int32(rows.stop)} | compiled()
            ),
            native.workspace_bytes(sizes, sums, reductions, task.real_words),
            sums_written_last(shape, results, task.real_words),
        )


def _is_per_row(program: Program, result: str) -> bool:
    return program.nodes[dict(program.results)[result]].span <= Span.ROW


def _as_a_loss(program: Program, request: Request) -> tuple[Program, Program, Saved] | None:
    """Differentiates a program with one value a row so that forward makes all sums, if it can."""
    whole = backward(program, request.given, request.wanted, ())
    pair = request.given and hoist_sums(program, whole, tuple(map(gradient_name, request.given)))
    return (*pair, ()) if pair else None
