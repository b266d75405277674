"""Runs a task of one norm on the built slab kernels, whose handlers are in src/host/batch_norm/.

The kernels write a fixed few values for each channel. Plain JAX derives a task's other small
results from those, and XLA drops that work where nothing uses it.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_norm._backends.backend import CustomCall, Launch
from jax_norm._backends.in_jax import run_task, sum_all_to
from jax_norm._backends.packing import DenseBits
from jax_norm._backends.task import ArrayType, Shaped, Stage, Task, shape_of_x
from jax_norm._region.arrays import FLOAT32, Arrays, Names
from jax_norm._region.bits import BITS
from jax_norm._region.formula import SHORTCUT, Formula
from jax_norm._region.program import Builder, Program
from jax_norm._runtime import extension

PARAMETERS = ("scale", "bias", "pre_bias")
STATISTICS = ("mean", "var")

# What a second pass of its own gets of backward's sums: the moments' gradients over the count.
SHARES = ("mean_share", "var_share")

_SUMS = ("dscale", "dbias")
_LIKE_X = ("x", "shortcut", "y", "dx", "dshortcut", "dy")

# The handlers' names for the arrays that have others here.
_NAMES = {
    BITS: "gate",
    "shortcut": "residual",
    "dshortcut": "dresidual",
    **dict(zip(SHARES, ("dmean", "dvar"), strict=True)),
    **{SHORTCUT + name: f"residual_{name}" for name in ("scale", "bias", *STATISTICS)},
}


def run_forward(
    formula: Formula, task: Task, operands: Arrays, results: Names, launch: Launch
) -> Arrays:
    builder = Builder()
    nodes = builder.inline(task.program, {})
    wide = {name: nodes[name] for name in results if name in ("y", BITS)}
    small = {name: nodes[name] for name in results if name not in wide}
    ops = {builder.nodes[number].op: number for number in nodes.values()}
    if task.slabs.stage == Stage.REDUCE:
        pairs = zip(STATISTICS, ("mean", "variance"), strict=True)
        written = {name: ops[op] for name, op in pairs if op in ops}
    else:
        written = {name: nodes[name] for name in STATISTICS if small}
    if not {*small.values()} <= {*written.values()}:
        written["excess"] = builder.apply("sub", ops["mean"], nodes["mean"])
    values = _launch(formula, task, builder.finish(wide | written), operands, launch)

    def value_of(number: int) -> jax.Array:
        if name := next((name for name, node in written.items() if node == number), None):
            return values[name]
        if builder.nodes[number].op == "mean":
            return values["mean"] + values["excess"]
        return values["mean"] + operands["pre_bias"].astype(jnp.float32)  # The group's mean.

    return values | {name: value_of(number) for name, number in small.items()}


def run_backward(
    formula: Formula, task: Task, operands: Arrays, results: Names, launch: Launch
) -> Arrays:
    shape, builder = shape_of_x(operands), Builder()
    operands = operands if "dy" in operands else operands | {"dy": jnp.zeros(shape, formula.dtype)}
    program = task.program_for(operands).only(results)
    nodes = builder.inline(program, {})
    written = {name: nodes[name] for name in results if name in _LIKE_X}
    for number, node in enumerate(builder.nodes[:]):
        if node.op == "row_sum" and _has_deviation(builder.finish({"": number})):
            spread = builder.apply(
                "add", builder.operand("var", node.span), builder.constant(formula.epsilon)
            )
            written["dscale"] = builder.apply("mul", number, builder.apply("rsqrt", spread))
        elif node.op == "row_sum":
            written["dbias"] = number
    values = _launch(formula, task, builder.finish(written), operands, launch)

    def sums(reductions: Program) -> Arrays:
        spread = operands["var"] + np.float32(formula.epsilon)
        return {
            name: jnp.where(spread == jnp.inf, 0, values["dscale"] * jnp.sqrt(spread))
            if _has_deviation(reductions.only([name]))
            else values["dbias"]
            for name, _ in reductions.results
        }

    others = tuple(name for name in results if name not in values)
    types = {name: task.type_of(name) for name in results if name in values}
    derived = run_task(task, operands, others, reduce=sums) if others else {}
    return sum_all_to(values, types, shape) | derived


def _has_deviation(row_sum: Program) -> bool:
    """Returns whether it sums the gradient times x's deviation, and not the gradient alone."""
    term = row_sum.nodes[row_sum.nodes[-1].args[0]]
    return term.op == "mul" and any(row_sum.nodes[arg].op == "center" for arg in term.args)


