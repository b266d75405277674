"""The primitive that runs a row region's program, forward or backward."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

from jax.core import ShapedArray

from jax_norm._codegen import attributes
from jax_norm._codegen.row.printer import source_of
from jax_norm._codegen.row.spec import spec_of
from jax_norm._ops import cost
from jax_norm._ops.call_names import name_of_call
from jax_norm._ops.region import options as region_options
from jax_norm._ops.region.row.arrange import TARGET, arrange
from jax_norm._ops.region.row.options import RowOptions, reference
from jax_norm._ops.row.primitives import MAX_WIDTH, has_whole_rows, is_written_last
from jax_norm._primitive.extension import Target
from jax_norm._primitive.kernel import Call, Kernel, Names, Partition, Types
from jax_norm._primitive.primitive import Primitive
from jax_norm._region.program import REDUCTIONS

# The kernel divides a row's index in 31 bits, and the planner counts up to four phases for each.
_MAX_ROWS = 2**29 - 1


def _exceeded_limit(shape: tuple[int, ...], options: RowOptions) -> str | None:
    if shape[-1] > MAX_WIDTH:
        return f"x with more than {MAX_WIDTH} elements in a row"
    return f"x with more than {_MAX_ROWS} rows" if math.prod(shape[:-1]) > _MAX_ROWS else None


def _workspace_bytes(
    native: ModuleType, shape: tuple[int, ...], results: Names, options: RowOptions
) -> int:
    assert options.rows is not None
    start, end = options.rows.start, options.rows.stop
    sizes = (math.prod(part) for part in (shape[:start], shape[start:end], shape[end:-1]))
    sums = sum(own.varies[-1] and not all(own.varies) for _, own in options.types)
    reductions = sum(node.op in REDUCTIONS for node in options.program.nodes)
    return native.row.workspace_bytes(native.row.Shape(*sizes, shape[-1]), sums, reductions)


def _for_xla(call: Call, x: ShapedArray) -> Call | None:
    """A forward call that keeps no statistics has no backward pass."""
    options: Any = call.options
    results = dict(options.program.results)
    is_inference = not options.is_backward and not any(
        options.program.nodes[results[name]].op in ("row_sum", "variance") for name in call.results
    )
    return call if is_inference and x.size <= cost.SMALL_FOR_TWO_LAUNCHES else None


def _generate(
    options: RowOptions, operands: Types, results: Types, target: Target
) -> Callable[[], dict[str, Any]]:
    assert options.rows is not None
    spec = spec_of(options.program, operands, results, options.rows)
    return attributes.start(source_of(spec), target)


run_program = Primitive(
    Kernel(
        TARGET,
        "a kernel that jax_norm generated for a layer or RMS norm",
        reference,
        region_options.type_of,
        _workspace_bytes,
        Partition(has_whole_rows, region_options.run_on_shard),
        _exceeded_limit,
        for_xla=_for_xla,
        is_written_last=is_written_last,
        writes_output=True,
        with_axis=region_options.with_axis,
        arrange=arrange,
        generate=_generate,
        name_of_call=lambda own: name_of_call("row", own.is_backward),
        is_exported=region_options.is_exported,
    )
)
