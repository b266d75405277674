"""The static part of a call of a generated kernel.

Every array has x's rank, and broadcasts against x.
"""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from jax_norm._codegen.slab.spec import vector_axis
from jax_norm._primitive.kernel import Arrays, Shard
from jax_norm._region.linear import without_operands
from jax_norm._region.program import Program


class Type(NamedTuple):
    """An array's type, for any shape of x."""

    dtype: np.dtype
    varies: tuple[bool, ...]  # For each axis, whether it has x's size rather than 1.
    packed: int = 1  # For bits, the elements of x that share a byte.

    @classmethod
    def of(cls, array: Any, x: Any) -> "Type":
        return cls.having(array.dtype, array.shape, x.shape)

    @classmethod
    def having(cls, dtype: Any, shape: tuple[int, ...], x_shape: tuple[int, ...]) -> "Type":
        return cls(np.dtype(dtype), tuple(a == b for a, b in zip(shape, x_shape, strict=True)))

    def shape(self, x_shape: tuple[int, ...]) -> tuple[int, ...]:
        shape = [n if varies else 1 for n, varies in zip(x_shape, self.varies, strict=True)]
        if self.packed > 1:
            shape[vector_axis(x_shape)] //= self.packed
        return tuple(shape)


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of both directions.

    Attributes:
      types: Those of the results, and of the operands that are gradients.
      has_mask: Whether a norm in the region has a `mask`.
    """

    program: Program
    types: tuple[tuple[str, Type], ...]
    is_backward: bool
    has_mask: bool

    def program_for(self, operands: Iterable[str]) -> Program:
        """Backward leaves out whatever follows from a gradient that is not among the operands."""
        absent = tuple(name for name in self.program.operands if name not in operands)
        return without_operands(self.program, absent) if absent else self.program


def is_exported(options: Options) -> bool:
    """Scripts for version 0.1.0 export a masked norm without allowing any custom call."""
    return not options.has_mask


def with_axis(options: Options, mapped: set[str]) -> Options:
    types = ((n, t._replace(varies=(n in mapped, *t.varies))) for n, t in options.types)
    return dataclasses.replace(options, types=tuple(types))


def type_of(name: str, x: ShapedArray, options: Options) -> ShapedArray:
    own, spec = dict(options.types)[name], x.sharding.spec
    partitions = [axes if varies else None for axes, varies in zip(spec, own.varies, strict=True)]
    sharding = x.sharding.update(spec=spec.update(partitions=partitions))
    return x.update(shape=own.shape(x.shape), dtype=own.dtype, sharding=sharding, weak_type=False)


def sum_to(array: jax.Array, own: Type, x_shape: tuple[int, ...]) -> jax.Array:
    """Sums over the axes along which the type does not vary, and casts to it."""
    axes = [i for i, size in enumerate(own.shape(x_shape)) if size != array.shape[i]]
    return (array.sum(axes, keepdims=True) if axes else array).astype(own.dtype)


def in_two_runs(array: jax.Array, x_shape: tuple[int, ...], count: int) -> jax.Array:
    """The kernel can follow an array whose own axes, among the first `count`, form two runs."""
    axes = [axis for axis, size in enumerate(x_shape[:count]) if size != 1]
    groups = itertools.groupby(axes, lambda axis: array.shape[axis] != 1)
    runs = [list(run) for varies, run in groups if varies]
    if len(runs) <= 2:
        return array
    filled = range(runs[0][0], runs[-2][-1])
    return jnp.broadcast_to(
        array, [x_shape[i] if i in filled else n for i, n in enumerate(array.shape)]
    )


def run_on_shard(shard: Shard, operands: Arrays) -> Arrays:
    """The devices' gradients of an operand that they share are added up before they are rounded."""
    types = tuple(
        (name, own._replace(dtype=np.dtype(np.float32)) if name in shard.partial else own)
        for name, own in shard.options.types
    )
    return shard.run_alone(operands, dataclasses.replace(shard.options, types=types))
