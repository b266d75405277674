"""The primitive that runs a slab region's program, forward or backward."""

import dataclasses
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from jax_norm._codegen import attributes
from jax_norm._codegen.slab.printer import source_of
from jax_norm._codegen.slab.spec import spec_of
from jax_norm._ops import cost
from jax_norm._ops.call_names import name_of_call
from jax_norm._ops.moments import Moments
from jax_norm._ops.region import options as region_options
from jax_norm._ops.region.slab import pool, stages
from jax_norm._ops.region.slab.arrange import MAX_INDEX, TARGET, arrange
from jax_norm._ops.region.slab.options import SlabOptions, reference
from jax_norm._ops.region.slab.split import run_split
from jax_norm._primitive.extension import Target
from jax_norm._primitive.kernel import (
    Arrays,
    Call,
    Kernel,
    Names,
    Partition,
    Shard,
    Types,
    sum_together,
)
from jax_norm._primitive.primitive import Primitive
from jax_norm._region.program import REDUCTIONS, Program, numbered


def _exceeded_limit(shape: tuple[int, ...], options: SlabOptions) -> str | None:
    if math.prod(options.channels_shape(shape)) > MAX_INDEX:
        return f"x with more than {MAX_INDEX} channels in all samples together"
    return None


def _workspace_bytes(
    native: ModuleType, shape: tuple[int, ...], results: Names, options: SlabOptions
) -> int:
    pairs = max(math.ceil(len(options.program.having("row_sum")) / 2), 1)
    return native.slab_region_workspace_bytes(pairs, math.prod(options.channels_shape(shape)))


def _is_cliff(options: SlabOptions, x: ShapedArray) -> bool:
    outer = -2 - options.outer_axes
    shape = math.prod(x.shape[:outer]), math.prod(x.shape[outer:-2]), *x.shape[-2:]
    return cost.is_cliff(cost.Slabs(shape, max(x.dtype.itemsize, 2), options.group, True))


def _generate(
    options: SlabOptions, operands: Types, results: Types, target: Target
) -> Callable[[], dict[str, Any]]:
    spec, copies = spec_of(options.program, operands, results, options.outer_axes)
    wait = attributes.start(source_of(spec), target)
    return lambda: {"copies": np.int32(copies)} | wait()


def _name_of_call(options: SlabOptions) -> str:
    nodes, results = options.program.nodes, options.program.results
    only_reduces = all(nodes[number].op in REDUCTIONS for _, number in results)
    return name_of_call(options.kind, options.is_backward, only_reduces)


def _has_whole_channels(call: Call, shape: tuple[int, ...], shard: tuple[int, ...]) -> bool:
    return shard[-2:] == shape[-2:]


def _run_on_shard(shard: Shard, operands: Arrays) -> Arrays:
    """Where a row's positions are split, a kernel runs on either side of an all-reduce."""
    options, x = shard.options, next(iter(operands.values()))
    names = sum((shard.axis_names[axis] for axis in options.position_axes(x.ndim)), ())
    if not names:
        return region_options.run_on_shard(shard, operands)
    parts = jax.lax.axis_size(names)

    def add_up(*arrays: jax.Array) -> list[jax.Array]:
        return [*sum_together(numbered(arrays), names).values()]

    def merge(program: Program, results: Arrays) -> Arrays:
        ops = {name: program.nodes[number].op for name, number in program.results}
        if "row_sum" in ops.values():
            return sum_together(results, names)
        own = {op: results[name] for name, op in ops.items()}
        unused = jnp.zeros_like(next(iter(own.values())))
        local = Moments(*(own.get(op, unused) for op in stages.MOMENTS))
        whole = pool.merge(local, add_up, None if "count" in own else parts)
        return {name: whole[stages.MOMENTS.index(op)] for name, op in ops.items()}

    def run(fixed: Arrays, moving: Arrays, results: Names, own: SlabOptions) -> Arrays:
        return shard.run(TARGET, fixed | moving, results, own)

    def run_whole(target: str, operands: Arrays, results: Names, own: SlabOptions) -> Arrays:
        own = dataclasses.replace(own, program=own.program_for(operands).only(results))
        return run_split(run, own, operands, (), pool.Pool(own.group, False, None), merge, parts)

    # A row's own results are then complete.
    partial = {
        name: tuple(a for a in axes if a not in names or not options.is_per_channel(name, x.shape))
        for name, axes in shard.partial.items()
    }
    partial = {name: axes for name, axes in partial.items() if axes}
    return region_options.run_on_shard(
        dataclasses.replace(shard, run=run_whole, partial=partial), operands
    )


run_program = Primitive(
    Kernel(
        TARGET,
        "a kernel that jax_norm generated for a batch, group or instance norm",
        reference,
        region_options.type_of,
        _workspace_bytes,
        Partition(_has_whole_channels, _run_on_shard),
        _exceeded_limit,
        is_cliff=_is_cliff,
        cooperative=True,
        writes_output=True,
        with_axis=region_options.with_axis,
        arrange=arrange,
        generate=_generate,
        name_of_call=_name_of_call,
        is_exported=region_options.is_exported,
    )
)
