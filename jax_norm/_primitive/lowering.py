"""Lowers a call: to a custom call on CUDA, and to plain JAX elsewhere."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import mlir

from jax_norm._backends.task import Shaped, SlabSkeleton, Task, shape_of_x
from jax_norm._cost.decision import SMALL_CALL, Case, Occasion, decide
from jax_norm._cost.estimates import SlabSizes
from jax_norm._primitive import custom_call, partitioning, upcoming
from jax_norm._primitive.call import Bind, Call, run_in_jax
from jax_norm._region.arrays import Arrays, Names, is_symbolic
from jax_norm._runtime import extension

_TOO_MANY_ARRAYS = "a region whose arrays do not fit in shared memory"

_NOT_EXPORTED = (
    "jax.export cannot save a generated kernel, and this norm with implementation='cuda' needs one "
    "for its mask, its activation or its neighbours. Leave `implementation` out to export it as "
    "plain JAX, or call the norm outside accelerate and fuse, with no mask and a named activation."
)


def lower(
    bind: Bind, on_cuda: bool, ctx: mlir.LoweringRuleContext, *values: Any, call: Call
) -> Any:
    if call.demands_kernel and not on_cuda:
        platforms = ", ".join(ctx.platforms or ctx.module_context.platforms)
        raise ValueError(
            f"implementation='cuda' needs an NVIDIA GPU, and this program is for {platforms}"
        )
    if not _is_plain(ctx, call, _types_of(ctx)):
        if ctx.module_context.lowering_parameters.for_export and call.task.backend.is_generated:
            raise ValueError(_NOT_EXPORTED)
        try:
            return _lower_for_kernel(bind, on_cuda, ctx, values, call)
        except extension.Unavailable as error:
            if call.demands_kernel:
                raise
            if on_cuda:
                extension.warn_once(error)
    return _lower_function(functools.partial(run_in_jax, call), ctx, values)


def _lower_for_kernel(
    bind: Bind, on_cuda: bool, ctx: mlir.LoweringRuleContext, values: Any, call: Call
) -> Any:
    """Takes the next step towards a custom call: to a shard, to arranged arrays, or to the call.

    Other platforms take the same steps, so that tests cover them, and then end in plain JAX.
    """
    if call.task.backend.is_generated:
        upcoming.start_all(ctx if on_cuda else None)
    if on_cuda:
        extension.require()
    plain = functools.partial(run_in_jax, call)
    if call.is_arranged:
        return (
            custom_call.lower(ctx, values, call) if on_cuda else _lower_function(plain, ctx, values)
        )
    if partitioning.count_devices(ctx)[1] > 1:
        if partitioning.can_call_back(ctx) and (on_cuda or partitioning.is_recording()):
            return partitioning.lower(bind, ctx, values, call)
        if not call.demands_kernel:  # Otherwise XLA gathers the operands.
            return _lower_function(plain, ctx, values)
    if on_cuda and (reason := reason_for_xla(call, _types_of(ctx)[0])):
        return _lower_function(functools.partial(plain, is_small=reason == SMALL_CALL), ctx, values)
    return _lower_function(functools.partial(_arrange, bind, call), ctx, values)


def start_compiling(ctx: mlir.LoweringRuleContext, call: Call, types: Sequence[Shaped]) -> None:
    """Starts on the generated kernel that `lower` would need for a call in the same program."""
    if not (_is_plain(ctx, call, types) or reason_for_xla(call, types[0])):
        for task, operands, results in _launches(call, types):
            task.backend.custom_call(task, operands, results, extension.target_of(ctx))


def exceeded_limit(call: Call, types: Sequence[Shaped]) -> str | None:
    """Names the size limit that keeps the call from its kernel, if any."""
    if is_symbolic(types[0].shape):
        return "x of a symbolic shape"
    operands = dict(zip(call.operands, types, strict=True))
    return None if 0 in types[0].shape else call.task.backend.exceeded_limit(call.task, operands)


def obstacle(call: Call, types: Sequence[Shaped]) -> str | None:
    """Says why `lower` makes no custom call for CUDA on one device, however fast that would be."""
    if 0 in types[0].shape:
        return "an empty x"
    return exceeded_limit(call, types) or (None if _launches(call, types) else _TOO_MANY_ARRAYS)


def reason_for_xla(call: Call, x: Shaped) -> str | None:
    """Says why XLA is faster for the call on an x of this size, if it is and the choice is free."""
    task, sizes = call.task, None
    if isinstance(task.skeleton, SlabSkeleton):
        shape, itemsize = task.skeleton.sizes(x.shape), max(x.dtype.itemsize, 2)
        sizes = SlabSizes(shape, itemsize, task.skeleton.group, has_parameters=True)
    case = Case(
        Occasion.LOWERING,
        "cuda" if call.demands_kernel else None,
        sizes=sizes,
        elements=math.prod(x.shape),
        xla_launches=task.backend.xla_launches(task, call.results),
    )
    return decide(case).reason


def _types_of(ctx: mlir.LoweringRuleContext) -> Sequence[ShapedArray]:
    return cast(Sequence[ShapedArray], ctx.avals_in)


def _is_plain(ctx: mlir.LoweringRuleContext, call: Call, types: Sequence[Shaped]) -> bool:
    """Returns whether the call is plain JAX on any device."""
    is_exported = ctx.module_context.lowering_parameters.for_export and not call.demands_kernel
    return (
        is_exported or call.transposed or 0 in types[0].shape or bool(exceeded_limit(call, types))
    )


def _lower_function(
    function: Callable[..., Any], ctx: mlir.LoweringRuleContext, values: Any
) -> Any:
    return mlir.lower_fun(function, multiple_results=True)(ctx, *values)


def _arrange(bind: Bind, call: Call, *arrays: jax.Array) -> list[jax.Array]:
    def launch(task: Task, operands: Arrays, results: Names) -> Arrays:
        return bind(Call(task, (), results, call.demands_kernel, is_arranged=True), operands)

    operands = dict(zip(call.operands, arrays, strict=True))
    results = call.task.backend.arrange(call.task, operands, call.results, launch)
    if results is None and call.demands_kernel:
        raise ValueError(f"implementation='cuda' has no kernel for {_TOO_MANY_ARRAYS}")
    return run_in_jax(call, *arrays) if results is None else [results[n] for n in call.results]


def _launches(
    call: Call, types: Sequence[Shaped]
) -> list[tuple[Task, Mapping[str, Shaped], Mapping[str, Shaped]]]:
    """Returns the task, operands and results of each custom call that the call becomes."""
    launches: list[tuple[Task, Mapping[str, Shaped], Mapping[str, Shaped]]] = []

    def record(inner: Call, operands: Arrays) -> Arrays:
        shape, written = shape_of_x(operands), {n: inner.task.type_of(n) for n in inner.results}
        results = {name: jnp.zeros(t.shape(shape), t.dtype) for name, t in written.items()}
        typed = ({n: jax.typeof(a) for n, a in arrays.items()} for arrays in (operands, results))
        launches.append((inner.task, next(typed), next(typed)))
        return results

    bare = [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in types]
    free = dataclasses.replace(call, demands_kernel=False)
    jax.eval_shape(functools.partial(_arrange, record, free), *bare)
    return launches
