"""Everything that a generated kernel's source depends on. Most sizes are left to run time."""

import dataclasses
import functools
import math
from collections.abc import Mapping

from jax_norm._backends.codegen.broadcasts import varying_runs
from jax_norm._backends.codegen.buffers import (
    LEAST_SHARED_BYTES,
    MAX_BUFFERS,
    BaseSpec,
    Buffer,
    Role,
    with_parts,
)
from jax_norm._backends.codegen.simplify import simplified
from jax_norm._backends.packing import columns_with_phase
from jax_norm._backends.row.tile import Tile, tiles
from jax_norm._backends.task import RowSkeleton, Shaped, Task
from jax_norm._region.from_jaxpr import COMPUTED
from jax_norm._region.index_maps import BLOCK
from jax_norm._region.instructions import instructions_for
from jax_norm._region.program import Span

# These mirror src/device/row/plan.h, for a kernel that computes in float32.
_ELEMENTS = 16
_UNIT_BYTES = 16
_UNIT_STRIDE = 32 * _UNIT_BYTES
_EXCHANGE_BYTES = 2560
_FEWEST_THREADS = 64

_MAX_SUMS, _MOST_START_ROWS = 12, 1024

# Up to this many threads, a row is always best kept in one block.
_ONE_BLOCK_THREADS = 256
ONE_BLOCK_WIDTH = _ONE_BLOCK_THREADS * _ELEMENTS

# A column sum takes 16 of a thread's 128 registers, so any further ones go to shared memory.
_SUMS_IN_REGISTERS = 2

_SKELETON_INSTRUCTIONS = 10  # For each element: the copies, the reductions and the loop.

_SHORT = 24  # The nodes of a norm with a few cheap steps around it.


