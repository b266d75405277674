"""The arrays of a generated kernel, and how it moves each."""

import dataclasses
import enum
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jax_norm._region.index_maps import turned
from jax_norm._region.moves import Move, Moves, is_rest, part_names
from jax_norm._region.program import Program

LEAST_SHARED_BYTES = 99 << 10  # What a block can have on every supported chip.
MAX_BUFFERS = 40


class Role(enum.IntEnum):
    """How a kernel moves an array. src/host/region/role.h has the same numbers."""

    UNUSED = 0  # The first operand gives the shape, and need not be read.
    INPUT = 1  # It has x's shape.
    TABLE = 2  # It has x's width, and is the same in all of a block's rows.
    POSITION = 3  # It varies within a row, and is repeated in some other way.
    WORD = 4  # It has one value for each row, or for several rows.
    OUTPUT = 5  # A result of x's shape.
    WORD_OUTPUT = 6  # A result with one value for each row.
    SUM = 7  # A result that is summed over the rows.
    REPEATED = 8  # Like POSITION, but with one value for all elements of a slab's vector.
    BITS = 9  # Booleans of x's shape, with a byte for each vector.
    BITS_OUTPUT = 10
    PART = 11  # A further part of the moved array before it.
    REST = 12  # The memory of a result's part, in which the other elements are already right.
    POOLED = 13  # It has a value for each window.
    POOLED_OUTPUT = 14


class Buffer(NamedTuple):
    name: str
    role: Role
    dtype: np.dtype
    every_row: bool = False  # It is not broadcast along any of x's leading axes.
    runs: int = 2  # The runs of axes along which it varies, if the kernel must find its place.
    move: Move | None = None
    is_steady: bool = False  # A slab's thread reads one vector of it for a whole sample, from L1.

    @property
    def turned(self) -> Move | None:
        """The move of its transpose, if the kernel has to follow that one."""
        return self.move and turned(self.move) if self.role != Role.REST else None


def with_parts(buffers: Iterable[Buffer], moves: Moves) -> tuple[Buffer, ...]:
    """Returns the buffers with their moves, each followed by its further parts."""
    result = []
    for buffer in buffers:
        role = Role.REST if is_rest(buffer.name) else buffer.role
        _, *further = part_names(moves, [buffer.name])
        result.append(buffer._replace(role=role, move=moves.get(buffer.name)))
        result += (Buffer(name, Role.PART, buffer.dtype) for name in further)
    return tuple(result)


@dataclasses.dataclass(frozen=True)
class BaseSpec:
    """A program, and its operands followed by its results."""

    program: Program
    buffers: tuple[Buffer, ...]
    arithmetic: np.dtype

    @property
    def real_words(self) -> int:
        return self.arithmetic.itemsize // 4

    def with_role(self, *roles: Role) -> dict[int, Buffer]:
        """Returns the buffers that have one of these roles, by their numbers."""
        return {n: buffer for n, buffer in enumerate(self.buffers) if buffer.role in roles}

    def number_of(self, name: object) -> int:
        return [buffer.name for buffer in self.buffers].index(str(name))
