"""Says which element of a source array stands at each position of a view of it.

A view is what reshapes, transposes and broadcasts make. Its indexing is a few *digits*, as in a
number with mixed bases: the element at the flat position p is the source's at

    sum(p // digit.stride % digit.size * digit.source for digit in indexing)

Reshaping a view leaves this as it is, and so does an axis of size 1. Digits are kept as few as
possible, so two views show the same elements exactly if their indexings are equal.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jax_norm._region.arrays import Shape


class NotProved(Exception):
    """The algebra cannot follow this step. The message, if there is one, is for `explain`."""


class Digit(NamedTuple):
    stride: int
    size: int
    source: int  # Its stride in the source.


Indexing = tuple[Digit, ...]  # From the largest stride to the smallest.


def whole(size: int) -> Indexing:
    """Returns the indexing of the source itself."""
    return (Digit(1, size, 1),) if size > 1 else ()


def count(digits: Iterable[Digit]) -> int:
    """Returns how many of the source's elements they reach."""
    return math.prod(digit.size for digit in digits)


def strides_of(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def merged(digits: Iterable[Digit]) -> Indexing:
    result: list[Digit] = []
    for digit in sorted(digits):
        last = result[-1] if result else None
        if last and (digit.stride, digit.source) == (
            last.stride * last.size,
            last.source * last.size,
        ):
            result[-1] = last._replace(size=last.size * digit.size)
        else:
            result.append(digit)
    return tuple(reversed(result))


def in_source(digits: Iterable[Digit]) -> Indexing:
    """Returns the same digits, as they lie in the source itself."""
    return merged(digit._replace(stride=digit.source) for digit in digits)


@functools.lru_cache(maxsize=4096)
def by_axis(indexing: Indexing, shape: Shape) -> tuple[Indexing, ...]:
    """Returns the digits along each axis of a view of that shape."""
    strides = strides_of(shape)
    digits = _cut(indexing, strides, "stride")
    return tuple(
        tuple(digit for digit in digits if stride <= digit.stride < stride * size)
        for stride, size in zip(strides, shape, strict=True)
    )


def parts_of_axes(indexing: Indexing, shape: Shape) -> list[list[tuple[int, bool]]]:
    """Returns each axis as its digits and their gaps: a size, and whether it is a digit's."""
    axes = []
    for digits, stride, size in zip(
        by_axis(indexing, shape), strides_of(shape), shape, strict=True
    ):
        parts, top = [], stride * size
        for digit in digits:
            parts += [(top // (digit.stride * digit.size), False), (digit.size, True)]
            top = digit.stride
        axes.append([*parts, (top // stride, False)])
    return axes


def varying_axes(indexing: Indexing, shape: Shape) -> set[int]:
    return {axis for axis, digits in enumerate(by_axis(indexing, shape)) if digits}


class Move(NamedTuple):
    """A broadcast, a transpose, or the removal of axes."""

    old: Shape
    new: Shape
    axes: tuple[int | None, ...]  # The new axis for each old one. None drops it, with its digits.

    def __call__(self, indexing: Indexing) -> Indexing:
        before, after = strides_of(self.old), strides_of(self.new)
        return merged(
            digit._replace(stride=digit.stride // stride * after[axis])
            for digits, stride, axis in zip(
                by_axis(indexing, self.old), before, self.axes, strict=True
            )
            if axis is not None
            for digit in digits
        )


def separate(indexing: Indexing, part: Indexing) -> tuple[Indexing, Indexing]:
    """Returns the digits that are not in a part of the source's digits, and those that are."""
    ranges = [(digit.source, digit.source * digit.size) for digit in part]
    digits = _cut(indexing, [bound for pair in ranges for bound in pair], "source")
    inside = [d for d in digits if any(start <= d.source < end for start, end in ranges)]
    return merged(d for d in digits if d not in inside), merged(inside)


def _cut(indexing: Indexing, bounds: Sequence[int], field: str) -> Indexing:
    """Splits digits until none straddles a bound, which is a value of that field."""
    digits = list(indexing)
    for bound in bounds:
        for index, digit in reversed(list(enumerate(digits))):
            start = getattr(digit, field)
            end = start * digit.size
            if any(max(edge, bound) % min(edge, bound) for edge in (start, end)):
                raise NotProved("a reshape mixes its axes")
            if start < bound < end:
                low = bound // start
                high = Digit(digit.stride * low, digit.size // low, digit.source * low)
                digits[index : index + 1] = high, digit._replace(size=low)
    return tuple(digits)