@dataclasses.dataclass(frozen=True)
class RowSpec(BaseSpec):
    """A program, and the way that its arrays move.

    Attributes:
      buffers: The operands and then the results. The sums come last.
      ragged: Whether rows may start inside a vector.
      pairs_all: Whether the program's pairs cover the whole row.
      one_block: Whether a row always fits one block.
      flat: Whether, in addition, the rows that share their tables are adjacent.
      in_pieces: Whether each warp reduces a piece of a row alone.
      lanes: The threads in a segment of a row or piece, or 0 if the planner chooses.
      segments: The segments of a row or piece, likewise.
      is_full: Whether a row has elements for all of those threads.
      tile: If it has turned arrays, the rows that a block works on. None if it cannot have one.
    """

    vector_size: int
    ragged: bool
    pairs_all: bool
    one_block: bool = False
    flat: bool = False
    in_pieces: bool = False
    lanes: int = 0
    segments: int = 0
    is_full: bool = False
    tile: Tile | None = None

    @property
    def elements(self) -> int:
        """Those of a row that one thread holds."""
        return _ELEMENTS // self.real_words

    def units(self, buffer: Buffer) -> int:
        """Returns the units that a thread's elements of an array fill."""
        return self.elements * buffer.dtype.itemsize // _UNIT_BYTES

    def turned(self, role: Role) -> dict[int, Buffer]:
        return {number: buffer for number, buffer in self.with_role(role).items() if buffer.turned}

    @functools.cached_property
    def slots(self) -> dict[int, int]:
        """For inputs and words, their offsets in a row's buffer. Tables and sums are numbered.

        For a turned result, it is the distance from its place back to the buffers.
        """
        slots, units = {}, 0
        for number, buffer in self.with_role(Role.INPUT).items():
            slots[number] = units * _UNIT_STRIDE
            units += self.units(buffer)
        for i, number in enumerate(self.with_role(Role.WORD)):
            unit, byte = divmod(i * self.arithmetic.itemsize, _UNIT_BYTES)
            slots[number] = (units + unit) * _UNIT_STRIDE + byte
        for role in (Role.TABLE, Role.SUM):
            slots |= {number: i for i, number in enumerate(self.with_role(role))}
        units = 0
        for number, buffer in self.turned(Role.OUTPUT).items():
            units += self.layers * self.units(buffer)
            slots[number] = units * _UNIT_STRIDE
        return slots

    @functools.cached_property
    def table_roundings(self) -> dict[str, int]:
        """For each table whose only use is a rounding, that node. The table is then stored so."""
        nodes, roundings = self.program.nodes, {}
        for buffer in self.with_role(Role.TABLE).values():
            operand = self.program.operands[buffer.name]
            users = [number for number, node in enumerate(nodes) if operand in node.args]
            is_result = operand in dict(self.program.results).values()
            if [nodes[number].op for number in users] == ["narrow"] and not is_result:
                roundings[buffer.name] = users[0]
        return roundings

    @property
    def layers(self) -> int:
        return self.tile.layers if self.tile else 1

    @property
    def layer_bytes(self) -> int:
        """The distance between the inputs of two layers in a buffer."""
        return self.buffer_units // self.layers * _UNIT_STRIDE

    @property
    def staged_units(self) -> int:
        return self.layers * sum(map(self.units, self.turned(Role.OUTPUT).values()))

    @property
    def buffer_units(self) -> int:
        inputs = sum(map(self.units, self.with_role(Role.INPUT).values()))
        word_bytes = len(self.with_role(Role.WORD)) * self.arithmetic.itemsize
        return self.layers * (inputs + math.ceil(word_bytes / _UNIT_BYTES))

    @property
    def shared_sums(self) -> int:
        """The first so many sums accumulate in shared memory."""
        return max(len(self.with_role(Role.SUM)) - _SUMS_IN_REGISTERS, 0)

    @property
    def resident_blocks(self) -> int:
        """The full blocks that the compiler must fit into a multiprocessor's registers.

        A kernel with a single input has few bytes in flight for each thread, and needs the most
        threads. Two blocks leave each thread 64 registers, which only a short program fits.
        """
        roles = [buffer.role for buffer in self.buffers]
        is_light = roles.count(Role.INPUT) == 1 and not {Role.SUM, Role.POSITION} & {*roles}
        is_light &= self.real_words == 1
        return (
            2
            if is_light and not (self.ragged or self.tile) and len(self.program.nodes) <= _SHORT
            else 1
        )

    @property
    def start_rows(self) -> int:
        """The rows that a thread needs to pay for its block's set-up.

        With a single input, a kernel is close to being limited by its instructions. If it also has
        tables to fill, its blocks are best kept for the whole launch.
        """
        if len(self.with_role(Role.INPUT)) == 1 and self.with_role(Role.TABLE):
            return _MOST_START_ROWS
        return 4 if self.in_pieces else 1  # A piece writes next to nothing, so its rows are short.

    @property
    def instructions(self) -> int:
        """A rough count for each element, which tells the planner whether they limit the kernel."""
        results = (number for _, number in self.program.results)
        return _SKELETON_INSTRUCTIONS + instructions_for(self.program.nodes, results)

    def fits(self, threads: int = _FEWEST_THREADS, rows: int = 1) -> bool:
        """Returns whether a block with that many threads on each of its rows fits every chip."""
        tables, sums = (len(self.with_role(role)) for role in (Role.TABLE, Role.SUM))
        totals = not self.tile  # A row that is streamed has those in its buffer too.
        in_use = 4 * self.shared_sums + self.staged_units + 2 * (self.buffer_units + totals)
        units = 4 * tables * 32 * math.ceil(threads / 32) + threads * rows * max(in_use, 4 * sums)
        has_room = _EXCHANGE_BYTES * self.real_words + units * _UNIT_BYTES <= LEAST_SHARED_BYTES
        return has_room and len(self.buffers) <= MAX_BUFFERS and sums <= _MAX_SUMS


