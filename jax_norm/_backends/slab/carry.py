"""Chooses a value for a slab kernel's first pass to leave on chip for the second.

A tile that stays in shared memory has no spare room. So the value takes the slot of an input that
the second pass then no longer needs: an activation's gradient takes that of the given gradient.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp

from jax_norm._backends.codegen.buffers import Role
from jax_norm._backends.slab.spec import SlabSpec
from jax_norm._region.arrays import FLOAT32
from jax_norm._region.instructions import instructions_for
from jax_norm._region.program import Span, needed_for

_LEAST_SAVING = 6  # In instructions an element. A smaller one does not pay for the store.


class Carried(NamedTuple):
    """A value, and the input that it overwrites.

    Attributes:
      saving: The instructions for each element that this spares the second pass.
      second_pass: The nodes that are left for that pass, this one included.
    """

    saving: int
    node: int
    buffer: int
    second_pass: list[int]


def choose_carried(spec: SlabSpec) -> Carried | None:
    """Returns the choice that saves the most, if any saves enough."""
    if not (spec.pairs and spec.applies) or spec.slots(late=True)[0]:
        return None
    best = max(_choices(spec), default=None)
    return best if best and best.saving >= _LEAST_SAVING else None


def _choices(spec: SlabSpec) -> Iterator[Carried]:
    nodes, goals = spec.program.nodes, [*spec.outputs.values()]
    per_channel = [number for number, node in enumerate(nodes) if node.span <= Span.ROW]
    whole = instructions_for(nodes, goals, per_channel)
    for number in sorted({*spec.passes[0]} & {*spec.passes[1]} - {*per_channel}):
        left = needed_for(nodes, goals, [*per_channel, number])
        saving = whole - instructions_for(nodes, goals, [*per_channel, number])
        for buffer, (name, *_) in spec.with_role(Role.INPUT).items():
            if spec.program.operands[name] not in left and _may_hold(spec, buffer, number):
                yield Carried(saving, number, buffer, sorted(left))


def _may_hold(spec: SlabSpec, buffer: int, number: int) -> bool:
    """Returns whether an input's slot is wide enough for a node.

    It must hold it exactly, with one exception: a gradient that the user's code computes in
    bfloat16 may be rounded to that, on its way to results that are bfloat16 too.
    """
    slot, nodes, node = spec.buffers[buffer], spec.program.nodes, spec.program.nodes[number]
    if node.is_bool or spec.elements(buffer) * slot.dtype.itemsize != 16:
        return False
    if slot.dtype == FLOAT32 or (node.op, node.param) == ("narrow", slot.dtype.name):
        return True
    dtypes = {slot.dtype, *(spec.buffers[output].dtype for output in spec.outputs)}
    if slot.name not in spec.gradients or any(dtype != jnp.bfloat16 for dtype in dtypes):
        return False
    on_the_way = spec.program.following([spec.program.operands[slot.name]])
    return any(nodes[step].coarse for step in on_the_way & needed_for(nodes, [number]))
