"""The static part of one kernel call: a program, and the types of its arrays.

Every array has x's rank. Unless it is packed, it broadcasts against x.
"""

import dataclasses
import enum
import math
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from jax.core import ShapedArray

from jax_norm._backends.packing import Packing, Pieces
from jax_norm._region.arrays import FLOAT32, Names, Shape
from jax_norm._region.linear import without_operands
from jax_norm._region.moves import Move, part_names
from jax_norm._region.program import Program, Span
from jax_norm._region.reductions import Extent

if TYPE_CHECKING:
    from jax_norm._backends.backend import Backend


class Shaped(Protocol):
    """An array, or the type of one."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype: ...


class ArrayType(NamedTuple):
    """An array's type, for any shape of x."""

    dtype: np.dtype
    varies: tuple[bool, ...]  # For each axis, whether it has x's size rather than 1.
    packing: Packing | None = None

    @classmethod
    def of(cls, dtype: np.dtype, shape: Shape, x_shape: Shape) -> "ArrayType":
        return cls(np.dtype(dtype), tuple(a == b for a, b in zip(shape, x_shape, strict=True)))

    def shape(self, x_shape: Shape) -> Shape:
        if self.packing:
            return self.packing.shape(x_shape)
        return tuple(n if varies else 1 for n, varies in zip(x_shape, self.varies, strict=True))

    def aval(self, x: ShapedArray) -> ShapedArray:
        """Returns the type in JAX's terms. It is sharded as x is, where it varies."""
        spec = x.sharding.spec
        axes = [names if varies else None for names, varies in zip(spec, self.varies, strict=True)]
        sharding = x.sharding.update(spec=spec.update(partitions=axes))
        shape = self.shape(x.shape)
        return x.update(shape=shape, dtype=self.dtype, sharding=sharding, weak_type=False)


@dataclasses.dataclass(frozen=True)
class RowSkeleton:
    """A call on the row kernels. The row is the last axis.

    Attributes:
      rows: In a generated call that is arranged, the axes that share tables and sums, from the end.
      pieces: If it is given, reductions run over each such piece of a row alone.
    """

    rows: range | None = None
    pieces: Pieces | None = None

    def extent(self, shape: Shape) -> Extent:
        return Extent(
            shape, (len(shape) - 1,), pieces=self.pieces.shape(shape)[-1] if self.pieces else 1
        )


class Stage(enum.Enum):
    """Which of a slab kernel's two passes a call makes."""

    BOTH = enum.auto()
    REDUCE = enum.auto()
    APPLY = enum.auto()


@dataclasses.dataclass(frozen=True)
class SlabSkeleton:
    """A call on the slab kernels, where x is (..., batch, outer, channels, inner).

    Attributes:
      outer_axes: 2 if a channel's positions span the batch, and 1 if each sample has its own.
      group: The adjacent channels that the kernel pools.
      measures: Whether the norm's statistics are measured, and not given.
    """

    outer_axes: int
    group: int
    measures: bool
    stage: Stage = Stage.BOTH

    def extent(self, shape: Shape) -> Extent:
        rank = len(shape)
        return Extent(shape, (*range(rank - 2 - self.outer_axes, rank - 2), rank - 1))

    def channels_shape(self, shape: Shape) -> Shape:
        """Returns the shape of an array with a value for each channel that has its own sums."""
        axes = self.extent(shape).axes
        return tuple(1 if axis in axes else size for axis, size in enumerate(shape))

    def sizes(self, shape: Shape) -> Shape:
        """Returns (samples, outer, channels, inner), as src/device/slab/plan.h has them."""
        outer = -2 - self.outer_axes
        return math.prod(shape[:outer]), math.prod(shape[outer:-2]), *shape[-2:]


@dataclasses.dataclass(frozen=True)
class Task:
    """One direction of a region, or one stage of that.

    Attributes:
      program: It may have further results than the call, to mark nodes for the back end.
      types: Those of the results, and of the operands that are gradients or are packed.
      moves: The name and the move of each array of x's size that lies in memory as parts.
    """

    backend: "Backend"
    skeleton: RowSkeleton | SlabSkeleton
    program: Program
    types: tuple[tuple[str, ArrayType], ...]
    is_backward: bool
    moves: tuple[tuple[str, Move], ...] = ()
    arithmetic: np.dtype = FLOAT32

    @property
    def real_words(self) -> int:
        """The 32-bit words in one value of its arithmetic."""
        return self.arithmetic.itemsize // 4

    @property
    def slabs(self) -> SlabSkeleton:
        assert isinstance(self.skeleton, SlabSkeleton)
        return self.skeleton

    @property
    def title(self) -> str:
        """What error messages call it."""
        direction = "backward" if self.is_backward else "forward"
        is_row = isinstance(self.skeleton, RowSkeleton)
        norms = "layer or RMS norm, or softmax" if is_row else "batch, group or instance norm"
        return f"the {direction} pass of jax_norm's {norms}"

    def type_of(self, name: str) -> ArrayType:
        return dict(self.types)[name]

    def packing_of(self, name: str) -> Packing | None:
        return next((known.packing for other, known in self.types if other == name), None)

    def with_types(self, types: Mapping[str, ArrayType]) -> "Task":
        """Returns the task with these types added or changed."""
        return dataclasses.replace(self, types=tuple((dict(self.types) | dict(types)).items()))

    def with_program(self, program: Program) -> "Task":
        return dataclasses.replace(self, program=program)

    def with_axis(self, varying: Collection[str]) -> "Task":
        """Returns the task with one more first axis, along which the named arrays vary."""
        return self.with_types(
            {name: t._replace(varies=(name in varying, *t.varies)) for name, t in self.types}
        )

    def buffer_names(self, arrays: Iterable[str]) -> dict[str, str]:
        """Returns the names of those arrays' parts, for a handler that knows them by the same."""
        return {name: name for name in part_names(dict(self.moves), arrays)}

    def value_names(self, arrays: Iterable[str]) -> Names:
        """Returns the program's names for the values in those arrays."""
        packings = ((name, self.packing_of(name)) for name in arrays)
        return tuple(n for name, p in packings for n in (p.value_names(name) if p else [name]))

    def program_for(self, operands: Iterable[str]) -> Program:
        """Returns the program without what follows from gradients that are not among these."""
        present = self.value_names(operands)
        absent = tuple(name for name in self.program.operands if name not in present)
        return without_operands(self.program, absent) if absent else self.program

    def is_per_row(self, result: str, shape: Shape) -> bool:
        """Returns whether a result is computed once for each row, and not for each element."""
        if self.packing_of(result):
            return False
        span = self.program.nodes[dict(self.program.results)[result]].span
        return (
            span <= Span.ROW and self.skeleton.extent(self.type_of(result).shape(shape)).width == 1
        )


def shape_of_x(operands: Mapping[str, Shaped]) -> Shape:
    """Returns the shape of a call's first operand, which is always that of x."""
    return next(iter(operands.values())).shape
