"""Runs a program as plain JAX."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_norm._region.elementwise import TABLE
from jax_norm._region.narrow import round_to
from jax_norm._region.program import Custom, Node, Pairing, Program, numbered, value_of


def evaluate(program: Program, operands: Mapping[str, Any], width: int) -> dict[str, Any]:
    """The results in float32. Each operand has x's rank, with the row as its last axis.

    A result has size 1 on the axes along which it does not vary, and a constant one is a scalar.
    """
    return _run(program, operands, width, None)


def apply(node: Node, *args: Any, enclosing: Custom | None = None) -> Any:
    """One element-wise node. `enclosing` is the function whose rule the node is part of."""
    if node.op == "widen":
        return args[0]
    if node.op == "narrow":
        return round_to(args[0], np.dtype(str(node.param)))
    args = tuple(jnp.broadcast_arrays(*args))
    if isinstance(node.param, Custom):
        function = _custom_function(node.param if node.param.rule else enclosing)
        return function(*args)[node.param.index]
    return TABLE[node.op].function(*args, *([] if node.param is None else [node.param]))


def join(pairing: Pairing, first: jax.Array, second: jax.Array, width: int) -> jax.Array:
    """Puts two arrays with a value for each pair into a row's columns. Other columns are 0."""
    pairs = jnp.stack([first, second], -1 if pairing.interleaved else -2)
    padding = [(0, 0)] * (first.ndim - 1) + [(0, width - pairing.columns)]
    return jnp.pad(pairs.reshape(*first.shape[:-1], pairing.columns), padding)


def _run(
    program: Program, operands: Mapping[str, Any], width: int, enclosing: Custom | None
) -> dict[str, Any]:
    rank = max(map(jnp.ndim, operands.values()), default=1)
    tangents = (n for name, n in program.operands.items() if enclosing and name.startswith("t"))
    linear = program.following(tangents)
    values: list[Any] = []
    for number, node in enumerate(program.nodes):
        args = [values[arg] for arg in node.args]
        if node.op == "operand":
            value = operands[str(node.param)].astype(bool if node.is_bool else jnp.float32)
        elif node.op == "constant":
            value = jnp.asarray(value_of(node))
        elif node.op == "narrow" and number in linear and np.dtype(str(node.param)).itemsize > 1:
            value = args[0]  # Gradients pass unrounded.
        elif node.op in TABLE or node.op in ("widen", "narrow", "custom"):
            value = apply(node, *args, enclosing=enclosing)
        else:
            args = [jax.lax.broadcast_to_rank(arg, rank) for arg in args]
            value = _across_columns(node.op, args, width, program.pairing)
        values.append(value)
    return {name: values[number] for name, number in program.results}


def _across_columns(op: str, args: list[jax.Array], width: int, pairing: Any) -> jax.Array:
    if op == "inverse_width":
        return jnp.float32(1 / width)
    if op == "is_paired":
        return jnp.arange(width) < pairing.columns
    columns = pairing.columns // 2 if op == "join" else width
    shape = (*jnp.broadcast_shapes(*(arg.shape[:-1] for arg in args)), columns)
    x, *others = (jnp.broadcast_to(arg, shape) for arg in args)
    if op == "join":
        return join(pairing, x, others[0], width)
    if op in ("first", "second"):
        side, half = int(op == "second"), pairing.columns // 2
        if pairing.interleaved:
            return jax.lax.slice_in_dim(x, side, pairing.columns, 2, axis=-1)
        return jax.lax.slice_in_dim(x, side * half, (side + 1) * half, axis=-1)
    if op in ("row_sum", "row_max"):
        return (jnp.sum if op == "row_sum" else jnp.max)(x, -1, keepdims=True)
    # The first estimate is only an origin: the second step corrects its rounding.
    origin = jax.lax.stop_gradient(x.mean(-1, keepdims=True))
    correction = (x - origin).mean(-1, keepdims=True)
    if op == "mean":
        return origin + correction
    return variance_from(jnp.square(x - origin).mean(-1, keepdims=True), correction)


def variance_from(mean_square: jax.Array, mean: jax.Array) -> jax.Array:
    """Returns the variance. It is never negative, and is infinite if the squares overflowed."""
    variance = mean_square - jnp.square(jnp.where(mean_square == jnp.inf, 0, mean))
    return jnp.where(variance < 0, 0, variance)


def _custom_function(custom: Any) -> Any:
    """It gives all of the function's results."""
    names = [name for name, _ in custom.value.results]

    @jax.custom_jvp
    def function(*args: jax.Array) -> list[jax.Array]:
        results = _run(custom.value, numbered(args), 1, None)
        return [jnp.broadcast_to(results[name], args[0].shape) for name in names]

    @function.defjvp
    def rule(args: Any, tangents: Any) -> Any:
        results = _run(custom.rule, numbered(args) | numbered(tangents, "t"), 1, custom)
        return tuple(
            [jnp.broadcast_to(results[prefix + name], args[0].shape) for name in names]
            for prefix in ("", "d")
        )

    return function
