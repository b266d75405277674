"""Index maps: where a move finds each element, as strides that a kernel can follow.

The whole's elements are numbered in row-major order, and that number is written in digits, one for
each `Axis` of a map. Those need not be the array's axes: a reshape changes no map. For example, a
whole of (2, 3, 64) that joins two parts of (2, 3, 32) has these two maps:

    base   0, axes (size 6, stride 32), (size 64, stride 1, digits  0 to 32)
    base -32, axes (size 6, stride 32), (size 64, stride 1, digits 32 to 64)
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from jax_norm._region.arrays import Shape, is_symbolic
from jax_norm._region.moves import Kind, Move

# So many adjacent elements always move together, which makes whole vectors for every kernel.
BLOCK = 8

_SHORTEST_RUN = 32  # Of adjacent elements. DRAM would waste much of its rate on shorter ones.
_MAX_ELEMENTS = BLOCK << 31  # A kernel numbers the blocks in 32 bits.


class Axis(NamedTuple):
    """One digit. The part has the elements whose digit is at least `start`, and below `stop`."""

    size: int
    stride: int
    start: int
    stop: int

    @classmethod
    def full(cls, size: int, stride: int) -> "Axis":
        return cls(size, stride, 0, size)

    @property
    def taken(self) -> int:
        return self.stop - self.start


class IndexMap(NamedTuple):
    """An element's index in one part is `base`, plus each of its digits times that one's stride."""

    base: int
    axes: tuple[Axis, ...]


class Gap(NamedTuple):
    """Elements that a part has to spare: `rows` runs of `width`, which start `pitch` apart."""

    start: int
    width: int
    pitch: int
    rows: int


class _NoMap(Exception):
    """A step cuts through a digit of an earlier one."""


@functools.lru_cache(maxsize=1024)
def index_maps(move: Move) -> tuple[IndexMap, ...] | None:
    """Returns the map of each part, or None if the move has no such maps."""
    if any(is_symbolic(shape) or 0 in shape for shape in (move.shape, *move.parts)):
        return None
    try:
        return tuple(found._replace(axes=_merged(found.axes)) for found in _maps(move))
    except _NoMap:
        return None


def is_contiguous(move: Move) -> bool:
    """Returns whether the whole is one run of adjacent elements, which needs no copy anyway."""
    maps = index_maps(move) or ()
    return len(maps) == 1 and [axis.stride for axis in maps[0].axes] in ([], [1])


def can_read(move: Move) -> bool:
    """Returns whether a kernel can find the whole's vectors in the parts."""
    maps = index_maps(move)
    if not maps or any(math.prod(shape) >= _MAX_ELEMENTS for shape in (move.shape, *move.parts)):
        return False
    return all(map(_keeps_blocks, maps))


def can_write(move: Move) -> bool:
    """Returns whether a kernel can put the whole's vectors into the parts, and clear the rest."""
    if not can_read(move) or (gaps := gaps_of(move)) is None:
        return False
    return all(size % BLOCK == 0 for some in gaps for gap in some for size in gap[:3])


def turned(move: Move) -> Move | None:
    """Returns the whole's transpose, if a kernel can find that one's vectors and not the whole's.

    The whole counts as a matrix, with its last axis as the columns.
    """
    if can_read(move) or is_symbolic(move.shape) or math.prod(move.shape[:-1]) % BLOCK:
        return None
    transpose = move.reshaped((math.prod(move.shape[:-1]), move.shape[-1])).transposed((1, 0))
    return transpose if can_read(transpose) else None


def gaps_of(move: Move) -> list[list[Gap]] | None:
    """Returns the gaps of each part, which may overlap each other, or None if it has none such."""
    pairs = zip(index_maps(move) or (), move.parts, strict=True)
    try:
        return [[*_gaps(index_map, math.prod(shape))] for index_map, shape in pairs]
    except _NoMap:
        return None


