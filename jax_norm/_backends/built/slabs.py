"""The built kernels of batch, group and instance norm: what they take, and what they keep.

They know a channel's statistics as `mean`, which is what it subtracts from x, and `var`.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import TypeVar

import jax.numpy as jnp
import numpy as np

from jax_norm._backends.backend import (
    Assignment,
    Backend,
    CustomCall,
    Directions,
    Launch,
    Request,
    RunTask,
)
from jax_norm._backends.built import slab_calls
from jax_norm._backends.built.reading import Reading
from jax_norm._backends.built.slab_calls import PARAMETERS, SHARES, STATISTICS
from jax_norm._backends.packing import DenseBits
from jax_norm._backends.slab.result_types import BYTE, result_types
from jax_norm._backends.task import ArrayType, Shaped, Task, shape_of_x
from jax_norm._region import linear
from jax_norm._region.arrays import FLOAT32, Arrays, Names, fill
from jax_norm._region.backward import Saved, backward
from jax_norm._region.bits import BITS, keep_bits, predicates
from jax_norm._region.channels import by_channel
from jax_norm._region.formula import SHORTCUT, Formula, computation_of, program_with_all_values
from jax_norm._region.geometry import Channels, merged_shape
from jax_norm._region.pool import Pool
from jax_norm._region.program import Builder, Program, Span
from jax_norm._region.region import Region
from jax_norm._runtime import extension

_BATCH_ROLES = (
    "x",
    "shortcut",
    "scale",
    "bias",
    *STATISTICS,
    f"{SHORTCUT}scale",
    f"{SHORTCUT}bias",
)
_GROUP_ROLES = ("x", "scale", "bias", "pre_bias")

# The kernels count samples in 32 bits, with room for a grid's last step.
_MAX_SAMPLES = 2**31 - 4096

_Value = TypeVar("_Value")


def take(region: Region, reading: Reading) -> Assignment | None:
    """Returns the region's assignment to these kernels, or None if they lack a part of it."""
    geometry, formula, x_dtype = region.geometry, reading.formula, reading.sources["x"].dtype
    assert isinstance(geometry, Channels)
    roles = _BATCH_ROLES if geometry.group is None else _GROUP_ROLES
    if not {*reading.roles} <= {*roles} or "total" in reading.results.values():
        return None
    if formula.rounding or formula.scale_offset or not _are_per_channel(region, reading):
        return None
    if formula.normalizes_shortcut and formula.activation != "relu":
        return None

    dtype = formula.dtype
    if "shortcut" in reading.sources:
        dtype = _holding(dtype, reading.sources["shortcut"].dtype)
    # A kernel's input and output have one dtype, or one of them is float32.
    dtype = dtype if _holding(x_dtype, dtype) in (x_dtype, dtype) else FLOAT32
    formula = dataclasses.replace(formula, dtype=dtype)
    spans = tuple((r, Span.ELEMENT if r in ("x", "shortcut") else Span.ROW) for r in reading.roles)
    computation = computation_of(formula, spans, tuple(reading.results.values()), x_dtype)
    backend = BuiltSlabs(formula, spans, is_group_norm=geometry.group is not None)
    inputs = functools.partial(_inputs, reading, dtype)
    return Assignment(backend, computation, inputs, reading.results)


def _holding(a: np.dtype, b: np.dtype) -> np.dtype:
    return a if a == b else FLOAT32


def _are_per_channel(region: Region, reading: Reading) -> bool:
    """Returns whether the norm's parameters are its own, and the same at all of its positions."""
    geometry, placements = region.geometry, dict(region.operands)
    assert isinstance(geometry, Channels)
    for role, source in reading.sources.items():
        *_, batch, outer, _, inner = merged_shape(
            geometry, placements[source.name].shape, region.shape
        )
        is_per_channel = outer == inner == 1 and (batch == 1 or geometry.group is not None)
        if role not in ("x", "shortcut") and not (is_per_channel and source.name == role):
            return False
    return True


