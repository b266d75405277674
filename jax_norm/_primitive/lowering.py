"""Lowers a kernel's call: to its custom call on CUDA, and to plain JAX elsewhere."""

import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jax_norm._primitive import extension, margin, partitioning, upcoming
from jax_norm._primitive.kernel import Arrays, Call, Kernel, Names, Types, run_reference
from jax_norm._primitive.partitioning import Bind

_TOO_MANY_ARRAYS = "a region whose arrays do not fit in shared memory"


def lower(
    kernel: Kernel,
    bind: Bind,
    on_cuda: bool,
    ctx: mlir.LoweringRuleContext,
    *values: Any,
    call: Call,
) -> Any:
    """`bind` calls the primitive of any target."""
    if call.demands_kernel and not on_cuda:
        platforms = ", ".join(ctx.platforms or ctx.module_context.platforms)
        raise ValueError(
            f"implementation='cuda' needs an NVIDIA GPU, and this program is for {platforms}"
        )
    x = ctx.avals_in[0]
    assert isinstance(x, ShapedArray)
    plain = functools.partial(run_reference, kernel, call)
    if _is_plain(ctx, kernel, call, x):
        return _lower_function(plain, ctx, values)
    is_split = partitioning.count_devices(ctx)[1] > 1
    calls_back = is_split and partitioning.can_call_back(ctx)
    if kernel.generate:
        upcoming.start_all(ctx if on_cuda else None)
    try:
        native = extension.require() if on_cuda else None
        if calls_back and (native or partitioning.is_recording()):
            return partitioning.lower(kernel, bind, ctx, values, call)
        if is_split and not call.demands_kernel:  # Otherwise XLA gathers the operands.
            return _lower_function(plain, ctx, values)
        if native and (small := for_xla(kernel, call, x)):
            return _lower_function(functools.partial(run_reference, kernel, small), ctx, values)
        if kernel.arrange and not call.is_arranged:
            return _lower_function(functools.partial(_arrange, kernel, bind, call), ctx, values)
        if native:
            return _lower_custom_call(kernel, native, ctx, values, call)
    except extension.Unavailable as error:
        if call.demands_kernel:
            raise
        extension.warn_once(error)
    return _lower_function(plain, ctx, values)


def start_compiling(
    ctx: mlir.LoweringRuleContext, kernel: Kernel, call: Call, types: tuple[ShapedArray, ...]
) -> None:
    """Starts on the generated kernel that `lower` would need for a call in the same program."""
    x = types[0]
    if _is_plain(ctx, kernel, call, x) or for_xla(kernel, call, x):
        return
    for options, operands, results in _arranged_calls(kernel, call, types):
        _generate(kernel, ctx, options, operands, results)


def _is_plain(ctx: mlir.LoweringRuleContext, kernel: Kernel, call: Call, x: ShapedArray) -> bool:
    """Whether the call is plain JAX on any device."""
    if call.transposed or 0 in x.shape or kernel.obstacle(x.shape, call.options):
        return True
    for_export = ctx.module_context.lowering_parameters.for_export
    return for_export and not (call.demands_kernel or kernel.is_exported(call.options))


def obstacle(kernel: Kernel, call: Call, types: tuple[Any, ...]) -> str | None:
    """Why `lower` makes no custom call for CUDA on one device, however large x is, or None."""
    if 0 in types[0].shape:
        return "an empty x"
    if limit := kernel.obstacle(types[0].shape, call.options):
        return limit
    fits = not kernel.arrange or _arranged_calls(kernel, call, types)
    return None if fits else _TOO_MANY_ARRAYS


def _arranged_calls(
    kernel: Kernel, call: Call, types: tuple[ShapedArray, ...]
) -> list[tuple[Any, Types, Types]]:
    """The options, operands and results of each custom call that the call becomes."""
    calls = []

    def bind(target: str, operands: Arrays, inner: Call) -> Arrays:
        own = {name: jax.typeof(array) for name, array in operands.items()}
        results = _result_types(kernel, own, inner.results, inner.options)
        calls.append((inner.options, own, results))
        return {name: jnp.zeros(result.shape, result.dtype) for name, result in results.items()}

    bare = [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in types]
    free = dataclasses.replace(call, demands_kernel=False)
    jax.eval_shape(functools.partial(_arrange, kernel, bind, free), *bare)
    return calls


