"""Runs a kernel on each device's shard, in a program that XLA partitions.

Only XLA's partitioner knows how an Auto axis splits x. While it compiles, it tells that to the
callback of a `custom_partitioning`. So a call is lowered twice, as plain JAX and as that callback,
with a `select` between them. The callback gives the kernel on the shard, or nothing if the kernel
cannot take that shard. Either way the select's condition is then a constant, and XLA removes the
other side. Until then the plain JAX steers the shardings, just as the stock norm would.
"""

import contextlib
import contextvars
import functools
import hashlib
import math
import pathlib
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jax_norm._primitive import callback_name, extension, margin, tiling
from jax_norm._primitive.kernel import Arrays, Call, Kernel, Names, Shard, run_reference
from jax_norm._region.from_jaxpr import without_a_mesh

Bind = Callable[[str, Arrays, Call], Arrays]

# A kernel, the shape of x, and that of the shard if the kernel took it.
Choice = tuple[Kernel, tuple[int, ...], tuple[int, ...] | None]

_choices: contextvars.ContextVar[list[Choice] | None] = contextvars.ContextVar(
    "choices", default=None
)


@contextlib.contextmanager
def recording() -> Iterator[list[Choice]]:
    """Programs that are lowered meanwhile, for any platform, list their choices as they compile."""
    choices: list[Choice] = []
    token = _choices.set(choices)
    try:
        yield choices
    finally:
        _choices.reset(token)


def is_recording() -> bool:
    return _choices.get() is not None


def count_devices(ctx: mlir.LoweringRuleContext) -> tuple[int, int]:
    """Those of the whole program, and those over which XLA will partition this code."""
    context = ctx.module_context.axis_context
    if not isinstance(context, mlir.SPMDAxisContext):
        return context.num_devices, context.num_devices
    sizes = context.mesh.shape
    return context.mesh.size, math.prod(sizes[n] for n in sizes if n not in context.manual_axes)


def can_call_back(ctx: mlir.LoweringRuleContext) -> bool:
    """JAX has no such callback in an export or inside a shard_map, and GSPMD needs other ones."""
    module = ctx.module_context
    is_shardy = jax.config.values.get("jax_use_shardy_partitioner", True)
    is_manual = isinstance(module.axis_context, mlir.SPMDAxisContext)
    return is_shardy and not (is_manual or module.lowering_parameters.for_export)


def lower(
    kernel: Kernel, bind: Bind, ctx: mlir.LoweringRuleContext, values: Any, call: Call
) -> Any:
    x: Any = ctx.avals_in[0]

    def steered(arrays: Sequence[Any], types: Sequence[Any], direction: str) -> list[Any]:
        """A parameter's sharding, as under FSDP, must not spread to the rows or channels of x."""
        pairs = zip(arrays, types, strict=True)
        return [a if own.shape[:-1] == x.shape[:-1] else _one_way(a, direction) for a, own in pairs]

    reference = mlir.lower_fun(functools.partial(run_reference, kernel, call))
    plain = reference(ctx.replace(), *steered(values, ctx.avals_in, "BACKWARD"))
    plain = steered(plain, ctx.avals_out, "FORWARD")
    is_taken, *results = _lower_callback(kernel, bind, ctx, values, call)
    return [stablehlo.select(is_taken, *pair) for pair in zip(results, plain, strict=True)]


def _lower_callback(
    kernel: Kernel, bind: Bind, ctx: mlir.LoweringRuleContext, values: Any, call: Call
) -> Any:
    types: Any = ctx.avals_in, ctx.avals_out
    operands, results = ([ShapedArray(own.shape, own.dtype) for own in part] for part in types)
    (devices, _), choices = count_devices(ctx), _choices.get()
    callback: Any = custom_partitioning(lambda *arrays: _nothing(results))
    partition = functools.partial(_partition, kernel, bind, call, devices, choices)
    callback.def_partition(partition, decode_shardings=False)

    # JAX lists the devices only for a program whose own jaxpr has a callback.
    context = mlir.ShardingContext(devices, tiling.placeholders(devices))
    inner = ctx.replace(
        module_context=ctx.module_context.replace(axis_context=context), avals_in=operands
    )
    with without_a_mesh():
        outputs = mlir.lower_fun(callback)(inner, *values)

    # The name stands for all that the callback will do, since that is not in the cache's key.
    attributes = margin.attributes(devices) if kernel.cooperative else {}
    target = ctx.module_context.platforms, devices, extension.target_of(ctx)
    key = (
        _hash_of_package(),
        kernel.target,
        call,
        attributes,
        target,
        choices is not None and uuid.uuid4(),
    )
    digest = hashlib.sha256(repr(key).encode()).hexdigest()
    callback_name.rename(ctx, outputs[0].owner, f"jax_norm_{digest}")
    return outputs


