"""A region: its computation, its geometry, and how the arrays around it are placed in that."""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Literal, NamedTuple

import numpy as np

from jax_norm._region.arrays import FLOAT32, Names, Shape
from jax_norm._region.geometry import Channels, Geometry
from jax_norm._region.moves import Move, part_names
from jax_norm._region.program import Program, needed_for, numbered
from jax_norm._region.windows import Windows

Implementation = Literal["cuda", "xla"] | None

# The columns that a value covers: all, those in pairs, the others, or one column of each pair.
Part = Literal["whole", "paired", "rest", "half"]

_INPUT = "input"


@dataclasses.dataclass(frozen=True)
class Computation:
    """A program, and the dtypes that its nodes do not record.

    Attributes:
      dtypes: That of each of the program's results.
      inputs_of_norms: The nodes that a norm normalizes, with the dtypes that hold them exactly.
      arithmetic: The dtype that all nodes compute in.
      windows: Those over which its result `POOLED` is pooled.
    """

    program: Program
    dtypes: tuple[tuple[str, np.dtype], ...]
    inputs_of_norms: tuple[tuple[int, np.dtype], ...]
    arithmetic: np.dtype = FLOAT32
    windows: Windows | None = None

    @classmethod
    def of(
        cls,
        program: Program,
        dtypes: Mapping[str, np.dtype],
        inputs_of_norms: Mapping[int, np.dtype],
        arithmetic: np.dtype = FLOAT32,
    ) -> "Computation":
        """Returns the computation of only those results of the program that `dtypes` names."""
        results = {name: dict(program.results)[name] for name in dtypes}
        needed = sorted(needed_for(program.nodes, results.values()))
        inputs = ((needed.index(n), dtype) for n, dtype in inputs_of_norms.items() if n in needed)
        return cls(program.with_results(results), (*dtypes.items(),), (*inputs,), arithmetic)

    def rewritten(self, rewrite: Callable[[Program], Program]) -> "Computation":
        """Returns the computation with another program for the same results."""
        program = rewrite(self.program_with_inputs())
        inputs = self.inputs_among(dict(program.results))
        return Computation.of(program, dict(self.dtypes), inputs, self.arithmetic)

    def program_with_inputs(self) -> Program:
        """Returns the program with its norms' inputs as further results. See `inputs_among`."""
        inputs = numbered((number for number, _ in self.inputs_of_norms), _INPUT)
        return dataclasses.replace(self.program, results=(*self.program.results, *inputs.items()))

    def inputs_among(self, results: Mapping[str, int]) -> dict[int, np.dtype]:
        """Returns `inputs_of_norms` in the numbers of a copy of `program_with_inputs`."""
        dtypes = numbered((dtype for _, dtype in self.inputs_of_norms), _INPUT)
        return {results[name]: dtype for name, dtype in dtypes.items()}


class Placement(NamedTuple):
    """An operand is reshaped to `view`, broadcast to `filled`, and reshaped to `shape`.

    If it covers only a `part` of the row, it is then padded with zeros. A half goes into the first
    column of each pair.
    """

    view: Shape
    filled: Shape
    shape: Shape
    part: Part = "whole"

    @classmethod
    def of(cls, shape: Shape) -> "Placement":
        """Returns the placement that only adds or removes axes of size 1."""
        return cls(shape, shape, shape)


class Result(NamedTuple):
    """One of the arrays that a region gives.

    Attributes:
      name: That of the program's result.
      spec: For each of its axes, the Explicit mesh axes that split it.
      max_axes: For a maximum, the axes of the region's shape that it is taken over.
      sum_axes: The same for a sum over several rows. The program gives that of each row.
      is_moment: Whether it is one of batch norm's `Moments`.
      part: Which of its parts, if the program's result has a move.
    """

    name: str
    shape: Shape
    dtype: np.dtype
    spec: tuple[Hashable, ...]
    max_axes: Shape | None = None
    is_moment: bool = False
    sum_axes: Shape | None = None
    part: int = 0


