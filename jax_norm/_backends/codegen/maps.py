"""Prints the index maps of a kernel's moved arrays. src/device/region/moves.cuh uses them.

Their sizes are compiled in, which makes each digit cost only a multiplication and a shift.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from jax_norm._backends.codegen.buffers import Buffer, Role
from jax_norm._backends.codegen.expressions import type_of
from jax_norm._region.index_maps import BLOCK, Axis, IndexMap, gaps_of, index_maps
from jax_norm._region.moves import rest_name


def type_and_map(buffers: Sequence[Buffer], number: int) -> str:
    """Returns the template arguments with which an Op reads or writes an array of x's size."""
    buffer = buffers[number]
    return type_of(buffer.dtype) + (f", Map{number}" if buffer.move else "")


def map_definitions(buffers: Sequence[Buffer]) -> Iterator[str]:
    for number, buffer in enumerate(buffers):
        if buffer.move and buffer.role != Role.REST:
            maps = index_maps(buffer.turned or buffer.move) or ()
            yield f"struct Map{number} {{ __device__ static Spot find(uint32_t block) {{"
            for part, index_map in enumerate(maps):
                yield _find_in_part(part, index_map, is_last=part == len(maps) - 1)
            yield "} };"


def gap_clearing(buffers: Sequence[Buffer]) -> Iterator[str]:
    """Yields the statements that write zeros where the results' parts have elements to spare."""
    names = {buffer.name for buffer in buffers}
    for number, buffer in enumerate(buffers):
        if buffer.move and buffer.role == Role.OUTPUT and rest_name(buffer.name) not in names:
            for part, gaps in enumerate(gaps_of(buffer.turned or buffer.move) or ()):
                for start, width, pitch, rows in gaps:
                    sizes = f"{start // BLOCK}, {width // BLOCK}, {pitch // BLOCK}, {rows}"
                    yield f"clear_gap<{type_of(buffer.dtype)}, {sizes}>({number + part});"


def needs_of_maps(buffers: Sequence[Buffer]) -> dict[str, np.ndarray]:
    """Returns the attributes that give the handler x's shape, and the parts' sizes to check."""
    moves = {number: buffer.move for number, buffer in enumerate(buffers) if buffer.move}
    sizes = np.zeros(len(buffers), np.int64)
    for number, move in moves.items():
        sizes[number : number + len(move.parts)] = [*map(math.prod, move.parts)]
    shapes = [np.array(move.shape, np.int64) for move in moves.values()]
    return {"shape": shapes[0], "part_sizes": sizes} if moves else {}


def _find_in_part(part: int, index_map: IndexMap, is_last: bool) -> str:
    """Returns the statement for one part. What no earlier part has, the last must have."""
    *outer, last = index_map.axes
    axes = [axis._replace(stride=axis.stride // BLOCK) for axis in outer]
    axes.append(Axis(last.size // BLOCK, 1, last.start // BLOCK, last.stop // BLOCK))
    tests, terms = [], [f"{index_map.base // BLOCK % 2**32}u"]
    for i, axis in enumerate(axes):
        digit = f"block / {math.prod(inner.size for inner in axes[i + 1 :])}u"
        digit += f" % {axis.size}u" if i else ""
        terms.append(f"{digit} * {axis.stride}u")
        if axis.taken < axis.size and not is_last:
            tests.append(f"{digit} - {axis.start}u < {axis.taken}u")
    found = f"return {{{part}, {' + '.join(terms)}}};"
    return f"if ({' && '.join(tests)}) {found}" if tests else found