def spec_of(task: Task, operands: Mapping[str, Shaped], results: Mapping[str, Shaped]) -> RowSpec:
    """Returns the spec of an arranged task, for arrays of these types."""
    assert isinstance(task.skeleton, RowSkeleton) and task.skeleton.rows is not None
    program, rows = task.program, task.skeleton.rows
    shape = next(iter(operands.values())).shape
    spans = {name: program.nodes[number].span for name, number in program.operands.items()}

    def operand_role(name: str, array: Shaped) -> Role:
        if spans.get(name) != Span.ELEMENT:
            return Role.WORD if name in spans else Role.UNUSED
        if array.shape == shape:
            return Role.INPUT
        is_shared = all(array.shape[axis] == 1 for axis in rows)
        return (
            Role.TABLE if is_shared and array.dtype in COMPUTED[task.arithmetic] else Role.POSITION
        )

    def result_role(name: str, array: Shaped) -> Role:
        if array.shape == shape:
            return Role.OUTPUT
        return Role.SUM if array.shape[-1] == shape[-1] else Role.WORD_OUTPUT

    buffers = tuple(
        Buffer(
            name,
            role(name, array),
            array.dtype,
            array.shape[:-1] == shape[:-1],
            len(varying_runs(array.shape, shape, len(shape) - 1)),
        )
        for arrays, role in ((operands, operand_role), (results, result_role))
        for name, array in arrays.items()
    )
    buffers = with_parts(buffers, dict(task.moves))
    width, pairing, words = shape[-1], program.pairing, task.real_words
    # A vector must not straddle the edge of a half.
    run = math.gcd(width, pairing.columns) // 2 if pairing and not pairing.interleaved else width
    has_floats = any(b.role in (Role.INPUT, Role.OUTPUT) and b.dtype.itemsize == 4 for b in buffers)
    vector_size = 8 if run % 8 == 0 and not has_floats and words == 1 else 4 // words
    pairs_all = pairing is not None and pairing.columns == width
    spec = RowSpec(
        simplified(program),
        buffers,
        task.arithmetic,
        vector_size,
        width * words % 4 != 0,
        pairs_all,
    )
    if task.skeleton.pieces:
        return dataclasses.replace(spec, in_pieces=True, lanes=32, segments=1)

    threads = math.ceil(columns_with_phase(width * words) / _ELEMENTS)
    if threads > _ONE_BLOCK_THREADS or not spec.fits(32 * math.ceil(threads / 32)):
        return spec
    lanes = _choose_lanes(spec, threads)
    segments = math.ceil(threads / lanes)
    spec = dataclasses.replace(
        spec,
        one_block=True,
        flat=not spec.ragged and math.prod(shape[rows.stop : -1]) == 1,
        lanes=lanes,
        segments=segments,
        is_full=lanes * segments * spec.elements == width,
    )
    has_bands = spec.flat and math.prod(shape[rows.start : rows.stop]) % BLOCK == 0
    return _with_a_tile(spec) if has_bands and (not pairing or pairing.interleaved) else spec


def _with_a_tile(spec: RowSpec) -> RowSpec:
    """Returns the spec with the best tile that fits, if it needs one and any does."""
    sizes = [buffer.dtype.itemsize for buffer in spec.buffers if buffer.turned]
    threads = spec.lanes * spec.segments
    for tile in tiles(threads, min(sizes), spec.elements * max(sizes)) if sizes else ():
        if (tiled := dataclasses.replace(spec, tile=tile)).fits(threads, tile.rows_per_layer):
            return tiled
    return spec


def _choose_lanes(spec: RowSpec, threads: int) -> int:
    """Returns the most lanes, unless fewer leave a tenth of the row's threads less idle."""

    def used(lanes: int) -> int:
        return lanes * math.ceil(threads / lanes)

    best = min(1 << (threads - 1).bit_length(), 32)
    for lanes in (16, 8):
        is_possible = threads <= lanes * lanes and spec.fits(math.lcm(used(lanes), 32))
        if lanes < best and is_possible and used(lanes) <= 0.9 * used(best):
            best = lanes
    return best
