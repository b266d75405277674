"""What a region's marker records.

The arrays around a region may have other shapes than its program sees, so it reshapes them.
"""

import dataclasses
from typing import Literal, NamedTuple

import jax
import numpy as np

from jax_norm._ops.broadcasting import fill
from jax_norm._ops.region.passes import Description

Shape = tuple[int, ...]

# The columns that a value covers: all, those in pairs, the others, or one column of each pair.
Part = Literal["whole", "paired", "rest", "half"]


class Operand(NamedTuple):
    """An array is reshaped to `view`, broadcast to `filled`, and reshaped to `shape`.

    If it covers only a `part` of the row, it is then padded with zeros. A half goes into the first
    column of each pair.
    """

    view: Shape
    filled: Shape
    shape: Shape
    part: Part = "whole"


class Result(NamedTuple):
    name: str  # In the program.
    shape: Shape
    dtype: np.dtype
    max_axes: Shape | None = None  # For a maximum, the axes of x that it is taken over.
    is_moment: bool = False  # Whether it is one of batch norm's `Moments`.


@dataclasses.dataclass(frozen=True)
class Region:
    description: Description
    operands: tuple[tuple[str, Operand], ...]
    results: tuple[Result, ...]
    norms: tuple[tuple[str, tuple[str, ...]], ...]  # For reports: their names and neighbours.

    def __repr__(self) -> str:
        names = ", ".join(name for name, _ in self.norms)
        return f"Region({names}, {len(self.description.program.nodes)} nodes)"


def place(array: jax.Array, own: Operand) -> jax.Array:
    return fill(array.reshape(own.view), own.filled).reshape(own.shape)
