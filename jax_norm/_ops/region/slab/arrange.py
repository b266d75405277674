"""Brings a call's arrays into the shapes that the slab kernel can take.

The kernel writes a result for each element, or for each row. Plain JAX adds up the rest.
"""

import collections
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_norm._codegen.buffers import Role
from jax_norm._codegen.slab.spec import spec_of
from jax_norm._ops.region.options import Type, in_two_runs, sum_to
from jax_norm._primitive.kernel import Arrays, Call, Run

TARGET = "jax_norm_slab_region"

MAX_INDEX = 2**30  # The kernel divides in 31 bits to find a broadcast operand's element.


def arrange(run: Run, call: Call, operands: Arrays) -> Arrays | None:
    options: Any = call.options
    first, x = next(iter(operands.items()))
    program = options.program_for(operands).only(call.results)
    types = {name: own for name, own in options.types if name in call.results}
    channels = options.channels_shape(x.shape)

    def as_written(name: str, own: Type) -> Type:
        shape = channels if options.is_per_channel(name, x.shape) else x.shape
        is_final = own.shape(x.shape) == shape or own.packed > 1
        return own if is_final else Type.having(np.float32, shape, x.shape)

    written = {name: as_written(name, own) for name, own in types.items()}
    shapes = {
        name: jax.ShapeDtypeStruct(own.shape(x.shape), own.dtype) for name, own in written.items()
    }
    arrays = {first: x} | {name: operands[name] for name in program.operands}
    spec, copies = spec_of(program, arrays, shapes, options.outer_axes)
    for buffer in spec.with_role(Role.WORD, Role.POSITION, Role.REPEATED).values():
        array = arrays[buffer.name]
        # A vector's elements must be equal in the array, or adjacent and aligned.
        is_irregular = (
            copies > 1 or x.size > MAX_INDEX or (spec.ragged and buffer.role == Role.POSITION)
        )
        if buffer.role == Role.WORD:
            arrays[buffer.name] = in_two_runs(array, channels, x.ndim)
        elif is_irregular:
            arrays[buffer.name] = jnp.broadcast_to(array, x.shape)
        else:
            arrays[buffer.name] = in_two_runs(array, x.shape, x.ndim)
    if not spec_of(program, arrays, shapes, options.outer_axes)[0].fits():
        return None

    own = dataclasses.replace(options, program=program, types=tuple(written.items()))
    return _add_up(run(TARGET, arrays, tuple(written), own), types, x.shape)


def _add_up(results: Arrays, types: dict[str, Type], shape: tuple[int, ...]) -> Arrays:
    """Results that need the same sum are stacked, so that XLA launches one kernel for all."""
    alike = collections.defaultdict(list)
    for name, own in types.items():
        if results[name].shape != own.shape(shape):
            alike[own, results[name].shape, results[name].size < np.prod(shape) or name].append(
                name
            )
    for (own, *_), names in alike.items():
        stack = jnp.stack([results[name] for name in names])
        sums = jax.vmap(lambda array, own=own: sum_to(array, own, shape))(stack)
        results |= zip(names, jnp.unstack(sums), strict=True)
    return results
