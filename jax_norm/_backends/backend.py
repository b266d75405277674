"""What a back end supplies: what forward keeps, the calls of each direction, and their lowering."""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jax_norm._backends.task import ArrayType, RowSkeleton, Shaped, SlabSkeleton, Task
from jax_norm._region.arrays import Arrays, Names, Shape
from jax_norm._region.index_maps import can_read
from jax_norm._region.moves import Move
from jax_norm._region.pool import Pool
from jax_norm._region.program import Program
from jax_norm._region.region import Computation
from jax_norm._runtime.extension import Target

# Runs a task: (task, operands, the further operands that it is linear in, results) -> results.
RunTask = Callable[[Task, Arrays, Arrays, Names], Arrays]

# Runs a task whose arrays suit the kernel as they are: (task, operands, results) -> results.
Launch = Callable[[Task, Arrays, Names], Arrays]


@dataclasses.dataclass(frozen=True)
class Request:
    """A region's collapsed inputs, and the gradients that are wanted of them.

    Attributes:
      pool: On the slab skeleton, the channels that share statistics.
      devices: The number of devices over which XLA may split x.
    """

    computation: Computation
    shape: Shape
    types: Mapping[str, ArrayType]
    wanted: Names
    skeleton: RowSkeleton | SlabSkeleton
    pool: Pool
    devices: int

    @property
    def given(self) -> Names:
        """The results whose gradients backward gets."""
        return tuple(name for name, _ in self.computation.program.results) if self.wanted else ()


class Directions(NamedTuple):
    """Forward and backward.

    Attributes:
      types: Those of forward's results, which include what it writes for backward.
      kept: The inputs, and the results of forward, that backward gets.
    """

    forward: Program
    backward: Program
    types: dict[str, ArrayType]
    kept: frozenset[str]


class CustomCall(NamedTuple):
    """An arranged task in the terms of its handler.

    Attributes:
      operands: For each array that the handler takes, its name in the task.
      results: The same for the task's results.
      unused: The types of further results, which the kernel writes in any case.
      attributes: Returns them. For a generated kernel it waits for the compiler.
      written_last: The task's results that a launch writes which reads no operand. They may lie
        anywhere, even over an operand.
    """

    target: str
    operands: dict[str, str]
    results: dict[str, str]
    unused: dict[str, Shaped]
    attributes: Callable[[], dict[str, Any]]
    workspace_bytes: int
    written_last: Names = ()


class Backend(abc.ABC):
    """A family of kernels. Subclasses are frozen dataclasses, since they are part of a `Task`."""

    is_generated: ClassVar[bool] = False

    # While tracing.

    @abc.abstractmethod
    def directions(self, request: Request) -> Directions:
        """Derives backward, and chooses what forward keeps for it."""

    def call(
        self, task: Task, operands: Arrays, gradients: Arrays, results: Names, run: RunTask
    ) -> Arrays:
        """Runs a whole direction, by default as one task."""
        return run(task, operands, gradients, results)

    def handed_to_apply(self, program: Program, results: Iterable[str]) -> dict[str, int]:
        """Returns the values of channels from which a slab's second pass computes those results."""
        raise NotImplementedError

    # While lowering.

    @abc.abstractmethod
    def exceeded_limit(self, task: Task, operands: Mapping[str, Shaped]) -> str | None:
        """Names the kernel's size limit that the call exceeds, if any."""

    def xla_launches(self, task: Task, results: Names) -> int | None:
        """Returns XLA's launches for a call that serves no gradient, if it needs only 1 or 2."""
        return None

    @abc.abstractmethod
    def arrange(
        self, task: Task, operands: Arrays, results: Names, launch: Launch
    ) -> Arrays | None:
        """Computes the results by a launch on reshaped arrays. Returns None if they do not fit."""

    def moves_taken(
        self, task: Task, operands: Mapping[str, Shaped], results: Names
    ) -> tuple[tuple[str, Move], ...]:
        """Returns those of an arranged task's moves that its kernel can follow."""
        return tuple((name, move) for name, move in task.moves if can_read(move))

    @abc.abstractmethod
    def custom_call(
        self,
        task: Task,
        operands: Mapping[str, Shaped],
        results: Mapping[str, Shaped],
        target: Target,
    ) -> CustomCall:
        """Describes one of `arrange`'s launches. A generated kernel starts compiling."""


class Assignment(NamedTuple):
    """A back end that has taken a region, and the region in that back end's terms.

    Attributes:
      inputs: Makes the computation's operands from the region's collapsed ones.
      results: For each result of the region's program, its name in this computation.
    """

    backend: Backend
    computation: Computation
    inputs: Callable[[Arrays], Arrays]
    results: dict[str, str]


def bytes_per_element(types: Mapping[str, ArrayType]) -> dict[str, int]:
    """Returns the bytes for each element of x, in those of the arrays that have x's size."""
    return {name: np.dtype(t.dtype).itemsize for name, t in types.items() if all(t.varies)}
