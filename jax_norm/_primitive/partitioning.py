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
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jax_norm._backends.backend import Backend
from jax_norm._primitive import callback_name, shards, tiling
from jax_norm._primitive.call import Bind, Call, run_in_jax
from jax_norm._region.arrays import Shape
from jax_norm._region.from_jaxpr import without_a_mesh
from jax_norm._runtime import extension, margin


class Verdict(NamedTuple):
    """What became of a call on an x of that shape. `shard` is None unless the kernel took it."""

    backend: type[Backend]
    shape: Shape
    shard: Shape | None


_verdicts: contextvars.ContextVar[list[Verdict] | None] = contextvars.ContextVar(
    "verdicts", default=None
)


@contextlib.contextmanager
def recording() -> Iterator[list[Verdict]]:
    """Lists the verdicts of the programs that are lowered meanwhile, for any platform."""
    verdicts: list[Verdict] = []
    token = _verdicts.set(verdicts)
    try:
        yield verdicts
    finally:
        _verdicts.reset(token)


def is_recording() -> bool:
    return _verdicts.get() is not None


def count_devices(ctx: mlir.LoweringRuleContext) -> tuple[int, int]:
    """Returns the whole program's devices, and those over which XLA will partition this code."""
    context = ctx.module_context.axis_context
    if not isinstance(context, mlir.SPMDAxisContext):
        return context.num_devices, context.num_devices
    sizes = context.mesh.shape
    return context.mesh.size, math.prod(sizes[n] for n in sizes if n not in context.manual_axes)


def can_call_back(ctx: mlir.LoweringRuleContext) -> bool:
    """Returns whether there can be a callback: not in an export or a shard_map, nor under GSPMD."""
    module = ctx.module_context
    is_shardy = jax.config.values.get("jax_use_shardy_partitioner", True)
    is_manual = isinstance(module.axis_context, mlir.SPMDAxisContext)
    return is_shardy and not (is_manual or module.lowering_parameters.for_export)


def lower(bind: Bind, ctx: mlir.LoweringRuleContext, values: Any, call: Call) -> Any:
    operands, results = (cast(Sequence[ShapedArray], t) for t in (ctx.avals_in, ctx.avals_out))

    def steered(arrays: Sequence[Any], types: Sequence[ShapedArray], direction: str) -> list[Any]:
        """Keeps a parameter's sharding, as under FSDP, from spreading to x's rows or channels."""
        pairs, rows = zip(arrays, types, strict=True), operands[0].shape[:-1]
        return [a if t.shape[:-1] == rows else _one_way(a, direction) for a, t in pairs]

    in_jax = mlir.lower_fun(functools.partial(run_in_jax, call))
    plain = in_jax(ctx.replace(), *steered(values, operands, "BACKWARD"))
    plain = steered(plain, results, "FORWARD")
    is_taken, *taken = _lower_callback(bind, ctx, values, call)
    return [stablehlo.select(is_taken, *pair) for pair in zip(taken, plain, strict=True)]


def _lower_callback(bind: Bind, ctx: mlir.LoweringRuleContext, values: Any, call: Call) -> Any:
    operands, results = (
        [ShapedArray(t.shape, t.dtype) for t in cast(Sequence[ShapedArray], types)]
        for types in (ctx.avals_in, ctx.avals_out)
    )
    (devices, _), verdicts = count_devices(ctx), _verdicts.get()
    callback = custom_partitioning(lambda *arrays: _nothing(results))
    partition = functools.partial(_partition, bind, call, devices, verdicts)
    callback.def_partition(partition, decode_shardings=False)

    # JAX lists the devices only for a program whose own jaxpr has a callback.
    context = mlir.ShardingContext(devices, tiling.placeholders(devices))
    inner = ctx.replace(
        module_context=ctx.module_context.replace(axis_context=context), avals_in=operands
    )
    with without_a_mesh():
        outputs = mlir.lower_fun(callback)(inner, *values)

    # The name stands for all that the callback will do, since that is not in the cache's key.
    target = ctx.module_context.platforms, devices, extension.target_of(ctx)
    once = verdicts is not None and uuid.uuid4()
    key = _hash_of_package(), vars(call), margin.attributes(devices), target, once
    digest = hashlib.sha256(repr(key).encode()).hexdigest()
    callback_name.rename(ctx, outputs[0].owner, f"jax_norm_{digest}")
    return outputs


def _partition(
    bind: Bind,
    call: Call,
    devices: int,
    verdicts: list[Verdict] | None,
    _: Any,
    operands: Sequence[jax.ShapeDtypeStruct],
    flag_and_results: Sequence[jax.ShapeDtypeStruct],
) -> tuple[Any, ...]:
    """Returns the mesh, the function for one device, and the shardings that it gives and takes."""
    x, results = operands[0], flag_and_results[1:]
    whole = tiling.replicated(devices, x.ndim)
    of_x, shard = tiling.tiling_of(x, devices), tiling.shard_shape(x, devices)
    if not (of_x and shards.takes(call, x.shape, shard)):
        of_x, shard = whole if call.demands_kernel else None, x.shape  # With that, XLA gathers x.
    if verdicts is not None:
        verdicts.append(Verdict(type(call.task.backend), x.shape, shard if of_x else None))

    if of_x is None:
        padded = [ShapedArray(tiling.shard_shape(array, devices), array.dtype) for array in results]
        given, taken = ([array.sharding for array in part] for part in (results, operands))
        return whole.mesh, lambda *_: _nothing(padded), (whole.sharding(()), *given), tuple(taken)

    x_spec = of_x.axis_names
    of_operands, of_results = (
        {
            n: shards.spec_of(call.task, n, t.shape, x.shape, x_spec)
            for n, t in zip(*pair, strict=True)
        }
        for pair in ((call.operands, operands), (call.results, results))
    )

    def on_shard(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        with without_a_mesh():
            named = dict(zip(call.operands, arrays, strict=True))
            values = shards.run(bind, call, named, x_spec, of_results)
            typed = zip(call.results, results, strict=True)
            return jnp.bool_(True), *(values[name].astype(t.dtype) for name, t in typed)

    given, taken = ([*map(of_x.sharding, specs.values())] for specs in (of_results, of_operands))
    return of_x.mesh, on_shard, (whole.sharding(()), *given), tuple(taken)


def _nothing(results: Sequence[ShapedArray]) -> tuple[jax.Array, ...]:
    with without_a_mesh():
        return jnp.bool_(False), *(jnp.zeros(t.shape, t.dtype) for t in results)


def _one_way(value: Any, direction: str) -> Any:
    """Returns the value behind a barrier that shardings pass only FORWARD or only BACKWARD."""
    number = {"FORWARD": 1, "BACKWARD": 2}[direction]
    attributes: dict[str, ir.Attribute] = {"allowed_direction": mlir.i32_attr(number)}
    return ir.Operation.create("sdy.propagation_barrier", [value.type], [value], attributes).result


@functools.cache
def _hash_of_package() -> str:
    files = sorted(pathlib.Path(__file__).parents[1].rglob("*"))
    sources = (file.read_bytes() for file in files if file.suffix in (".py", ".h", ".cuh"))
    return hashlib.sha256(b"".join(sources)).hexdigest()
