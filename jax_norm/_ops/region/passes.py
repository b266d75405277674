"""Makes a differentiable call of a region's program, on either skeleton."""

import abc
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_norm._ops.region.options import Type
from jax_norm._primitive.gradient import with_gradient
from jax_norm._primitive.kernel import Arrays, Names
from jax_norm._region.backward import Saved, backward, choose_saved, gradient_name, with_saved
from jax_norm._region.program import Program


@dataclasses.dataclass(frozen=True)
class Description:
    """A program, and the dtypes that its nodes do not record.

    Attributes:
      results: The dtype of each result. One that is a row's maximum has no gradient here.
      inputs_of_norms: The nodes that a norm normalizes, with the dtypes that they are rounded to.
    """

    program: Program
    results: tuple[tuple[str, np.dtype], ...]
    inputs_of_norms: tuple[tuple[int, np.dtype], ...]
    demands_kernel: bool
    has_mask: bool


class Programs(NamedTuple):
    """The two directions. Forward also writes what backward needs, and `types` has its results'."""

    forward: Program
    backward: Program
    types: dict[str, Type]


class Passes(abc.ABC):
    """The input "x" has the full shape, and the others broadcast against it."""

    def __init__(self, description: Description, inputs: Arrays) -> None:
        self.description, self.shape = description, inputs["x"].shape
        self.types = {name: Type.of(array, inputs["x"]) for name, array in inputs.items()}
        nodes, results = description.program.nodes, description.program.results
        self.given = tuple(name for name, number in results if nodes[number].op != "row_max")

    @abc.abstractmethod
    def programs(self, wanted: Names) -> Programs:
        """For a backward pass that gives the gradients of those inputs."""

    @abc.abstractmethod
    def run(
        self,
        program: Program,
        operands: Arrays,
        gradients: Arrays,
        types: dict[str, Type],
        wanted: Names,
    ) -> Arrays:
        """Computes the results that `types` names. The first operand has x's shape."""

    def call(self, inputs: Arrays, mapped_axes: Sequence[tuple[Hashable, int]] = ()) -> Arrays:
        return with_gradient(self._forward, self._backward, mapped_axes)(inputs)

    def differentiate(
        self, program: Program, wanted: Names, candidates: Mapping[int, np.dtype]
    ) -> tuple[Program, Program, Saved]:
        """Returns forward, backward, and what the one keeps for the other."""
        sizes = {number: dtype.itemsize for number, dtype in candidates.items()}
        given = self.given if wanted else ()
        saved = choose_saved(program, given, wanted, self.bytes_of(self.types), sizes)
        return with_saved(program, saved), backward(program, given, wanted, saved), saved

    @staticmethod
    def bytes_of(types: Mapping[str, Type]) -> dict[str, int]:
        """For each element of x, in the arrays of x's size."""
        return {name: own.dtype.itemsize for name, own in types.items() if all(own.varies)}

    def _forward(self, inputs: Arrays, wanted: Names) -> tuple[Arrays, Arrays]:
        forward, backward, types = self.programs(wanted)
        results = self.run(forward, {"x": inputs["x"]} | inputs, {}, types, wanted)
        outputs = {name: results[name] for name, _ in self.description.results}
        needed = backward.operands
        kept = {name: array for name, array in (inputs | results).items() if name in needed}
        if wanted and not any(array.shape == self.shape for array in kept.values()):
            kept["x"] = inputs["x"]  # It only gives backward its shape.
        return outputs, kept

    def _backward(self, kept: Arrays, gradients: Arrays, wanted: Names) -> Arrays:
        program = self.programs(wanted).backward
        first = max(kept, key=lambda name: kept[name].shape == self.shape)
        given = {gradient_name(name): gradients[name] for name in self.given}

        # A gradient that equals one that is given, or another that is wanted, is not written.
        types = {name: Type.of(array, kept[first]) for name, array in given.items()}
        sources = {(program.operands.get(n), own): n for n, own in types.items() if all(own.varies)}
        names = {
            name: sources.setdefault((number, self.types[name]), gradient)
            for name, (gradient, number) in zip(wanted, program.results, strict=True)
        }
        written = {own: self.types[name] for name, own in names.items() if own not in given}
        results: dict[str, Any] = dict(given)
        if written:
            results |= self.run(
                program.only(written), {first: kept[first]} | kept, given, written, wanted
            )
        return {name: results[own] for name, own in names.items()}


def types_of_call(
    x: Any, gradients: Arrays, results: dict[str, Type]
) -> tuple[tuple[str, Type], ...]:
    return (*((name, Type.of(array, x)) for name, array in gradients.items()), *results.items())
