"""The back end that generates a slab kernel for any region."""

import dataclasses
import math
from collections.abc import Iterable, Mapping

import numpy as np

from jax_norm._backends.backend import (
    Backend,
    CustomCall,
    Directions,
    Launch,
    Request,
    RunTask,
    bytes_per_element,
)
from jax_norm._backends.codegen import attributes
from jax_norm._backends.packing import Pooled, VectorBits, vector_axis
from jax_norm._backends.slab.arrange import MAX_INDEX, arrange
from jax_norm._backends.slab.printer import source_of
from jax_norm._backends.slab.result_types import BYTE, result_types
from jax_norm._backends.slab.spec import spec_of
from jax_norm._backends.task import ArrayType, Shaped, Task, shape_of_x
from jax_norm._region import linear
from jax_norm._region.arrays import FLOAT32, Arrays, Names
from jax_norm._region.backward import gradient_name
from jax_norm._region.bits import BITS, best_predicate, keep_bits
from jax_norm._region.channels import by_channel
from jax_norm._region.pool import Pool
from jax_norm._region.program import Program, Span, needed_for
from jax_norm._region.region import Computation
from jax_norm._region.saving import differentiate
from jax_norm._region.windows import POOLED, WINNERS
from jax_norm._runtime import extension

_MAX_POOLED = 2**32  # The kernel numbers x's vectors and positions in 32 bits.


