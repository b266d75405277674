"""Counts what a region has to do, forward and backward, whichever path it takes."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from jax_norm._region.arrays import Names, Shape
from jax_norm._region.backward import gradient_name
from jax_norm._region.dropout import SEEDS
from jax_norm._region.from_jaxpr import FLOATS
from jax_norm._region.geometry import Channels, Rows, merged_shape
from jax_norm._region.index_maps import can_read
from jax_norm._region.instructions import instructions_for
from jax_norm._region.moves import Move, is_rest
from jax_norm._region.program import Program, Span
from jax_norm._region.reductions import REDUCTIONS
from jax_norm._region.region import Computation, Region
from jax_norm._region.saving import differentiate
from jax_norm._region.windows import POOLED


class Direction(NamedTuple):
    """Forward or backward, for each element of x.

    Attributes:
      read: The bytes of its operands that have x's size. Likewise, `written` for its results.
      stages: The reductions that must follow one another, since each needs the one before.
      operands: The names of all that it reads.
    """

    read: float
    written: float
    instructions: int
    stages: int
    operands: Names = ()


class RowSizes(NamedTuple):
    """A norm or a softmax of rows.

    Attributes:
      tables: The number of different rows that the scale and bias have, or 0 without them.
      spreads: Whether XLA must first repeat each channel's parameters along those rows.
    """

    rows: int
    width: int
    tables: int
    spreads: bool = False


class SlabSizes(NamedTuple):
    """A batch, group or instance norm. Each `group` of channels shares its statistics."""

    samples: int
    outer: int
    channels: int
    inner: int
    group: int
    has_parameters: bool

    def as_rows(self) -> RowSizes | None:
        """Returns the same norm on the row kernels, if each group's elements are adjacent."""
        if self.outer > 1 and self.group < self.channels:
            return None
        groups, positions = self.channels // self.group, self.outer * self.inner
        tables = groups * self.has_parameters
        return RowSizes(self.samples * groups, positions * self.group, tables, positions > 1)


@dataclasses.dataclass(frozen=True)
class Work:
    """All that the estimates know of a region.

    Attributes:
      itemsize: That of x, or of the widest array of its size.
      as_rows: Whether the row kernels run it, though it is a group norm.
      moved: For each element, the bytes of the arrays that have a move.
      turned: Likewise, of those whose last axis it changes.
      copied: Likewise, those that are in memory only for the kernels. XLA alone would fuse them.
      zeros: Likewise, those of a pad, or of the gradient of what a slice leaves out.
      taps: If it pools, the windows that have one element, on average.
    """

    sizes: RowSizes | SlabSizes
    itemsize: int
    directions: tuple[Direction, Direction]
    is_centered: bool = True
    is_softmax: bool = False
    is_float64: bool = False
    as_rows: bool = False
    moved: int = 0
    turned: int = 0
    copied: int = 0
    zeros: float = 0
    taps: float = 0

    @classmethod
    def of_a_bare_norm(cls, sizes: SlabSizes, itemsize: int) -> "Work":
        forward, backward = (Direction(n * itemsize, itemsize, 7 * n, 1) for n in (1, 2))
        return cls(sizes, itemsize, (forward, backward), is_float64=itemsize == 8)

    def cut(self, share: float) -> "Work":
        """Returns that share of its rows, or of its samples or positions."""
        sizes = self.sizes
        if isinstance(sizes, RowSizes):
            sizes = sizes._replace(rows=math.ceil(sizes.rows * share))
        elif sizes.samples > 1:
            sizes = sizes._replace(samples=math.ceil(sizes.samples * share))
        else:
            sizes = sizes._replace(outer=math.ceil(sizes.outer * share))
        return dataclasses.replace(self, sizes=sizes)

    @property
    def elements(self) -> int:
        return math.prod(self.sizes[: 2 if isinstance(self.sizes, RowSizes) else 4])

    @property
    def is_ordinary(self) -> bool:
        """Whether its width is a multiple of 8, and it neither pools nor needs a copy."""
        sizes = self.sizes
        last = sizes.width if isinstance(sizes, RowSizes) else sizes.channels * sizes.inner
        return last % 8 == 0 and not (self.taps or self.copied)

    @property
    def read(self) -> float:
        return sum(direction.read for direction in self.directions)

    @property
    def bytes(self) -> float:
        """The fewest that both directions can move, for each element."""
        return self.read + sum(direction.written for direction in self.directions) + self.zeros

    @property
    def instructions(self) -> int:
        return sum(direction.instructions for direction in self.directions)

    @property
    def real_words(self) -> int:
        """The 32-bit words in one value of its arithmetic."""
        return 2 if self.is_float64 else 1