def _inputs(reading: Reading, dtype: np.dtype, inputs: Arrays) -> Arrays:
    arrays, channels = reading.arrays(inputs), inputs["x"].shape[-2]
    for role, array in arrays.items():
        if role == "shortcut":
            arrays[role] = array.astype(dtype)
        elif role != "x":
            array = array.astype(jnp.float32) if role in STATISTICS else array
            arrays[role] = fill(array, (*array.shape[:-2], channels, 1))
    return arrays


@dataclasses.dataclass(frozen=True)
class BuiltSlabs(Backend):
    formula: Formula
    spans: tuple[tuple[str, Span], ...]  # By role.
    is_group_norm: bool

    def directions(self, request: Request) -> Directions:
        """Keeps x and the statistics. For ReLU after a shortcut, it keeps the signs as bits."""
        forward, gradients = _derive(self, request.given, request.wanted, request.pool != Pool())
        dtypes = dict(request.computation.dtypes)
        kept = {*gradients.operands, "x", *PARAMETERS, *STATISTICS}
        kept |= {SHORTCUT + name for name in kept}
        if self.formula.normalizes_shortcut or self.formula.activation == "silu":
            kept.add("shortcut")
        saved = [name for name, _ in forward.results if name in kept and request.wanted]
        types = result_types(request, forward, dict.fromkeys(saved, FLOAT32) | dtypes)
        if BITS in types:
            bits = DenseBits.best_for(request.shape, request.devices)
            types[BITS] = ArrayType(BYTE, (*request.types["x"].varies[:-4], *[False] * 4), bits)
        return Directions(forward, gradients, types, frozenset(kept))

    def call(
        self, task: Task, operands: Arrays, gradients: Arrays, results: Names, run: RunTask
    ) -> Arrays:
        """Runs a task for each norm, since a kernel measures only one."""
        if not self.formula.normalizes_shortcut:
            return run(task, operands, gradients, results)
        if task.is_backward:
            return _backward_of_two(task, operands, gradients, results, run)
        return _forward_of_two(task, operands, results, run)

    def handed_to_apply(self, program: Program, results: Iterable[str]) -> dict[str, int]:
        marked = ((name, n) for name, n in program.results if name in (*STATISTICS, *SHARES))
        return {name: n for name, n in marked if program.nodes[n].span == Span.ROW}

    def exceeded_limit(self, task: Task, operands: Mapping[str, Shaped]) -> str | None:
        if task.slabs.sizes(shape_of_x(operands))[0] > _MAX_SAMPLES:
            return f"x with more than {_MAX_SAMPLES} samples that have their own statistics"
        return None

    def xla_launches(self, task: Task, results: Names) -> int | None:
        return 1 if not task.slabs.measures and results == ("y",) else None

    def arrange(self, task: Task, operands: Arrays, results: Names, launch: Launch) -> Arrays:
        run = slab_calls.run_backward if task.is_backward else slab_calls.run_forward
        return run(self.formula, task, operands, results, launch)

    def custom_call(
        self,
        task: Task,
        operands: Mapping[str, Shaped],
        results: Mapping[str, Shaped],
        target: extension.Target,
    ) -> CustomCall:
        return slab_calls.custom_call(self.formula, self.is_group_norm, task, operands, results)


def _is_second(name: str) -> bool:
    """Returns whether the array is the shortcut, or belongs to the shortcut's norm."""
    return "shortcut" in name


def _forward_of_two(task: Task, operands: Arrays, results: Names, run: RunTask) -> Arrays:
    """Measures the shortcut. The first norm's kernel then normalizes that too."""
    nodes, shape = dict(task.program.results), shape_of_x(operands)
    moments = tuple(filter(_is_second, nodes))
    each = ArrayType.of(FLOAT32, task.slabs.channels_shape(shape), shape)
    values = _run_second(task.with_types(dict.fromkeys(moments, each)), operands, {}, moments, run)
    known = {nodes.pop(name): name for name in moments}
    first = task.with_program(task.program.with_results(nodes, known))
    return values | run(first, operands | values, {}, tuple(n for n in results if n in nodes))


