"""The primitives of layer norm and RMS norm, one for each direction.

arrays.py has the arrays' shapes. Parameters also have size 1 on the last `shared_axes` batch axes.
"""

import dataclasses
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from jax.core import ShapedArray

from jax_norm._ops import cost
from jax_norm._ops.call_names import name_of_call
from jax_norm._ops.row import reference
from jax_norm._ops.row.arrays import PARAMETER_GRADIENTS, PARAMETERS, PRIMAL
from jax_norm._primitive.kernel import Arrays, Call, Kernel, Names, Partition, Shard, resized
from jax_norm._primitive.primitive import Primitive

# The kernels index a row's columns in 32 bits, with room for a block's last step.
MAX_WIDTH = 2**31 - 2**16


def _type_of(name: str, x: ShapedArray, options: reference.Options) -> ShapedArray:
    rows, heads, width = x.shape[-3:]
    if name == "stats":
        return resized(x, (rows, heads, 1 + options.centered), np.float32)
    dtype = options.dtype(PRIMAL.get(name, name))
    if name not in PARAMETER_GRADIENTS:
        return resized(x, (rows, heads, width), dtype)
    shared = options.shared_axes
    return resized(x, (*[1] * shared, 1, heads, width), dtype, replaced=3 + shared)


def _handler_sizes(shape: tuple[int, ...], options: reference.Options) -> tuple[int, ...]:
    """(samples, rows, heads, width). The batch axes that share parameters count as rows."""
    shared = options.count_shared(shape)
    return math.prod(shape[:-3]) // shared, shared * shape[-3], *shape[-2:]


def _exceeded_limit(shape: tuple[int, ...], options: reference.Options) -> str | None:
    samples, rows, heads, width = _handler_sizes(shape, options)
    if width > MAX_WIDTH:
        return f"x with more than {MAX_WIDTH} elements in a row"
    # Rows that start at different offsets from a vector's boundary are walked apart, as phases.
    phases = min(rows, 4 // math.gcd(heads * width, 4))
    if samples * heads * phases >= 2**31:
        return f"x with more than {(2**31 - 1) // phases} sets of parameters"
    return None


def _workspace_bytes(
    native: ModuleType, shape: tuple[int, ...], results: Names, options: reference.Options
) -> int:
    sizes = native.row.Shape(*_handler_sizes(shape, options))
    return native.row.workspace_bytes(sizes, sum(name in PARAMETER_GRADIENTS for name in results))


def is_written_last(native: ModuleType, shape: tuple[int, ...], result: tuple[int, ...]) -> bool:
    """Returns whether the result is a sum over all rows, and a launch of its own adds that up."""
    *rows, width = shape
    is_sum = result[-1] == math.prod(result) == width
    return is_sum and native.row.always_merges_columns(
        native.row.Shape(1, math.prod(rows), 1, width)
    )


def _for_xla(call: Call, x: ShapedArray) -> Call | None:
    options: Any = call.options
    if "stats" in call.results or "seeds" in call.operands:  # It serves backward, or has dropout.
        return None
    if options.centered and "residual" in call.operands:  # XLA would need three launches.
        return None
    is_one_launch = not options.centered and call.results == ("y",)
    if x.size > (cost.SMALL_FOR_ONE_LAUNCH if is_one_launch else cost.SMALL_FOR_TWO_LAUNCHES):
        return None
    return dataclasses.replace(call, options=dataclasses.replace(options, one_pass=True))


def has_whole_rows(call: Call, shape: tuple[int, ...], shard: tuple[int, ...]) -> bool:
    return shard[-1] == shape[-1]


def _run_on_shard(shard: Shard, operands: Arrays) -> Arrays:
    """The devices' gradients of a parameter are added up before they are rounded."""
    wide = dict.fromkeys((PRIMAL[name] for name in shard.partial), np.dtype(np.float32))
    operands = {n: array.astype(wide[n]) if n in wide else array for n, array in operands.items()}
    dtypes = tuple((dict(shard.options.dtypes) | wide).items())
    return shard.run_alone(operands, dataclasses.replace(shard.options, dtypes=dtypes))


def _primitive(name: str, function: Callable[..., Arrays], **more: Any) -> Primitive:
    target = f"jax_norm_row_{name}"
    shared = PARAMETERS + PARAMETER_GRADIENTS
    return Primitive(
        Kernel(
            target,
            f"the {name} pass of jax_norm's layer or RMS norm",
            function,
            _type_of,
            _workspace_bytes,
            Partition(has_whole_rows, _run_on_shard),
            _exceeded_limit,
            shared=shared,
            name_of_call=lambda options: name_of_call(options.kind, name == "backward"),
            **more,
        )
    )


forward = _primitive("forward", reference.forward, for_xla=_for_xla, writes_output=True)
backward = _primitive("backward", reference.backward, is_written_last=is_written_last)
