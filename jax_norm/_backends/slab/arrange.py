"""Brings a call's arrays into the shapes that the slab kernel can take.

The kernel writes a result for each element, or for each row. Plain JAX adds up the rest.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jax_norm._backends.backend import Launch
from jax_norm._backends.codegen.broadcasts import in_two_runs
from jax_norm._backends.codegen.buffers import Role
from jax_norm._backends.in_jax import sum_all_to
from jax_norm._backends.packing import Pooled
from jax_norm._backends.slab.spec import spec_of
from jax_norm._backends.task import ArrayType, Task
from jax_norm._region.arrays import Arrays, Names
from jax_norm._region.windows import POOLED, WINNERS, Windows

MAX_INDEX = 2**30  # The kernel divides in 31 bits to find a broadcast operand's element.

# A thread takes a whole window. So it sums only so many of an image's positions for their mean.
_TAPS_OF_A_MEAN = 16


def arrange(task: Task, operands: Arrays, results: Names, launch: Launch) -> Arrays | None:
    first, x = next(iter(operands.items()))
    program = task.program_for(operands).only(results)
    types = {name: task.type_of(name) for name in results}
    channels = task.slabs.channels_shape(x.shape)

    def as_written(name: str, wanted: ArrayType) -> ArrayType:
        if isinstance(wanted.packing, Pooled) and (windows := wanted.packing.windows).sums_all:
            pieces = Windows.in_a_row(windows.positions, min(windows.taps, _TAPS_OF_A_MEAN))
            return wanted._replace(
                dtype=task.arithmetic, packing=dataclasses.replace(wanted.packing, windows=pieces)
            )
        shape = channels if task.is_per_row(name, x.shape) else x.shape
        is_final = wanted.packing or wanted.shape(x.shape) == shape
        return wanted if is_final else ArrayType.of(task.arithmetic, shape, x.shape)

    written = {name: as_written(name, wanted) for name, wanted in types.items()}
    shapes = {n: jax.ShapeDtypeStruct(t.shape(x.shape), t.dtype) for n, t in written.items()}
    arrays = {first: x} | {name: operands[name] for name in program.operands}
    if WINNERS in operands and any(isinstance(task.packing_of(name), Pooled) for name in arrays):
        arrays[WINNERS] = operands[WINNERS]
    given = {n: t for n, t in task.types if n in arrays and (t.packing or all(t.varies))}
    arranged = dataclasses.replace(task, program=program, types=tuple((given | written).items()))
    spec, copies = spec_of(arranged, arrays, shapes)
    for buffer in spec.with_role(Role.WORD, Role.POSITION, Role.REPEATED).values():
        array = arrays[buffer.name]
        # A vector's elements must be equal in the array, or adjacent and aligned.
        is_irregular = (
            spec.windows
            or copies > 1
            or x.size > MAX_INDEX
            or (spec.ragged and buffer.role == Role.POSITION)
        )
        if buffer.role == Role.WORD:
            arrays[buffer.name] = in_two_runs(array, channels, x.ndim)
        elif is_irregular:
            arrays[buffer.name] = jnp.broadcast_to(array, x.shape)
        else:
            arrays[buffer.name] = in_two_runs(array, x.shape, x.ndim)
    if not spec_of(arranged, arrays, shapes)[0].fits():
        return None
    values = launch(arranged, arrays, results)
    if written.get(POOLED) != types.get(POOLED):
        *images, channel_count, _ = types[POOLED].shape(x.shape)
        values[POOLED] = values[POOLED].reshape(*images, -1, channel_count, 1).sum(-3)
    return sum_all_to(values, types, x.shape)
