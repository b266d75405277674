"""The options of a generated slab kernel, and that kernel in plain JAX."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_norm._codegen.slab.spec import vector_axis
from jax_norm._ops import moments
from jax_norm._ops.call_names import Kind
from jax_norm._ops.region.options import Options, Type, sum_to
from jax_norm._ops.region.slab import stages
from jax_norm._ops.region.slab.pool import Pool
from jax_norm._primitive.kernel import Arrays
from jax_norm._region.bits import BITS
from jax_norm._region.evaluate import evaluate
from jax_norm._region.program import Program, Span, numbered

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class SlabOptions(Options):
    """Adds the rows' geometry.

    Attributes:
      outer_axes: 2 if a channel's positions span the batch, and 1 if each sample has its own.
      group: The adjacent channels that form a pool.
      kind: The built kernels that would run the norm without its neighbours.
    """

    outer_axes: int
    group: int
    kind: Kind

    def attributes(self, shape: Shape) -> dict[str, Any]:
        return {"outer_axes": np.int32(self.outer_axes), "group": np.int32(self.group)}

    def position_axes(self, rank: int) -> Shape:
        return (*range(rank - 2 - self.outer_axes, rank - 2), rank - 1)

    def width(self, shape: Shape) -> int:
        return math.prod(shape[axis] for axis in self.position_axes(len(shape)))

    def channels_shape(self, shape: Shape) -> Shape:
        """That of an array with a value for each row."""
        axes = self.position_axes(len(shape))
        return tuple(1 if axis in axes else size for axis, size in enumerate(shape))

    def is_per_channel(self, name: str, shape: Shape) -> bool:
        """Whether the result is computed once for each row, rather than for each element."""
        span = self.program.nodes[dict(self.program.results)[name]].span
        return span <= Span.ROW and self.width(dict(self.types)[name].shape(shape)) == 1

    def finish(self, name: str, value: jax.Array, shape: Shape) -> jax.Array:
        """Gives a result its type. A gradient is the sum of that of each row or element."""
        own = dict(self.types)[name]
        if own.packed > 1:
            return _pack(jnp.broadcast_to(value, shape), own)
        if not self.is_backward:
            return jnp.broadcast_to(value, own.shape(shape)).astype(own.dtype)
        each = self.channels_shape(shape) if self.is_per_channel(name, shape) else shape
        return sum_to(jnp.broadcast_to(value, each), own, shape)


def reference(options: SlabOptions, **operands: jax.Array) -> Arrays:
    shape, program = next(iter(operands.values())).shape, options.program_for(operands)
    axes, width = options.position_axes(len(shape)), options.width(shape)
    if BITS in operands:
        operands[BITS] = _unpack(operands[BITS], shape)

    def reduce(reductions: Program) -> Arrays:
        results = {}
        for name, number in reductions.results:
            node = reductions.nodes[number]
            args = evaluate(reductions.giving(numbered(node.args[:2])), operands, width)
            value, mask = jnp.broadcast_to(args["0"], shape), args.get("1")
            if node.op == "row_sum":
                results[name] = value.sum(axes, keepdims=True)
            else:  # XLA merges the equal parts of these.
                results[name] = moments.measure(value, axes, mask)[stages.MOMENTS.index(node.op)]
        return results

    pool = Pool(options.group, across_samples=False, sync=None)
    known = stages.statistics(program, operands, reduce, pool, options.channels_shape(shape), width)
    values = stages.evaluate_given(program, dict(program.results), operands, known, width)
    return {name: options.finish(name, value, shape) for name, value in values.items()}


def _pack(values: jax.Array, own: Type) -> jax.Array:
    """Bit i of a vector's byte is its element i."""
    shape, axis = own.shape(values.shape), vector_axis(values.shape) % values.ndim
    vectors = values.reshape(*shape[: axis + 1], own.packed)
    return jnp.packbits(vectors, axis=-1, bitorder="little").reshape(shape)


def _unpack(bits: jax.Array, shape: Shape) -> jax.Array:
    axis = vector_axis(shape) % len(shape)
    vectors, count = bits.reshape(*bits.shape[: axis + 1], 1), shape[axis] // bits.shape[axis]
    return jnp.unpackbits(vectors, axis=-1, count=count, bitorder="little").reshape(shape) != 0
