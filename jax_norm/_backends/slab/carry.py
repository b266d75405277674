"""Chooses a value for a slab kernel's first pass to leave on chip for the second.

A tile that stays in shared memory has little room. So the value takes the slot of an input that the
second pass then no longer needs: an activation's gradient takes that of the given gradient.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp

from jax_norm._backends.codegen.buffers import Role
from jax_norm._backends.slab.spec import SlabSpec
from jax_norm._region.instructions import instructions_for
from jax_norm._region.program import Span, needed_for

SPARE_BYTES = 8  # See src/device/slab/carried_vector.cuh.

# In instructions an element. A smaller saving does not pay for the store, or for the spare slot.
_LEAST_SAVING, _LEAST_SAVING_WITH_A_SPARE = 6, 16


class Carried(NamedTuple):
    """A value, and the input that it overwrites.

    Attributes:
      saving: The instructions for each element that this spares the second pass.
      needs_spare: Whether the input's slot is too narrow, so that the tile gets one more.
      second_pass: The nodes that are left for the second pass, this one included.
    """

    saving: int
    node: int
    buffer: int
    needs_spare: bool
    second_pass: list[int]


def choose_carried(spec: SlabSpec) -> Carried | None:
    """Returns the choice that saves the most, if any saves enough."""
    if not (spec.pairs and spec.applies) or spec.windows or spec.slots(late=True)[0]:
        return None
    return max(_choices(spec), default=None)


def _choices(spec: SlabSpec) -> Iterator[Carried]:
    nodes, goals = spec.program.nodes, [*spec.outputs.values()]
    per_channel = [number for number, node in enumerate(nodes) if node.span <= Span.ROW]
    whole = instructions_for(nodes, goals, per_channel)
    for number in sorted({*spec.passes[0]} & {*spec.passes[1]} - {*per_channel}):
        left = needed_for(nodes, goals, [*per_channel, number])
        saving = whole - instructions_for(nodes, goals, [*per_channel, number])
        for buffer, (name, *_) in spec.with_role(Role.INPUT).items():
            if spec.program.operands[name] in left or not _is_a_whole_vector(spec, buffer, number):
                continue
            if _holds_exactly(spec, buffer, number):
                if saving >= _LEAST_SAVING:
                    yield Carried(saving, number, buffer, False, sorted(left))
            elif saving >= _LEAST_SAVING_WITH_A_SPARE and _suits_a_spare(spec, buffer, number):
                yield Carried(saving, number, buffer, True, sorted(left))


def _is_a_whole_vector(spec: SlabSpec, buffer: int, number: int) -> bool:
    """Returns whether the node is a float, and the input's slot has 16 bytes."""
    size = spec.elements(buffer) * spec.buffers[buffer].dtype.itemsize
    return size == 16 and not spec.program.nodes[number].is_bool


def _holds_exactly(spec: SlabSpec, buffer: int, number: int) -> bool:
    dtype, node = spec.buffers[buffer].dtype, spec.program.nodes[number]
    return dtype == spec.arithmetic or (node.op, node.param) == ("narrow", dtype.name)


def _suits_a_spare(spec: SlabSpec, buffer: int, number: int) -> bool:
    """Returns whether the tile has room for a spare slot, and 24 bits are enough for the node.

    They are for a gradient that has passed a step which may be approximated anyway, on its way to
    results in bfloat16.
    """
    name, nodes = spec.buffers[buffer].name, spec.program.nodes
    if name not in spec.gradients or spec.vector_size != 8 or not spec.fits(SPARE_BYTES):
        return False
    on_the_way = spec.program.following([spec.program.operands[name]]) & needed_for(nodes, [number])
    is_narrow = all(spec.buffers[output].dtype == jnp.bfloat16 for output in spec.outputs)
    return is_narrow and any(nodes[step].coarse for step in on_the_way)
