"""The built kernels of layer and RMS norm. src/host/row_norm/handlers.cc has their handlers."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_norm._backends.backend import Assignment, Backend, CustomCall, Directions, Launch, Request
from jax_norm._backends.built.reading import Reading
from jax_norm._backends.built.row_layout import Layout
from jax_norm._backends.in_jax import run_task, sum_to
from jax_norm._backends.packing import Stack
from jax_norm._backends.row.limits import exceeded_width, sums_written_last
from jax_norm._backends.task import ArrayType, Shaped, Task, shape_of_x
from jax_norm._region.arrays import FLOAT32, Arrays, Names, Shape, fill
from jax_norm._region.backward import backward
from jax_norm._region.dropout import SEED_DTYPE, SEEDS
from jax_norm._region.formula import Formula, computation_of, program_with_all_values
from jax_norm._region.program import Span
from jax_norm._region.region import Region
from jax_norm._runtime import extension

_PARAMETERS = ("scale", "bias", "parallel_scale", "parallel_bias", "layer_scale", "pre_bias")
_PER_ROW = ("row_scale", *SEEDS)
_ROLES = ("x", "parallel_x", "residual", *_PARAMETERS, *_PER_ROW)

_TABLES = (*_PARAMETERS, *(f"d{name}" for name in _PARAMETERS))

_STATS = "stats"  # What forward keeps of each row: its inverse deviation, and any mean.
_TOTAL_GRADIENT = "total_gradient"


def take(region: Region, reading: Reading) -> Assignment | None:
    """Returns the region's assignment to these kernels, or None if they lack a part of it."""
    if not {*reading.roles} <= {*_ROLES} or {"mean", "var"} & {*reading.results.values()}:
        return None
    spans = tuple((role, Span.ROW if role in _PER_ROW else Span.ELEMENT) for role in reading.roles)
    x_dtype, results = reading.sources["x"].dtype, tuple(reading.results.values())
    computation = computation_of(reading.formula, spans, results, x_dtype)
    is_x = "total" not in results and not reading.formula.rounding
    is_x &= {*reading.roles} <= {"x", "scale", "bias", "parallel_scale", "parallel_bias"}
    backend = BuiltRows(
        reading.formula, spans, x_dtype if is_x else reading.formula.rounding or FLOAT32
    )
    return Assignment(backend, computation, functools.partial(_inputs, reading), reading.results)


def _inputs(reading: Reading, inputs: Arrays) -> Arrays:
    arrays, width = reading.arrays(inputs), inputs["x"].shape[-1]
    for name in _PARAMETERS:
        if name in arrays:
            arrays[name] = fill(arrays[name], (*arrays[name].shape[:-1], width))
    return arrays


