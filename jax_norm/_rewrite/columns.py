"""Follows the steps that take a row apart and put it together again, as RoPE does.

However they are spelled, such steps only move columns. So each runs here on arrays of labels, and
the result must be one of the few *parts* of a row that a region knows.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn

from jax_norm._region.from_jaxpr import Unsupported
from jax_norm._region.pairs import Pairing
from jax_norm._region.program import Builder
from jax_norm._region.region import Part
from jax_norm._rewrite.steps import shape


class Value(NamedTuple):
    """A node, of which only one part of the row counts. An array holds those columns in order."""

    node: int
    part: Part = "whole"


def candidates(eqns: Sequence[JaxprEqn], rows: tuple[int, ...]) -> Iterator[Pairing]:
    """Returns the pairings that these steps could have, judging by the widths of their values.

    A thread moves four columns at once, and needs their partners in another such vector.
    """
    width = rows[-1]
    widths = {math.prod(shape(var)[len(rows) - 1 :]) for eqn in eqns for var in eqn.outvars}
    for columns in sorted({2 * half for half in widths if 2 * half <= width}, reverse=True):
        if columns % 8 == 0 and width % 8 == 0:
            yield Pairing(interleaved=False, columns=columns)
        if width % 4 == 0:
            yield Pairing(interleaved=True, columns=columns)


class Columns:
    def __init__(self, builder: Builder, pairing: Pairing, rows: tuple[int, ...]) -> None:
        self.builder, self.lead, self.width = builder, len(rows) - 1, rows[-1]
        self.rows = rows[:-1]
        paired = np.arange(pairing.columns)
        first, second = paired.reshape(-1, 2).T if pairing.interleaved else paired.reshape(2, -1)
        self.sides = first, second
        self.parts: dict[Part, np.ndarray] = {"whole": np.arange(self.width), "half": first}
        if pairing.columns < self.width:
            self.parts |= {"paired": paired, "rest": np.arange(pairing.columns, self.width)}

    def apply(self, eqn: JaxprEqn, args: Sequence[Value]) -> list[Value]:
        if any(shape(var)[: self.lead] != self.rows for var in (*eqn.invars, *eqn.outvars)):
            raise Unsupported
        # A label is the argument's number times the width, plus the column.
        labels = [
            (i * self.width + self.parts[arg.part]).reshape(
                [1] * self.lead + [*shape(var)[self.lead :]]
            )
            for i, (arg, var) in enumerate(zip(args, eqn.invars, strict=True))
        ]
        return [self._value_of(moved.ravel(), args) for moved in self._move(eqn, labels)]

    def _move(self, eqn: JaxprEqn, labels: list[np.ndarray]) -> list[np.ndarray]:
        params = eqn.params
        match eqn.primitive.name:
            case "slice":
                strides = params["strides"] or [1] * labels[0].ndim
                index = [*map(slice, params["start_indices"], params["limit_indices"], strides)]
                return [labels[0][tuple([slice(None)] * self.lead + index[self.lead :])]]
            case "split":
                if params["axis"] < self.lead:
                    raise Unsupported
                return np.split(labels[0], np.cumsum(params["sizes"])[:-1], params["axis"])
            case "concatenate":
                return [np.concatenate(labels, params["dimension"])]
        if params["axis"] < self.lead:
            raise Unsupported
        return [np.stack(labels, params["axis"])]

    def _value_of(self, labels: np.ndarray, args: Sequence[Value]) -> Value:
        apply, zero = self.builder.apply, self.builder.constant(0)

        def one(labels: np.ndarray, columns: np.ndarray, is_half: bool = False) -> int | None:
            """Returns the argument's node, if the labels are just these columns of one argument."""
            number = labels[0] // self.width if len(labels) else 0
            is_same = np.array_equal(labels, number * self.width + columns)
            return (
                args[number].node if is_same and (args[number].part == "half") == is_half else None
            )

        def half(labels: np.ndarray) -> int | None:
            for side, columns in enumerate(self.sides):
                if (node := one(labels, columns)) is not None:
                    return apply("part", node, param=side)
            return one(labels, self.sides[0], is_half=True)

        def paired(labels: np.ndarray) -> int | None:
            if (node := one(labels, np.arange(len(labels)))) is not None:
                return node
            first, second = (half(labels[columns]) for columns in self.sides)
            return None if first is None or second is None else apply("whole", first, second, zero)

        def either(if_paired: int | None, otherwise: int | None, part: Part) -> Value:
            if if_paired is None or otherwise is None:
                raise Unsupported
            sides = (
                zero if if_paired == zero else apply("part", if_paired, param=i) for i in (0, 1)
            )
            return Value(apply("whole", *sides, otherwise), part)

        count, rest = 2 * len(self.sides[0]), self.parts.get("rest")
        if (node := half(labels)) is not None:
            return Value(node, "half")
        if rest is None:
            if len(labels) != count or (node := paired(labels)) is None:
                raise Unsupported
            return Value(node)
        # The columns outside a part are set to 0, so that no gradient comes back through them.
        if (node := one(labels, rest)) is not None:
            return either(zero, node, "rest")
        if len(labels) == count:
            return either(paired(labels), zero, "paired")
        if len(labels) != self.width:
            raise Unsupported
        return either(paired(labels[:count]), one(labels[count:], rest), "whole")
