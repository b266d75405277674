"""Lowers a kernel's call: to its custom call on CUDA, and to plain JAX elsewhere."""

import functools
import math
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.interpreters import mlir

from jax_norm._core import extension
from jax_norm._core.kernel import Call, Kernel, run_reference


def lower_elsewhere(kernel: Kernel, ctx: mlir.LoweringRuleContext, *values: Any, call: Call) -> Any:
    if call.demands_kernel:
        platforms = ", ".join(ctx.platforms or ctx.module_context.platforms)
        raise ValueError(
            f"implementation='cuda' needs an NVIDIA GPU, and this program is for {platforms}"
        )
    return _lower_reference(kernel, ctx, values, call)


def lower_on_cuda(kernel: Kernel, ctx: mlir.LoweringRuleContext, *values: Any, call: Call) -> Any:
    x = ctx.avals_in[0]
    assert isinstance(x, ShapedArray)
    would_gather = _is_partitioned(ctx) and not call.demands_kernel
    if call.transposed or 0 in x.shape or would_gather:
        return _lower_reference(kernel, ctx, values, call)
    try:
        native = extension.require()
    except extension.Unavailable as error:
        if call.demands_kernel:
            raise
        extension.warn_once(error)
        return _lower_reference(kernel, ctx, values, call)

    written = tuple(dict.fromkeys(call.results + kernel.written(call.results)))
    types = [kernel.describe(name, x, call.options) for name in written]
    workspace = ShapedArray((kernel.workspace_bytes(native, x, written),), np.uint8)
    results = jax.ffi.ffi_lowering(kernel.target)(
        ctx.replace(avals_out=[*types, workspace]),
        *values,
        operands=" ".join(call.operands),
        results=" ".join([*written, "workspace"]),
        **call.options.attributes(),
    )
    return list(results)[: len(call.results)]


def _lower_reference(kernel: Kernel, ctx: mlir.LoweringRuleContext, values: Any, call: Call) -> Any:
    reference = functools.partial(run_reference, kernel, call)
    return mlir.lower_fun(reference, multiple_results=True)(ctx, *values)


def _is_partitioned(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether XLA will split this code over devices. It cannot split our custom calls."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape
        return math.prod(sizes[name] for name in sizes if name not in context.manual_axes) > 1
    return context.num_devices > 1