class Label(NamedTuple):
    """What `explain` calls one of a region's norms, and the neighbours that have joined it."""

    norm: str
    fused: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Region:
    """All that is static about one call.

    Attributes:
      operands: In the order of the call's arrays. The first is named "x", and is placed in the
        region's whole `shape`. The others broadcast to that.
      results: Those that are used.
      is_softmax: Whether it normalizes exponentials, as softmax and its losses do.
      is_decided: Whether the kernels have been weighed against XLA.
      reason: Why it takes the JAX path, if it does.
      warning: Why it could not take more neighbours, which a GPU's user should hear.
      remarks: For `explain`, why its nearest neighbours are left to XLA.
      moves: The name and the move of each array of x's size that lies in memory as parts.
      copied: The arrays that only its kernel needs in memory, as for a move that it cannot follow.
    """

    computation: Computation
    geometry: Geometry
    operands: tuple[tuple[str, Placement], ...]
    results: tuple[Result, ...]
    labels: tuple[Label, ...]
    implementation: Implementation = None
    is_softmax: bool = False
    is_decided: bool = False
    reason: str | None = None
    warning: str | None = None
    remarks: tuple[str, ...] = ()
    moves: tuple[tuple[str, Move], ...] = ()
    copied: Names = ()

    def __repr__(self) -> str:
        names = ", ".join(" + ".join([norm, *fused]) for norm, fused in self.labels)
        return f"Region({names}, {len(self.computation.program.nodes)} nodes)"

    @property
    def shape(self) -> Shape:
        return self.operands[0][1].shape

    @property
    def operand_names(self) -> list[str]:
        return [name for name, _ in self.operands]

    @property
    def array_names(self) -> Names:
        """The names of the call's arrays: its operands, or their parts."""
        return part_names(dict(self.moves), self.operand_names)

    @property
    def axis_names(self) -> tuple[Hashable, ...]:
        return self.geometry.axis_names if isinstance(self.geometry, Channels) else ()

    @property
    def gives_output(self) -> bool:
        """Whether the norm's output is used, and not only its moments or its total."""
        return self.results[0].name == self.computation.program.results[0][0]

    @property
    def is_final(self) -> bool:
        """Whether it has taken moves or pooling, and so can take nothing more."""
        return bool(self.moves or self.computation.windows)

    def without_unused_results(self) -> "Region":
        """Returns the region with a computation that gives no more than its `results`."""
        old, names = self.computation, {result.name for result in self.results}
        dtypes = {name: dtype for name, dtype in old.dtypes if name in names}
        new = Computation.of(old.program, dtypes, dict(old.inputs_of_norms), old.arithmetic)
        return dataclasses.replace(self, computation=dataclasses.replace(new, windows=old.windows))

    def with_first_axis(
        self, geometry: Geometry, size: int, varying: Collection[str], mesh_axes: Hashable
    ) -> "Region":
        """Returns the region with one more first axis, as vmap gives it.

        Args:
          geometry: The new geometry. Unless it maps that axis, the moments do not get it.
          varying: The operands that have the axis, as all with a move must. The others are the same
            along it.
          mesh_axes: The Explicit mesh axes that split it.
        """

        def placed(name: str, old: Placement) -> Placement:
            first = size if name in varying else 1
            return Placement(
                (first, *old.view), (first, *old.filled), (first, *old.shape), old.part
            )

        def longer(result: Result) -> Result:
            maxima, sums = (
                axes and tuple(axis + 1 for axis in axes)
                for axes in (result.max_axes, result.sum_axes)
            )
            shape, spec = (size, *result.shape), (mesh_axes, *result.spec)
            return result._replace(shape=shape, spec=spec, max_axes=maxima, sum_axes=sums)

        is_reduced = isinstance(geometry, Channels) and not geometry.mapped
        return dataclasses.replace(
            self,
            geometry=geometry,
            operands=tuple((name, placed(name, old)) for name, old in self.operands),
            results=tuple(r if r.is_moment and is_reduced else longer(r) for r in self.results),
            moves=tuple((name, move.with_first_axis(size)) for name, move in self.moves),
        )