@functools.lru_cache(maxsize=1024)
def work_of(region: Region, dtypes: tuple[np.dtype, ...], mapped: int = 1) -> Work:
    """`dtypes` are those of the call's arrays. `mapped` is the size of any vmaps around it."""
    computation, program = region.computation, region.computation.program
    types = dict(zip(region.array_names, dtypes, strict=True)) | dict(computation.dtypes)
    wholes = [name for name, placement in region.operands if placement.shape == region.shape]
    wholes += [name for name, number in program.results if program.nodes[number].span > Span.ROW]
    sizes, taps = {name: float(types[name].itemsize) for name in wholes}, 0.0
    if windows := computation.windows:
        sizes[POOLED] *= windows.count / windows.positions
        taps = math.prod(axis.window / axis.stride for axis in windows.axes)
    wanted = tuple(name for name in region.operand_names if types[name] in FLOATS)
    return Work(
        _sizes(region, mapped),
        max(2, *(types[name].itemsize for name in wholes)),
        _directions(computation, wanted, tuple(sizes.items())),
        is_centered=bool(program.nodes_with_op("mean")),
        is_softmax=region.is_softmax,
        is_float64=computation.arithmetic == np.float64,
        as_rows=isinstance(region.geometry, Channels) and region.geometry.as_rows,
        moved=sum(types[name].itemsize for name, _ in region.moves),
        turned=sum(types[name].itemsize for name, move in region.moves if not can_read(move)),
        copied=sum(types[name].itemsize for name in region.copied),
        zeros=sum(types[name].itemsize * _spare(move) for name, move in region.moves)
        * (not any(is_rest(result.name) for result in region.results)),
        taps=taps,
    )


@functools.lru_cache(maxsize=1024)
def _directions(
    computation: Computation, wanted: tuple[str, ...], wholes: tuple[tuple[str, float], ...]
) -> tuple[Direction, Direction]:
    """`wholes` has the bytes for each element, of the operands and results that have x's size."""
    program, sizes = computation.program, dict(wholes)
    inputs = {n: d for n, d in computation.inputs_of_norms if program.nodes[n].op != "operand"}
    given = tuple(name for name, _ in program.results)
    forward, backward, saved = differentiate(program, given, wanted, sizes, inputs)
    sizes = {name: inputs[n].itemsize for name, n in saved if n in inputs} | sizes
    sizes |= {gradient_name(name): size for name, size in wholes}
    return _direction(forward, sizes), _direction(backward, sizes)


def _direction(program: Program, sizes: dict[str, float]) -> Direction:
    results = {n: name for name, n in program.results if program.nodes[n].op != "operand"}
    stages: list[int] = []
    for node in program.nodes:
        stages.append(max((stages[arg] for arg in node.args), default=0) + (node.op in REDUCTIONS))
    return Direction(
        sum(sizes.get(name, 0) for name in program.operands),
        sum(sizes.get(name, 0) for name in results.values()),
        instructions_for(program.nodes, results),
        max(stages),
        tuple(program.operands),
    )


def _spare(move: Move) -> float:
    """Returns the elements that its parts have beyond those of the whole, for each of those."""
    return move.stored / math.prod(move.shape) - 1


def parameters_of(region: Region) -> list[Shape]:
    """Returns the shapes of the operands that have a value for each column or channel."""
    axes, shape = region.geometry.axes, region.shape
    shapes = (
        placement.shape
        for name, placement in region.operands
        if name in ("scale", "bias") or (placement.shape != shape and name not in ("mask", *SEEDS))
    )
    return [own for own in shapes if all(own[axis] == shape[axis] for axis in axes)]


def _sizes(region: Region, mapped: int) -> RowSizes | SlabSizes:
    geometry, shape, parameters = region.geometry, region.shape, parameters_of(region)
    if isinstance(geometry, Rows):
        *rows, width = merged_shape(geometry, shape, shape)
        tables = (math.prod(merged_shape(geometry, other, shape)[:-1]) for other in parameters)
        return RowSizes(mapped * math.prod(rows), width, max(tables, default=0))
    *leading, batch, outer, channels, inner = merged_shape(geometry, shape, shape)
    samples = mapped * math.prod(leading)
    if geometry.group:
        slabs = samples * batch, outer, channels, inner
    elif channels == 1:  # The built kernels take this as one plane.
        slabs = samples, 1, 1, batch * outer * inner
    else:
        slabs = samples, batch * outer, channels, inner
    return SlabSizes(*slabs, geometry.group or 1, bool(parameters))