def _backward_of_two(
    task: Task, operands: Arrays, gradients: Arrays, results: Names, run: RunTask
) -> Arrays:
    """Runs backward for each norm. Each applies ReLU's signs to y's gradient for itself."""

    def of_first(arrays: Mapping[str, _Value]) -> dict[str, _Value]:
        return {name: value for name, value in arrays.items() if not _is_second(name)}

    values: Arrays = {}
    if wanted := tuple(filter(_is_second, results)):
        values |= _run_second(task, operands, gradients, wanted, run)
    if wanted := tuple(name for name in results if not _is_second(name)):
        first = task.with_program(task.program.with_results(of_first(dict(task.program.results))))
        values |= run(first, of_first(operands), of_first(gradients), wanted)
    return values


def _run_second(
    task: Task, operands: Arrays, gradients: Arrays, results: Names, run: RunTask
) -> Arrays:
    """Runs the shortcut's norm alone, under the names that a norm's arrays usually have."""

    def usual(name: str) -> str:
        return name.replace(SHORTCUT, "").replace("shortcut", "x")

    def renamed(arrays: Arrays) -> Arrays:
        return {usual(n): a for n, a in arrays.items() if _is_second(n) or n in ("dy", BITS)}

    program = task.program.only(filter(_is_second, dict(task.program.results)))
    names = [*program.operands, *dict(program.results)]
    types = {usual(name): t for name, t in task.types if name in names}
    program = program.renamed({name: usual(name) for name in names})
    second = dataclasses.replace(task, program=program, types=tuple(types.items()))
    fixed = {"x": operands["shortcut"]} | renamed(operands)
    values = run(second, fixed, renamed(gradients), tuple(map(usual, results)))
    return {name: values[usual(name)] for name in results}


@functools.lru_cache(maxsize=1024)
def _derive(
    backend: BuiltSlabs, given: Names, wanted: Names, is_pooled: bool
) -> tuple[Program, Program]:
    """Returns forward and backward. Their results also mark the `STATISTICS` and the `SHARES`."""
    formula, spans = backend.formula, dict(backend.spans)
    per_channel = frozenset(role for role, span in spans.items() if span == Span.ROW)
    program = by_channel(program_with_all_values(formula, spans), per_channel, is_pooled, FLOAT32)
    values = dict(program.results)
    saved: dict[str, int] = {}
    watched: dict[str, int] = {}
    for prefix in ("", SHORTCUT):
        if f"{prefix}deviation" in values and "mean" not in spans:
            statistics, moments = _statistics_of(program, prefix)
            saved |= {prefix + name: number for name, number in statistics.items()}
            watched |= {prefix + name: n for name, n in zip(SHARES, moments, strict=True)}

    pairs: Saved = tuple(saved.items())
    forward = program.with_results({"y": values["y"]} | saved)
    gradients = backward(program, given, wanted, pairs, tuple(watched.items()))
    gradients = linear.factor_sums(_with_shares(gradients, watched), None, is_pooled)
    if "shortcut" in spans and formula.activation == "relu" and (found := predicates(gradients)):
        return keep_bits(forward, gradients, pairs, found[0])
    return forward, gradients


def _statistics_of(program: Program, prefix: str) -> tuple[dict[str, int], tuple[int, int]]:
    """Returns the nodes that forward keeps of one norm, and those of a channel's two moments."""
    values = dict(program.results)
    x, origin = program.nodes[values[f"{prefix}deviation"]].args
    mean, variance = (
        next(n for n in program.nodes_with_op(op) if program.nodes[n].args == (x,))
        for op in ("mean", "variance")
    )
    kept = {"mean": origin, "var": values[f"{prefix}var"]}
    if mean != origin:  # A pool's mean differs from the channel's, and a `pre_bias` shifts it.
        others = {"channel_mean": mean, "pooled_mean": values[f"{prefix}mean"]}
        kept |= {name: number for name, number in others.items() if number != origin}
    return kept, (mean, variance)


def _with_shares(gradients: Program, names: Iterable[str]) -> Program:
    """Turns those results from the gradient of a channel's moment into each position's share."""
    builder = Builder()
    results = builder.inline(gradients, {})
    share = builder.apply("inverse_width")
    return builder.finish(results | {n: builder.apply("mul", results[n], share) for n in names})