@dataclasses.dataclass(frozen=True)
class BuiltRows(Backend):
    formula: Formula
    spans: tuple[tuple[str, Span], ...]  # By role.
    total_dtype: np.dtype

    def directions(self, request: Request) -> Directions:
        """Keeps the total and each row's statistics. On the JAX path, backward measures again."""
        program = program_with_all_values(self.formula, dict(self.spans))
        total, whole = dict(program.results)["total"], request.types["x"].varies
        types = {name: ArrayType(dtype, whole) for name, dtype in request.computation.dtypes}
        saved = () if program.nodes[total].op == "operand" else (("total", total),)
        watched = ((_TOTAL_GRADIENT, total),)
        gradients = backward(program, request.given, request.wanted, saved, watched)
        if request.wanted:
            stats = Stack(("inverse_std", "mean") if self.formula.centered else ("inverse_std",))
            types |= {name: ArrayType(self.total_dtype, whole) for name, _ in saved}
            types[_STATS] = ArrayType(FLOAT32, (*whole[:-1], False), stats)
        kept = {*gradients.operands, *_PARAMETERS, *_PER_ROW, _STATS, "total" if saved else "x"}
        return Directions(program, gradients, types, frozenset(kept))

    def exceeded_limit(self, task: Task, operands: Mapping[str, Shaped]) -> str | None:
        samples, rows, heads, width = _layout(task, operands, dict(task.types)).sizes
        # Rows that start at different offsets from a vector's boundary are walked apart, as phases.
        phases = min(rows, 4 // math.gcd(heads * width, 4))
        if samples * heads * phases >= 2**31:
            return f"x with more than {(2**31 - 1) // phases} sets of parameters"
        return exceeded_width(width)

    def xla_launches(self, task: Task, results: Names) -> int | None:
        if task.is_backward or _STATS in results or any(self.formula.dropouts):
            return None
        if self.formula.centered:
            return None if "residual" in dict(self.spans) else 2
        return 1 if results == ("y",) else 2

    def arrange(self, task: Task, operands: Arrays, results: Names, launch: Launch) -> Arrays:
        if "drow_scale" not in results:
            return self._launch(task, operands, results, launch)
        # The kernel lacks this one result, so plain JAX computes it from the total's gradient.
        program, whole = task.program_for(operands), (True,) * len(shape_of_x(operands))
        nodes, dtype = (
            dict(program.results),
            task.type_of("dresidual").dtype if "dresidual" in results else self.total_dtype,
        )
        others = (*(n for n in results if n not in ("drow_scale", "dresidual")), _TOTAL_GRADIENT)
        task = task.with_types({_TOTAL_GRADIENT: ArrayType(dtype, whole)})
        values = self._launch(task, operands, others, launch)
        rest = tuple(name for name in results if name not in values)
        known = program.with_results(
            {n: nodes[n] for n in rest}, {nodes[_TOTAL_GRADIENT]: _TOTAL_GRADIENT}
        )
        return values | run_task(task.with_program(known), operands | values, rest)

    def _launch(self, task: Task, operands: Arrays, results: Names, launch: Launch) -> Arrays:
        shape, layout = shape_of_x(operands), _layout(task, operands, results)
        first = next(name for name in ("total", "x") if name in operands)
        arrays = {
            name: layout.collapse(operands[name], is_table=name in _TABLES)
            for name in (first, *operands)
        }
        types = {name: _kernel_type(task, name, layout, shape) for name in results}
        if "row_scale" in arrays:
            arrays["row_scale"] = arrays["row_scale"].astype(jnp.float32)
        if _STATS in arrays:
            types[_STATS] = _kernel_type(task, _STATS, layout, shape)
        if SEEDS[0] in arrays:
            arrays["seeds"] = jnp.concatenate([arrays.pop(name) for name in SEEDS], -1)
            types["seeds"] = ArrayType(SEED_DTYPE, (True, True, True, False), Stack(SEEDS))
        written = launch(dataclasses.replace(task, types=tuple(types.items())), arrays, results)
        return {
            name: sum_to(layout.restore(array, name in _TABLES), task.type_of(name), shape)
            for name, array in written.items()
        }

    def custom_call(
        self,
        task: Task,
        operands: Mapping[str, Shaped],
        results: Mapping[str, Shaped],
        target: extension.Target,
    ) -> CustomCall:
        names = {"total": "sum", "dtotal": "dsum", _TOTAL_GRADIENT: "dresidual"}
        taken = {names.get(name, name): name for name in operands}
        if task.is_backward and "total" in operands:  # It is backward's x.
            branches = {
                "branch": taken.pop("x", ""),
                "parallel_branch": taken.pop("parallel_x", ""),
            }
            needed = {
                key: name for key, name in branches.items() if name and "dlayer_scale" in results
            }
            taken = {"x": taken.pop("sum")} | taken | needed
        native, sums = extension.require().row, [name for name in results if name in _TABLES]
        shape = shape_of_x(operands)
        return CustomCall(
            f"jax_norm_row_{'backward' if task.is_backward else 'forward'}",
            taken,
            {names.get(name, name): name for name in results},
            {},
            self._attributes,
            native.workspace_bytes(native.Shape(*shape), len(sums)),
            sums_written_last(shape, {name: results[name] for name in sums}),
        )

    def _attributes(self) -> dict[str, Any]:
        formula = self.formula
        attributes = {
            "centered": formula.centered,
            "epsilon": np.float32(formula.epsilon),
            "scale_offset": np.float32(formula.scale_offset),
            "activation": formula.activation or "none",
            "sum_dtype": self.total_dtype.name,
        }
        for prefix, dropout in zip(("", "parallel_"), formula.dropouts, strict=True):
            attributes[f"{prefix}threshold"] = np.uint32(dropout.threshold if dropout else 0)
            attributes[f"{prefix}gain"] = np.float32(dropout.gain if dropout else 1)
        return attributes


def _layout(
    task: Task, operands: Mapping[str, Shaped], results: Mapping[str, Any] | Names
) -> Layout:
    shape = shape_of_x(operands)
    tables = [array.shape for name, array in operands.items() if name in _TABLES]
    return Layout.of(
        shape, tables + [task.type_of(n).shape(shape) for n in results if n in _TABLES]
    )


def _kernel_type(task: Task, name: str, layout: Layout, shape: Shape) -> ArrayType:
    """Returns the type that the kernel writes. What is still to be summed is float32."""
    wanted, is_table = task.type_of(name), name in _TABLES
    if wanted.packing:
        return wanted._replace(varies=(True, True, True, False))
    is_final = wanted.shape(shape) == (layout.table_shape if is_table else shape)
    return ArrayType(wanted.dtype if is_final else FLOAT32, (True, not is_table, True, True))
