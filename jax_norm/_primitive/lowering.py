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
from jax.interpreters import partial_eval as pe

from jax_norm._backends.task import Shaped, SlabSkeleton, Task, shape_of_x
from jax_norm._cost.decision import SMALL_CALL, Case, Occasion, decide
from jax_norm._cost.work import SlabSizes, Work
from jax_norm._primitive import custom_call, partitioning, upcoming
from jax_norm._primitive.call import Bind, Call, run_in_jax, run_on_wholes, without_rests
from jax_norm._primitive.origins import Origins
from jax_norm._region.arrays import Arrays, Names, is_symbolic
from jax_norm._region.moves import whole_names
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
        if call.task.moves:  # An index map holds the sizes of unsplit arrays.
            return _lower_function(functools.partial(run_on_wholes, bind, call), ctx, values)
        if partitioning.can_call_back(ctx) and (on_cuda or partitioning.is_recording()):
            return partitioning.lower(bind, ctx, values, call)
        if not call.demands_kernel:  # Otherwise XLA gathers the operands.
            return _lower_function(plain, ctx, values)
    if on_cuda and (reason := reason_for_xla(call, call.type_of_x(_types_of(ctx)))):
        return _lower_function(functools.partial(plain, is_small=reason == SMALL_CALL), ctx, values)
    arrange = functools.partial(_arrange, bind, call)
    return _lower_function(_without_dead_code(arrange) if call.task.moves else arrange, ctx, values)


def start_compiling(
    ctx: mlir.LoweringRuleContext, call: Call, types: Sequence[ShapedArray]
) -> None:
    """Starts on the generated kernel that `lower` would need for a call in the same program."""
    if not (_is_plain(ctx, call, types) or reason_for_xla(call, call.type_of_x(types))):
        for task, operands, results in _launches(call, types):
            task.backend.custom_call(task, operands, results, extension.target_of(ctx))


def exceeded_limit(call: Call, types: Sequence[ShapedArray]) -> str | None:
    """Names the size limit that keeps the call from its kernel, if any."""
    operands = call.whole_types(call.operands, types)
    if is_symbolic(shape_of_x(operands)):
        return "x of a symbolic shape"
    return None if 0 in types[0].shape else call.task.backend.exceeded_limit(call.task, operands)


def obstacle(call: Call, types: Sequence[ShapedArray]) -> str | None:
    """Says why `lower` makes no custom call for CUDA on one device, however fast that would be."""
    if 0 in types[0].shape:
        return "an empty x"
    return exceeded_limit(call, types) or (None if _launches(call, types) else _TOO_MANY_ARRAYS)


def reason_for_xla(call: Call, x: Shaped) -> str | None:
    """Says why XLA is faster for the call on an x of this size, if it is and the choice is free."""
    task, work = call.task, None
    if isinstance(task.skeleton, SlabSkeleton):
        samples, outer, channels, inner = task.skeleton.sizes(x.shape)
        sizes = SlabSizes(samples, outer, channels, inner, task.skeleton.group, has_parameters=True)
        work = Work.of_a_bare_norm(sizes, max(x.dtype.itemsize, 2))
    case = Case(
        Occasion.LOWERING,
        "cuda" if call.demands_kernel else None,
        work=work,
        elements=math.prod(x.shape),
        xla_launches=task.backend.xla_launches(task, whole_names(call.results)),
    )
    return decide(case).reason


def _types_of(ctx: mlir.LoweringRuleContext) -> Sequence[ShapedArray]:
    return cast(Sequence[ShapedArray], ctx.avals_in)


def _is_plain(ctx: mlir.LoweringRuleContext, call: Call, types: Sequence[ShapedArray]) -> bool:
    """Returns whether the call is plain JAX on any device."""
    is_exported = ctx.module_context.lowering_parameters.for_export and not call.demands_kernel
    return (
        is_exported or call.transposed or 0 in types[0].shape or bool(exceeded_limit(call, types))
    )


def _lower_function(
    function: Callable[..., Any], ctx: mlir.LoweringRuleContext, values: Any
) -> Any:
    return mlir.lower_fun(function, multiple_results=True)(ctx, *values)


def _without_dead_code(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arrays: jax.Array) -> Any:
        closed = jax.make_jaxpr(function)(*arrays)
        jaxpr, _ = pe.dce_jaxpr(closed.jaxpr, True, instantiate=True)
        return jax.core.eval_jaxpr(jaxpr, closed.consts, *arrays)

    return run


def _arrange(bind: Bind, call: Call, *arrays: jax.Array) -> list[jax.Array]:
    whole, (parts, rests) = call.without_moves(), without_rests(call, arrays)
    origins = Origins(dict(call.task.moves), rests)

    def launch(task: Task, operands: Arrays, results: Names) -> Arrays:
        arranged = Call(task, (), results, call.demands_kernel, is_arranged=True)
        return origins.bind(bind, arranged, operands)

    operands = origins.gather(parts)
    results = call.task.backend.arrange(whole.task, operands, whole.results, launch)
    if results is None and call.demands_kernel:
        raise ValueError(f"implementation='cuda' has no kernel for {_TOO_MANY_ARRAYS}")
    if results is None:
        return run_in_jax(call, *arrays)
    parts = origins.scatter(results)
    return [parts[name] for name in call.results]


def _launches(
    call: Call, types: Sequence[ShapedArray]
) -> list[tuple[Task, Mapping[str, Shaped], Mapping[str, Shaped]]]:
    """Returns the task, operands and results of each custom call that the call becomes."""
    launches: list[tuple[Task, Mapping[str, Shaped], Mapping[str, Shaped]]] = []

    def record(inner: Call, operands: Arrays) -> Arrays:
        inner = dataclasses.replace(inner, operands=tuple(operands))
        read = [*map(jax.typeof, operands.values())]
        written = inner.result_types(read)
        wholes = inner.whole_types(inner.operands, read), inner.whole_types(inner.results, written)
        launches.append((inner.task, *wholes))
        return {n: jnp.zeros(t.shape, t.dtype) for n, t in zip(inner.results, written, strict=True)}

    bare = [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in types]
    free = dataclasses.replace(call, demands_kernel=False)
    jax.eval_shape(functools.partial(_arrange, record, free), *bare)
    return launches