def _launch(
    formula: Formula, task: Task, program: Program, operands: Arrays, launch: Launch
) -> Arrays:
    """Runs a program whose results are the kernel's. Batch norm's batch becomes part of outer."""
    shape, slabs = shape_of_x(operands), task.slabs
    *mapped, batch, outer, channels, inner = shape
    merged, per_channel = shape, slabs.channels_shape(shape)
    if slabs.outer_axes == 2:
        last = (batch * outer, channels, inner) if channels > 1 else (1, 1, batch * outer * inner)
        merged = (*mapped, 1, *last)

    def for_kernel(name: str, array: jax.Array) -> jax.Array:
        if name in _LIKE_X:
            return jnp.broadcast_to(array, shape).reshape(merged)
        is_shared = name.removeprefix(SHORTCUT) in PARAMETERS and array.size == channels
        return array if is_shared or name == BITS else jnp.broadcast_to(array, per_channel)

    def type_of(name: str) -> ArrayType:
        if name in _LIKE_X:
            return ArrayType.of(
                operands["x"].dtype if name == "dx" else formula.dtype, merged, merged
            )
        return task.type_of(name) if name == BITS else ArrayType.of(FLOAT32, per_channel, merged)

    results = tuple(name for name, _ in program.results)
    arrays = {name: for_kernel(name, operands[name]) for name in ("x", *operands)}
    types = {name: type_of(name) for name in (*results, *[BITS] * (BITS in operands))}
    arranged = dataclasses.replace(task, program=program, types=tuple(types.items()))
    values = launch(arranged, arrays, results)
    return {name: a.reshape(shape) if name in _LIKE_X else a for name, a in values.items()}


def custom_call(
    formula: Formula,
    is_group: bool,
    task: Task,
    operands: Mapping[str, Shaped],
    results: Mapping[str, Shaped],
) -> CustomCall:
    """Describes a launch. For a group norm's two passes, the kernel also pools the channels."""
    shape, slabs = shape_of_x(operands), task.slabs
    choose = _backward_handler if task.is_backward else _forward_handler
    target, taken, always = choose(task, is_group)
    per_channel = jax.ShapeDtypeStruct(slabs.channels_shape(shape), FLOAT32)
    unused: dict[str, Shaped] = {name: per_channel for name in always if name not in results}
    if BITS in results and "y" not in results:
        unused["y"] = jax.ShapeDtypeStruct(shape, formula.dtype)
    bits = task.packing_of(BITS)
    attributes: dict[str, Any] = {
        "epsilon": np.float32(formula.epsilon),
        "activation": formula.activation or "none",
        "dtype": formula.dtype.name,
        "frozen": not slabs.measures,
        "tiled_gate": isinstance(bits, DenseBits) and bits.is_tiled,
        "count": np.float32(1),  # The `SHARES` are already divided.
        "group": np.int32(slabs.group),
    }
    return CustomCall(
        f"jax_norm_{target}",
        {_NAMES.get(name, name): name for name in ("x", *taken) if name in operands},
        {_NAMES.get(name, name): name for name in results},
        unused,
        lambda: attributes,
        extension.require().SLAB_WORKSPACE_BYTES,
    )


def _forward_handler(task: Task, is_group: bool) -> tuple[str, Names, Names]:
    """Returns the handler, the operands that it takes beside x, and the results that it demands."""
    shortcut = ("shortcut", *(SHORTCUT + name for name in ("scale", "bias", *STATISTICS)))
    if task.slabs.stage == Stage.APPLY or not task.slabs.measures:
        return "batch_apply", ("scale", "bias", *STATISTICS, *shortcut), ()
    if task.slabs.stage == Stage.REDUCE:
        return "batch_stats", (), STATISTICS
    if is_group:
        return "group_forward", PARAMETERS, STATISTICS
    return "batch_forward", ("scale", "bias", *shortcut), STATISTICS


def _backward_handler(task: Task, is_group: bool) -> tuple[str, Names, Names]:
    """Returns the same as `_forward_handler`, for backward."""
    kept = ("scale", "bias", *STATISTICS, "shortcut", BITS, "dy")
    if task.slabs.stage == Stage.REDUCE:
        return "batch_backward_reduce", kept, _SUMS
    if task.slabs.stage == Stage.APPLY:
        return "batch_backward_apply", (*kept, *SHARES), ()
    if is_group:
        return "group_backward", kept, _SUMS
    return "batch_backward", (*kept, "dmean", "dvar"), _SUMS