def _gaps(index_map: IndexMap, size: int) -> Iterable[Gap]:
    """Yields what lies before and after the map's box of elements, along each of its axes."""
    first = index_map.base + sum(axis.start * axis.stride for axis in index_map.axes)
    in_memory = sorted(index_map.axes, key=lambda axis: -axis.stride)
    pitch = size
    for count, stride, *_ in _merged(Axis.full(a.taken, a.stride) for a in in_memory):
        start = first % pitch // stride * stride
        stop = start + count * stride
        if pitch % stride or stop > pitch:
            raise _NoMap
        gaps = Gap(0, start, pitch, size // pitch), Gap(stop, pitch - stop, pitch, size // pitch)
        yield from (gap for gap in gaps if gap.width)
        pitch = stride
    if pitch != 1:
        raise _NoMap


def _keeps_blocks(index_map: IndexMap) -> bool:
    """Returns whether each block of the whole is an aligned block of the part, in a long run."""
    if not index_map.axes:
        return False
    *outer, last = index_map.axes
    sizes = index_map.base, last.size, last.start, last.stop, *(axis.stride for axis in outer)
    return last.stride == 1 and last.taken >= _SHORTEST_RUN and not any(n % BLOCK for n in sizes)


def _merged(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """Returns the fewest digits that say the same."""
    merged: list[Axis] = []
    for axis in axes:
        if merged and axis.taken == axis.size and merged[-1].stride == axis.size * axis.stride:
            size, _, start, stop = merged.pop()
            merged.append(Axis(size * axis.size, axis.stride, start * axis.size, stop * axis.size))
        elif axis.size > 1:
            merged.append(axis)
    return tuple(merged)


def _by_axis(index_map: IndexMap, shape: Shape) -> list[list[Axis]]:
    """Returns the digits of each of the shape's axes. It splits one that spans several."""
    left, groups = [*_merged(index_map.axes)], []
    for size in reversed(shape):
        group: list[Axis] = []
        while size > 1:
            axis = left.pop()
            if size % axis.size:
                if any(n % size for n in (axis.size, axis.start, axis.stop)):
                    raise _NoMap
                start, stop = axis.start // size, axis.stop // size
                left.append(Axis(axis.size // size, axis.stride * size, start, stop))
                axis = Axis.full(size, axis.stride)
            group.insert(0, axis)
            size //= axis.size
        groups.append(group)
    return groups[::-1]


def _shifted(index_map: IndexMap, shape: Shape, shifts: Sequence[int], new: Shape) -> IndexMap:
    """Returns the map for an array of the `new` shape, where each index is larger by its shift."""
    base, axes = index_map.base, []
    for group, shift, size in zip(_by_axis(index_map, shape), shifts, new, strict=True):
        outer, *inner = group or [Axis.full(1, 0)]
        unit = math.prod(axis.size for axis in inner)
        if shift % unit or size % unit:
            raise _NoMap
        shift, size = shift // unit, size // unit
        start, stop = max(outer.start + shift, 0), min(outer.stop + shift, size)
        if start >= stop:  # Nothing is left of this part.
            raise _NoMap
        base -= shift * outer.stride
        axes += [Axis(size, outer.stride, start, stop), *inner]
    return IndexMap(base, tuple(axes))


def _transposed(move: Move, source: int, index_map: IndexMap) -> IndexMap:
    groups = _by_axis(index_map, move.sources[source].shape)
    return index_map._replace(axes=tuple(axis for i in move.param for axis in groups[i]))


def _sliced(move: Move, source: int, index_map: IndexMap) -> IndexMap:
    shifts = [-start for start in move.param]
    return _shifted(index_map, move.sources[source].shape, shifts, move.shape)


def _joined(move: Move, source: int, index_map: IndexMap) -> IndexMap:
    (axis,), shifts = move.param, [0] * len(move.shape)
    shifts[axis] = sum(earlier.shape[axis] for earlier in move.sources[:source])
    return _shifted(index_map, move.sources[source].shape, shifts, move.shape)


# Each takes a step, the number of one of its sources, and a map of that source.
_STEPS: dict[Kind, Callable[[Move, int, IndexMap], IndexMap]] = {
    "reshape": lambda move, source, index_map: index_map,
    "transpose": _transposed,
    "slice": _sliced,
    "join": _joined,
}


def _maps(move: Move) -> list[IndexMap]:
    if move.kind == "part":
        return [IndexMap(0, (Axis.full(math.prod(move.shape), 1),))]
    sources = enumerate(move.sources)
    return [_STEPS[move.kind](move, i, found) for i, source in sources for found in _maps(source)]
