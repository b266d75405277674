"""Chooses the tile of a kernel with turned arrays. src/device/region/row_tile.cuh has the terms."""

from collections.abc import Iterator
from typing import NamedTuple

from jax_norm._region.arrays import is_symbolic
from jax_norm._region.index_maps import BLOCK

_MAX_WIDTH = 1024  # A wider row's band has more threads than a block can.
_MAX_THREADS = 512  # As in src/device/row/plan.h.
_MAX_BANDS = 8
_BEST_THREADS = 256
_BEST_RUN_BYTES = 64  # Shorter runs waste much of L2's rate, and longer ones gain little.
_MAX_PATCH_BYTES = 128  # For all layers, in a thread's registers.


class Tile(NamedTuple):
    rows_per_layer: int
    layers: int


def can_have_a_tile(width: int) -> bool:
    """Returns whether a band of such rows fits a block, and each row starts on a whole vector."""
    return not is_symbolic((width,)) and width <= _MAX_WIDTH and width % 4 == 0


def tiles(threads_per_row: int, element_bytes: int, patch_bytes: int) -> Iterator[Tile]:
    """Yields the possible tiles, from the best to the one that needs the least shared memory."""
    blocks = {BLOCK << i: (BLOCK << i) * threads_per_row for i in range(_MAX_BANDS.bit_length())}
    possible = [rows for rows, n in blocks.items() if n % 32 == 0 and n <= _MAX_THREADS]
    for rows in reversed(
        [rows for rows in possible if blocks[rows] <= _BEST_THREADS] or possible[:1]
    ):
        for layers in (4, 2, 1):
            is_needed = rows * layers * element_bytes <= _BEST_RUN_BYTES
            if layers == 1 or (is_needed and layers * patch_bytes <= _MAX_PATCH_BYTES):
                yield Tile(rows, layers)
