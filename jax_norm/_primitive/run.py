"""Runs a region whose path has been decided: on the kernels, or as plain JAX."""

import functools
import math

import jax
import jax.numpy as jnp

from jax_norm._backends.choose import assign
from jax_norm._primitive import debugging, sharding
from jax_norm._primitive.passes import Passes, SlabPasses
from jax_norm._primitive.warning import warn_on_cuda
from jax_norm._region import varying
from jax_norm._region.arrays import Arrays, fill
from jax_norm._region.dropout import SEEDS
from jax_norm._region.evaluate import evaluate
from jax_norm._region.geometry import Channels, collapse, restore, runs_on_rows
from jax_norm._region.moves import gather_all, is_rest, part_name, whole_name
from jax_norm._region.region import Placement, Region, Result
from jax_norm._region.sync import Sync
from jax_norm._region.windows import POOLED


def run_region(region: Region, arrays: Arrays) -> list[jax.Array]:
    """Returns the region's results."""
    sync = sync_of(region)
    # A jit would hide the psums from vmap until its axis name is no longer bound.
    run = _norm if sync and sync.mapped_axes else _jitted_norm
    specs = [result.spec for result in region.results]
    first, *rest = sharding.with_auto_axes(functools.partial(run, region, sync), arrays, specs)
    return [warn_on_cuda(first, region.warning) if region.warning else first, *rest]


def sync_of(region: Region) -> Sync | None:
    geometry = region.geometry
    if isinstance(geometry, Channels) and geometry.axis_names:
        return Sync.create(geometry.axis_names, geometry.axis_index_groups)
    return None


def _norm(region: Region, sync: Sync | None, arrays: Arrays) -> list[jax.Array]:
    return (_run_in_jax if region.reason else _run_on_kernels)(region, sync, arrays)


_jitted_norm = debugging.jit_unless_checking(_norm, static_argnums=(0, 1))


def _run_in_jax(region: Region, sync: Sync | None, arrays: Arrays) -> list[jax.Array]:
    """Evaluates the program on the user's own axes. JAX differentiates it like any other code."""
    inputs, computation = _placed(region, arrays), region.computation
    x = varying.unify({"x": inputs["x"]}, also=region.axis_names)["x"]
    inputs = {name: sharding.beside(x, array) for name, array in inputs.items()} | {"x": x}
    program = computation.program.only(result.name for result in region.results)
    extent = region.geometry.extent(region.shape, sync)
    values = evaluate(program, inputs, extent, computation.arithmetic)
    return [_as_result(r, _filled(region, r, values[r.name])) for r in region.results]


def _run_on_kernels(region: Region, sync: Sync | None, parts: Arrays) -> list[jax.Array]:
    geometry, shape, arrays = region.geometry, region.shape, gather_all(dict(region.moves), parts)
    inputs = _placed(region, arrays)
    assignment = assign(region, tuple(arrays[name].dtype for name in region.operand_names))
    collapsed = assignment.inputs({n: collapse(geometry, a, shape) for n, a in inputs.items()})
    order, collapsed_shape = geometry.order(len(shape)), collapsed["x"].shape
    moves = {
        n: m.reshaped(shape).transposed(order).reshaped(collapsed_shape) for n, m in region.moves
    }
    moved = {name: array for name, array in parts.items() if whole_name(name) in moves}
    # Outside the custom rule, so that JAX sums the gradients of what the devices share.
    unified = varying.unify(collapsed | moved, also=region.axis_names)
    demands_kernel = region.implementation == "cuda"
    rests = tuple(filter(is_rest, (result.name for result in region.results)))
    how = assignment.backend, assignment.computation, collapsed, moves, rests, demands_kernel
    alone = sync if sync and sync.is_alone else None  # One device needs no split kernels.
    if isinstance(geometry, Channels) and not runs_on_rows(geometry):
        values = SlabPasses(*how, geometry.group, None if alone else sync)(unified)
    else:
        values = Passes(*how)(unified)

    def finished(result: Result) -> jax.Array:
        if is_rest(result.name):
            return values[result.name]
        value = values[part_name(assignment.results[result.name], result.part)]
        if result.name in moves:
            return value.astype(result.dtype)
        if result.max_axes is not None:
            return _maximum(region, result, value, inputs)
        if result.name == POOLED:
            return _as_result(result, value)
        if result.is_moment:  # A psum over one device only gives it the type of a synced moment.
            return _as_result(result, alone.psum(value) if alone else value)
        if value.size < math.prod(shape):  # One for each row.
            return _as_result(result, _filled(region, result, value.reshape(*shape[:-1], 1)))
        return _as_result(result, restore(geometry, value, shape))

    return [*map(finished, region.results)]


def _placed(region: Region, arrays: Arrays) -> Arrays:
    placed = {name: _place(region, arrays[name], placement) for name, placement in region.operands}
    labels = (
        n for n, a in placed.items() if jnp.issubdtype(a.dtype, jnp.integer) and n not in SEEDS
    )
    return placed | {name: placed[name].astype(region.computation.arithmetic) for name in labels}


def _place(region: Region, array: jax.Array, placement: Placement) -> jax.Array:
    array = fill(array.reshape(placement.view), placement.filled).reshape(placement.shape)
    pairing = region.computation.program.pairing
    if placement.part == "whole":
        return array
    if placement.part == "half":
        assert pairing is not None
        zero = jnp.zeros_like(array[..., :1])
        return pairing.gather(region.shape[-1], array, zero, zero)
    missing = region.shape[-1] - array.shape[-1]
    padding = (0, missing) if placement.part == "paired" else (missing, 0)
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [padding])


def _filled(region: Region, result: Result, value: jax.Array) -> jax.Array:
    """Repeats a softmax's result along the axes that its own inputs do not vary along."""
    if not region.is_softmax:
        return value
    shape, is_whole = (
        region.shape,
        result.sum_axes is None and math.prod(result.shape) == math.prod(region.shape),
    )
    return jnp.broadcast_to(value, shape if is_whole else (*shape[:-1], 1))


def _as_result(result: Result, value: jax.Array) -> jax.Array:
    value = value if result.max_axes is None else value.max(result.max_axes)
    value = value if result.sum_axes is None else value.sum(result.sum_axes)
    return value.reshape(result.shape).astype(result.dtype)


def _maximum(region: Region, result: Result, of_rows: jax.Array, inputs: Arrays) -> jax.Array:
    """Finishes the kernel's maximum. A derivative is rarely wanted, and comes from plain JAX."""
    program = region.computation.program
    (of_rows_node,) = program.nodes[dict(program.results)[result.name]].args
    (argument,) = program.nodes[of_rows_node].args
    before, extent = (
        program.with_results({"y": argument}),
        region.geometry.extent(region.shape, None),
    )

    def plain(inputs: Arrays) -> jax.Array:
        return _as_result(
            result, evaluate(before, inputs, extent, region.computation.arithmetic)["y"]
        )

    @jax.custom_jvp
    def maximum(of_rows: jax.Array, inputs: Arrays) -> jax.Array:
        return _as_result(result, of_rows)

    maximum.defjvp(
        lambda args, tangents: (maximum(*args), jax.jvp(plain, args[1:], tangents[1:])[1])
    )
    return maximum(jax.lax.stop_gradient(of_rows), inputs)