def _partition(
    kernel: Kernel,
    bind: Bind,
    call: Call,
    devices: int,
    choices: list[Choice] | None,
    _: Any,
    operands: Sequence[jax.ShapeDtypeStruct],
    flag_and_results: Sequence[jax.ShapeDtypeStruct],
) -> tuple[Any, ...]:
    """Returns the mesh, the function for one device, and the shardings that it gives and takes."""
    x, results = operands[0], flag_and_results[1:]
    whole = tiling.replicated(devices, x.ndim)
    own, shard = tiling.tiling_of(x, devices), tiling.shard_shape(x, devices)
    if not (own and kernel.partition.takes(call, x.shape, shard)):
        own, shard = whole if call.demands_kernel else None, x.shape  # With that, XLA gathers x.
    if choices is not None:
        choices.append((kernel, x.shape, shard if own else None))

    if own:
        on_shard, given, taken = _on_shard(kernel, bind, call, own, operands, results)
    else:
        padded = [ShapedArray(tiling.shard_shape(array, devices), array.dtype) for array in results]
        given, taken = ([array.sharding for array in part] for part in (results, operands))

    def run(*arrays: jax.Array) -> Any:
        with without_a_mesh():
            return (jnp.bool_(True), *on_shard(*arrays)) if own else _nothing(padded)

    return (own or whole).mesh, run, (whole.sharding(()), *given), tuple(taken)


def _on_shard(
    kernel: Kernel,
    bind: Bind,
    call: Call,
    of_x: tiling.Tiling,
    operands: Sequence[jax.ShapeDtypeStruct],
    results: Sequence[jax.ShapeDtypeStruct],
) -> tuple[Callable[..., list[jax.Array]], list[Any], list[Any]]:
    """The kernel's function for one device, and the shardings of its results and operands."""
    x, axis_names = operands[0], of_x.axis_names

    def spec_of(name: str, own: jax.ShapeDtypeStruct) -> list[Names]:
        pairs = zip(axis_names, x.shape, own.shape[:-1], strict=False)
        spec = [names if size == own_size else () for names, size, own_size in pairs]
        return [*spec, axis_names[-3] if name in kernel.partition.flat else ()]

    taken, given = (
        {name: spec_of(name, own) for name, own in zip(names, types, strict=True)}
        for names, types in ((call.operands, operands), (call.results, results))
    )
    unused = {n: [a for a in sum(axis_names, ()) if a not in sum(s, ())] for n, s in given.items()}
    partial = {name: tuple(axes) for name, axes in unused.items() if axes}

    def run(target: str, arrays: Arrays, names: Names, options: Any) -> Arrays:
        return bind(target, arrays, Call((), names, options, call.demands_kernel))

    def on_shard(*arrays: jax.Array) -> list[jax.Array]:
        shard = Shard(kernel.target, call.results, call.options, run, axis_names, partial)
        outputs = kernel.partition.run(shard, dict(zip(call.operands, arrays, strict=True)))
        return [
            outputs[n].astype(like.dtype) for n, like in zip(call.results, results, strict=True)
        ]

    return on_shard, [*map(of_x.sharding, given.values())], [*map(of_x.sharding, taken.values())]


def _nothing(results: Sequence[ShapedArray]) -> tuple[jax.Array, ...]:
    return jnp.bool_(False), *(jnp.zeros(own.shape, own.dtype) for own in results)


def _one_way(value: Any, direction: str) -> Any:
    """An MLIR value that lets shardings propagate only FORWARD or only BACKWARD."""
    number = {"FORWARD": 1, "BACKWARD": 2}[direction]
    attributes: Any = {"allowed_direction": mlir.i32_attr(number)}
    return ir.Operation.create("sdy.propagation_barrier", [value.type], [value], attributes).result


@functools.cache
def _hash_of_package() -> str:
    files = sorted(pathlib.Path(__file__).parents[1].rglob("*"))
    sources = (file.read_bytes() for file in files if file.suffix in (".py", ".h", ".cuh"))
    return hashlib.sha256(b"".join(sources)).hexdigest()