@dataclasses.dataclass(frozen=True)
class GeneratedSlabs(Backend):
    is_generated = True

    def directions(self, request: Request) -> Directions:
        """Keeps the statistics, the region's inputs or the norm's, and perhaps some bits."""
        computation, is_pooled = request.computation, request.pool != Pool()
        wide = computation.arithmetic
        per_channel = frozenset(
            name
            for name, t in request.types.items()
            if not all(t.varies) and not _streams(request, t)
        )
        dtype = next((dtype for _, dtype in computation.inputs_of_norms), wide)
        program = by_channel(computation.program, per_channel, is_pooled, dtype)

        inputs = (program.nodes[number].args[0] for number in program.nodes_with_op("mean"))
        candidates = {
            n: np.dtype(str(node.param)) if node.op == "narrow" else wide
            for n in inputs
            if (node := program.nodes[n]).args
        }
        sizes = bytes_per_element(request.types)
        forward, backward, saved = differentiate(
            program, request.given, request.wanted, sizes, candidates
        )
        variances = program.nodes_with_op("pooled_variance" if is_pooled else "variance")
        variance = next((name for name, number in saved if number in variances), None)
        backward = linear.factor_sums(backward, variance, is_pooled, wide)
        dtypes = {name: candidates.get(number, wide) for name, number in saved}
        types = result_types(request, forward, dtypes | dict(computation.dtypes))

        types.pop(POOLED, None)
        windows, streamed = computation.windows, {**request.types, **types}
        if windows and windows.sums_all:  # See `call`.
            streamed[POOLED] = request.types["x"]._replace(dtype=_dtype_before_pooling(computation))
        bits = _bits(request, streamed)
        predicate = best_predicate(backward, sizes | bytes_per_element(types)) if bits else None
        if predicate is not None:
            forward, backward = keep_bits(forward, backward, saved, predicate)
            types[BITS] = ArrayType(BYTE, request.types["x"].varies, bits)
        kept, results = {*backward.operands}, dict(forward.results)
        if windows:
            packing = Pooled(windows, _dtype_before_pooling(computation))
            pooled = ArrayType(dict(computation.dtypes)[POOLED], request.types["x"].varies, packing)
            types[POOLED] = pooled
            if windows.is_max and request.wanted:
                types[WINNERS], results[WINNERS] = pooled._replace(dtype=BYTE), results[POOLED]
                kept.add(WINNERS)
        types = {n: t for n, t in types.items() if n in kept or n in dict(computation.dtypes)}
        forward = forward.with_results({name: results[name] for name in types})
        return Directions(forward, backward, types, frozenset(kept))

    def call(
        self, task: Task, operands: Arrays, gradients: Arrays, results: Names, run: RunTask
    ) -> Arrays:
        """Passes a mean's gradient as an ordinary operand, which is the same at each position."""
        name, shape = gradient_name(POOLED), shape_of_x(operands)
        packing = task.packing_of(name)
        if isinstance(packing, Pooled) and packing.windows.sums_all:
            gradient = gradients[name].astype(packing.dtype_before)
            if gradient.shape[-3] > 1:
                gradient = gradient.repeat(packing.windows.positions, axis=-3)
            task = task.with_types({name: ArrayType.of(gradient.dtype, gradient.shape, shape)})
            gradients = gradients | {name: gradient}
        return run(task, operands, gradients, results)

    def handed_to_apply(self, program: Program, results: Iterable[str]) -> dict[str, int]:
        """Returns the last values that are computed for each channel."""
        nodes, goals = program.nodes, [dict(program.results)[name] for name in results]
        per_channel = [number for number, node in enumerate(nodes) if node.span == Span.ROW]
        needed = sorted(needed_for(nodes, goals, per_channel))
        return {f"channel{n}": n for n in needed if nodes[n].span == Span.ROW and nodes[n].args}

    def exceeded_limit(self, task: Task, operands: Mapping[str, Shaped]) -> str | None:
        if math.prod(task.slabs.channels_shape(shape_of_x(operands))) > MAX_INDEX:
            return f"x with more than {MAX_INDEX} channels in all samples together"
        is_pooled = any(isinstance(t.packing, Pooled) for _, t in task.types)
        if is_pooled and math.prod(shape_of_x(operands)) > _MAX_POOLED:
            return f"pooling of more than {_MAX_POOLED} elements"
        return None

    def arrange(
        self, task: Task, operands: Arrays, results: Names, launch: Launch
    ) -> Arrays | None:
        return arrange(task, operands, results, launch)

    def custom_call(
        self,
        task: Task,
        operands: Mapping[str, Shaped],
        results: Mapping[str, Shaped],
        target: extension.Target,
    ) -> CustomCall:
        slabs = task.slabs
        spec, copies = spec_of(task, operands, results)
        compiled = attributes.start(source_of(spec), target)
        sizes = {"outer_axes": slabs.outer_axes, "group": slabs.group, "copies": copies}
        pairs = max(math.ceil(len(task.program.nodes_with_op("row_sum")) / 2), 1)
        channels = math.prod(slabs.channels_shape(shape_of_x(operands)))
        return CustomCall(
            "jax_norm_slab_region",
            task.buffer_names(operands),
            task.buffer_names(results),
            {},
            lambda: {name: np.int32(size) for name, size in sizes.items()} | compiled(),
            extension.require().slab_region_workspace_bytes(pairs, channels * task.real_words),
        )


def _dtype_before_pooling(computation: Computation) -> np.dtype:
    node = computation.program.nodes[dict(computation.program.results)[POOLED]]
    return np.dtype(str(node.param)) if node.op == "narrow" else computation.arithmetic


def _streams(request: Request, array: ArrayType) -> bool:
    """Returns whether the array varies among a channel's positions."""
    return request.skeleton.extent(array.shape(request.shape)).width > 1


def _bits(request: Request, types: Mapping[str, ArrayType]) -> VectorBits | None:
    """Returns the packing for bits, if both directions have the same whole vectors.

    With a float32 array, a vector has 4 elements instead of 8. In float64 it has 2.
    """
    streamed = {name: t for name, t in types.items() if _streams(request, t)}
    # A smaller operand's gradient is written for each element, in float32.
    has_floats = any(
        t.dtype == FLOAT32 or (name in request.wanted and not all(t.varies))
        for name, t in streamed.items()
    )
    wide, shape = request.computation.arithmetic, request.shape
    size = 16 // wide.itemsize if has_floats or wide != FLOAT32 else 8
    return VectorBits(size) if streamed and shape[vector_axis(shape)] % size == 0 else None
