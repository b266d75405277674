"""Everything that a generated slab kernel's source depends on. Sizes are left to run time.

src/device/slab/plan.h defines the terms. The first pass makes all of the program's reductions, and
the second writes its results of x's size.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping

import numpy as np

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
from jax_norm._backends.packing import Pooled, vector_axis
from jax_norm._backends.task import Shaped, Task
from jax_norm._region.arrays import Shape
from jax_norm._region.bits import BITS
from jax_norm._region.program import POOLS, Span, needed_for
from jax_norm._region.reductions import REDUCTIONS
from jax_norm._region.windows import Windows
from jax_norm._runtime import extension

STREAMED = (Role.INPUT, Role.POSITION, Role.REPEATED, Role.BITS)  # They pass through the tiles.

# These mirror src/device/slab/plan.h and src/host/region/slab_handler.cc.
_FEWEST_THREADS, _TABLE_BYTES, _MAX_PAIRS = 256, 16 << 10, 8

# A thread has registers for so many values of its channels. Beyond that, its vector is halved.
_CHANNEL_REGISTERS = 80


@dataclasses.dataclass(frozen=True)
class SlabSpec(BaseSpec):
    """A program, and the way that its arrays move.

    Attributes:
      planar: Whether x has an inner axis, along which its vectors then lie.
      ragged: Whether a plane may start inside a vector.
      gradients: The operands that are given gradients of x's size.
      windows: Those of its pooled arrays, if it has any. It is then compiled for x's `channels`.
    """

    vector_size: int
    planar: bool
    ragged: bool
    gradients: frozenset[str]
    windows: Windows | None = None
    channels: int = 0

    @property
    def pools(self) -> bool:
        """Whether its second pass goes over windows, and not over tiles."""
        return bool(self.with_role(Role.POOLED_OUTPUT))

    @property
    def has_cells(self) -> bool:
        """Whether it has a pooled gradient, so that both its passes go over cells."""
        return bool(self.with_role(Role.POOLED))

    @functools.cached_property
    def reductions(self) -> list[int]:
        return self.program.nodes_with_op(*REDUCTIONS)

    @property
    def sums(self) -> list[int]:
        """A program has either sums, or the moments of one value."""
        return self.program.nodes_with_op("row_sum")

    @property
    def pairs(self) -> int:
        return math.ceil(len(self.sums) / 2) or int(bool(self.reductions))

    @property
    def counts_values(self) -> bool:
        is_masked = any(len(self.program.nodes[number].args) > 1 for number in self.reductions)
        return is_masked or (self.ragged and bool(self.reductions) and not self.sums)

    @functools.cached_property
    def waiting(self) -> set[int]:
        """The nodes that cannot be computed until the first pass has ended."""
        return self.program.following(
            self.reductions + self.program.nodes_with_op(*POOLS) * bool(self.pairs)
        )

    @functools.cached_property
    def outputs(self) -> dict[int, int]:
        """The node of each result of x's size, by its buffer."""
        results = dict(self.program.results)
        outputs = self.with_role(Role.OUTPUT, Role.BITS_OUTPUT, Role.POOLED_OUTPUT)
        return {number: results[buffer.name] for number, buffer in outputs.items()}

    @property
    def applies(self) -> bool:
        """Whether there is a second pass. Otherwise the first writes any results of x's size."""
        return self.pools or not self.pairs or not self.waiting.isdisjoint(self.outputs.values())

    @functools.cached_property
    def passes(self) -> tuple[list[int], list[int]]:
        """The nodes that each pass computes for every element, and the others that those use."""
        nodes, outputs = self.program.nodes, [*self.outputs.values()]
        reduced = [arg for number in self.reductions for arg in nodes[number].args[:2]]
        per_channel = [number for number, node in enumerate(nodes) if node.span <= Span.ROW]
        goals = (reduced, outputs) if self.applies else (reduced + outputs, [])
        first, second = (sorted(needed_for(nodes, wanted, per_channel)) for wanted in goals)
        return first, second

    def per_channel(self, numbers: list[int]) -> list[int]:
        return [number for number in numbers if self.program.nodes[number].span == Span.ROW]

    def is_late(self, buffer: int) -> bool:
        """Returns whether only the second of two passes reads that input."""
        operand = self.program.operands[self.buffers[buffer].name]
        return bool(self.pairs) and operand not in self.passes[0]

    def elements(self, buffer: int) -> int:
        """Returns how many elements a streamed input has for one vector."""
        return 1 if self.buffers[buffer].role in (Role.REPEATED, Role.BITS) else self.vector_size

    def slots(self, late: bool) -> tuple[dict[int, int], int]:
        """Returns each input's place among a thread's bytes of a tile, and all those bytes.

        The widest come first, which keeps all aligned.
        """
        sizes = {
            number: max(self.elements(number) * buffer.dtype.itemsize, 4)
            for number, buffer in self.with_role(*STREAMED).items()
            if self.is_late(number) == late and not (buffer.is_steady or (late and self.windows))
        }
        slots, total = {}, 0
        for number in sorted(sizes, key=lambda number: -sizes[number]):
            slots[number], total = total, total + sizes[number]
        return slots, total if late else max(total, 4)

    @property
    def widest_input_bytes(self) -> int:
        inputs = self.with_role(Role.INPUT, Role.POSITION).values()
        return max([2, *(buffer.dtype.itemsize for buffer in inputs)])

    def fits(self, spare_bytes: int = 0) -> bool:
        """Returns whether the smallest block fits every chip, with so many more bytes a thread."""
        depth = min(64 // (self.vector_size * self.widest_input_bytes), 16)
        slot_bytes = self.slots(late=False)[1] + self.slots(late=True)[1] + spare_bytes
        tile_bytes = _FEWEST_THREADS * slot_bytes
        has_room = _TABLE_BYTES + depth * tile_bytes <= LEAST_SHARED_BYTES
        return has_room and len(self.buffers) <= MAX_BUFFERS and self.pairs <= _MAX_PAIRS


def spec_of(
    task: Task, operands: Mapping[str, Shaped], results: Mapping[str, Shaped]
) -> tuple[SlabSpec, int]:
    """Returns the spec for arrays of these types, and the number of copies of each channel."""
    shape, program = next(iter(operands.values())).shape, simplified(task.program)
    spans = {name: program.nodes[number].span for name, number in program.operands.items()}

    packings = {name: task.packing_of(name) for name in (*operands, *results)}
    pooled = {name: p.windows for name, p in packings.items() if isinstance(p, Pooled)}

    def operand_role(name: str, array: Shaped) -> Role:
        if name in pooled:
            return Role.POOLED
        if spans.get(name) != Span.ELEMENT:
            return Role.WORD if name in spans else Role.UNUSED
        if name == BITS or array.shape == shape:
            return Role.BITS if name == BITS else Role.INPUT
        return Role.REPEATED if array.shape[vector_axis(shape)] == 1 else Role.POSITION

    def result_role(name: str, array: Shaped) -> Role:
        if name in pooled:
            return Role.POOLED_OUTPUT
        is_word = (
            array.shape != shape or program.nodes[dict(program.results)[name]].op in REDUCTIONS
        )
        return Role.BITS_OUTPUT if name == BITS else Role.WORD_OUTPUT if is_word else Role.OUTPUT

    def buffer(name: str, role: Role, array: Shaped) -> Buffer:
        whole = task.slabs.channels_shape(shape) if role == Role.WORD else shape
        is_whole = role == Role.WORD and array.shape == whole
        is_indexed = role in (Role.WORD, Role.REPEATED, Role.POSITION) and not is_whole
        runs = len(varying_runs(array.shape, whole, len(shape))) if is_indexed else 0
        is_steady = role == Role.POSITION and array.shape[-3] == shape[-1] == 1
        return Buffer(name, role, array.dtype, is_whole, runs, is_steady=is_steady)

    buffers = tuple(
        buffer(name, role(name, array), array)
        for arrays, role in ((operands, operand_role), (results, result_role))
        for name, array in arrays.items()
    )
    buffers = with_parts(buffers, dict(task.moves))
    gradients = frozenset(n for n, t in task.types if n in operands and not t.packing)
    spec, copies = (
        SlabSpec(program, buffers, task.arithmetic, 8, shape[-1] > 1, False, gradients),
        1,
    )
    if pooled:
        spec = dataclasses.replace(spec, windows=next(iter(pooled.values())), channels=shape[-2])
    if (bits := {**operands, **results}.get(BITS)) is not None:
        size = math.prod(shape) // math.prod(bits.shape)
    else:
        size, copies = _choose_vectors(spec, shape, task.slabs.outer_axes)
    return dataclasses.replace(
        spec, vector_size=size, ragged=spec.planar and shape[-1] % size != 0
    ), copies


def _choose_vectors(spec: SlabSpec, shape: Shape, outer_axes: int) -> tuple[int, int]:
    wide = spec.with_role(Role.INPUT, Role.POSITION, Role.OUTPUT).values()
    first, second = map(spec.per_channel, spec.passes)
    # The second pass's own values take the registers of the partials.
    values = len(first) + max(2 * spec.pairs + spec.counts_values, len({*second} - {*first}))
    is_crowded = not spec.planar and 8 * values > _CHANNEL_REGISTERS
    is_wide = is_crowded or spec.real_words > 1 or any(b.dtype == np.float32 for b in wide)

    native, outer = extension.require().slab, -2 - outer_axes
    sizes = math.prod(shape[:outer]), math.prod(shape[outer:-2]), *shape[-2:]
    chosen = native.choose_vectorization(
        native.Shape(*sizes), spec.arithmetic.itemsize if is_wide else 2, True
    )
    return chosen.vector_size, chosen.copies
