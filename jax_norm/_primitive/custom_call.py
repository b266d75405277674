"""Emits the custom call of an arranged task."""

from collections.abc import Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jax_norm._backends.task import SlabSkeleton
from jax_norm._primitive import partitioning
from jax_norm._primitive.call import Call
from jax_norm._region.moves import is_rest, owner_of_rest
from jax_norm._runtime import extension, margin


def lower(ctx: mlir.LoweringRuleContext, values: Sequence[ir.Value], call: Call) -> list[ir.Value]:
    task = call.task
    operands = dict(zip(call.operands, cast(Sequence[ShapedArray], ctx.avals_in), strict=True))
    results = dict(zip(call.results, cast(Sequence[ShapedArray], ctx.avals_out), strict=True))
    read = call.whole_types(call.operands, [*operands.values()])
    to_write = call.whole_types(call.results, [*results.values()])
    custom = task.backend.custom_call(task, read, to_write, extension.target_of(ctx))

    outputs = {key: results[name] for key, name in custom.results.items()}
    outputs |= {key: ShapedArray(array.shape, array.dtype) for key, array in custom.unused.items()}
    outputs["workspace"] = ShapedArray((custom.workspace_bytes,), np.uint8)
    attributes = custom.attributes()
    if isinstance(task.skeleton, SlabSkeleton):  # Its blocks may wait for each other.
        attributes |= margin.attributes(partitioning.count_devices(ctx)[0])
    taken = custom.operands.values()
    in_place = {i: [*outputs].index(owner_of_rest(n)) for i, n in enumerate(taken) if is_rest(n)}
    written = jax.ffi.ffi_lowering(
        custom.target, operand_output_aliases=in_place or None, extra_attributes=_metadata(ctx)
    )(
        ctx.replace(avals_in=[operands[name] for name in taken], avals_out=[*outputs.values()]),
        *(values[call.operands.index(name)] for name in taken),
        operands=" ".join(custom.operands),
        results=" ".join(outputs),
        **attributes,
    )
    by_name = dict(zip(custom.results.values(), cast(Sequence[ir.Value], written), strict=False))
    # A barrier is left out where that is safe. Behind one, XLA copies a parameter's gradient into a
    # scan's stack asynchronously, and its schedule for those copies keeps more memory alive.
    return [
        by_name[name] if name in custom.written_last else _keep_from_operands(by_name[name])
        for name in call.results
    ]


def _metadata(ctx: mlir.LoweringRuleContext) -> dict[str, Any]:
    """Returns `set_xla_metadata`'s attributes. JAX itself would put them only on the barriers."""
    metadata = ctx.jaxpr_eqn_ctx and ctx.jaxpr_eqn_ctx.xla_metadata
    if not metadata:
        return {}
    texts = {k: str(v).lower() if isinstance(v, bool) else str(v) for k, v in metadata.items()}
    return {"mhlo.frontend_attributes": mlir.ir_attribute(texts)}


def _keep_from_operands(result: ir.Value) -> ir.Value:
    """Gives a custom call's result a buffer of its own, which no operand overlaps.

    XLA's dynamic-slice fusion would otherwise have the call write straight into a slice of a larger
    array, while it reads another slice of the same array. Such a slice may also be unaligned.
    """
    return stablehlo.OptimizationBarrierOp([result]).results[0]