def for_xla(kernel: Kernel, call: Call, x: ShapedArray) -> Call | None:
    """The call to run as plain JAX, if the choice is free and XLA is faster."""
    if call.demands_kernel or call.is_arranged:
        return None
    return call if kernel.is_cliff(call.options, x) else kernel.for_xla(call, x)


def _lower_function(
    function: Callable[..., Any], ctx: mlir.LoweringRuleContext, values: Any
) -> Any:
    return mlir.lower_fun(function, multiple_results=True)(ctx, *values)


def _lower_custom_call(
    kernel: Kernel, native: ModuleType, ctx: mlir.LoweringRuleContext, values: Any, call: Call
) -> Any:
    operands: Any = ctx.avals_in
    x = operands[0]
    written = tuple(dict.fromkeys(call.results + kernel.written(call.results)))
    named = dict(zip(call.operands, operands, strict=True))
    result_types = _result_types(kernel, named, written, call.options)
    generated = _generate(kernel, ctx, call.options, named, result_types)()
    types = list(result_types.values())

    workspace = kernel.workspace_bytes(native, x.shape, written, call.options)
    types.append(ShapedArray((workspace,), np.uint8))
    name = kernel.name_of_call(call.options) or kernel.target
    results = jax.ffi.ffi_lowering(name, extra_attributes=_metadata(ctx))(
        ctx.replace(avals_out=types),
        *values,
        operands=" ".join(call.operands),
        results=" ".join([*written, "workspace"]),
        **call.options.attributes(x.shape),
        **generated,
        **({"handler": kernel.target} if name != kernel.target else {}),
        **(margin.attributes(partitioning.count_devices(ctx)[0]) if kernel.cooperative else {}),
    )
    pairs = zip(results, types[: len(call.results)], strict=False)
    # A barrier is left out where that is safe. Behind one, XLA copies a parameter's gradient into a
    # scan's stack asynchronously, and its schedule for those copies keeps more memory alive.
    return [
        result
        if kernel.is_written_last(native, x.shape, own.shape)
        else _keep_from_operands(result)
        for result, own in pairs
    ]


def _metadata(ctx: mlir.LoweringRuleContext) -> dict[str, Any]:
    """Returns `set_xla_metadata`'s attributes. JAX itself would put them only on the barriers."""
    metadata = ctx.jaxpr_eqn_ctx and ctx.jaxpr_eqn_ctx.xla_metadata
    if not metadata:
        return {}
    texts = {k: str(v).lower() if isinstance(v, bool) else str(v) for k, v in metadata.items()}
    return {"mhlo.frontend_attributes": mlir.ir_attribute(texts)}


def _keep_from_operands(result: Any) -> Any:
    """Gives a custom call's result a buffer of its own, which no operand overlaps.

    XLA's dynamic-slice fusion would otherwise have the call write straight into a slice of a larger
    array, while it reads another slice of the same array. Such a slice may also be unaligned.
    """
    return stablehlo.OptimizationBarrierOp([result]).results[0]


def _result_types(kernel: Kernel, operands: Types, results: Names, options: Any) -> Types:
    x = next(iter(operands.values()))
    return {name: kernel.type_of(name, x, options) for name in results}


def _generate(
    kernel: Kernel, ctx: mlir.LoweringRuleContext, options: Any, operands: Types, results: Types
) -> Callable[[], dict[str, Any]]:
    if not kernel.generate:
        return dict
    return kernel.generate(options, operands, results, extension.target_of(ctx))


def _arrange(kernel: Kernel, bind: Bind, call: Call, *arrays: jax.Array) -> Any:
    def run(target: str, operands: Arrays, results: Names, options: Any) -> Arrays:
        inner = Call((), results, options, call.demands_kernel, is_arranged=True)
        return bind(target, operands, inner)

    assert kernel.arrange
    results = kernel.arrange(run, call, dict(zip(call.operands, arrays, strict=True)))
    if results is None and call.demands_kernel:
        raise ValueError(f"implementation='cuda' has no kernel for {_TOO_MANY_ARRAYS}")
    if results is None:
        return run_reference(kernel, call, *arrays)
    return [results[name] for name in call.results]
