"""Runs a program as plain JAX."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_norm._region import dropout
from jax_norm._region.arrays import FLOAT32, Arrays
from jax_norm._region.elementwise import TABLE
from jax_norm._region.narrow import round_to
from jax_norm._region.program import Custom, Node, Program, numbered, value_of
from jax_norm._region.reductions import REDUCTIONS, Extent, Reducer

_NO_EXTENT = Extent((), ())  # For a program that is only element-wise.


def evaluate(
    program: Program,
    operands: Mapping[str, jax.Array],
    extent: Extent = _NO_EXTENT,
    dtype: np.dtype = FLOAT32,
) -> Arrays:
    """Returns the program's results, in the `dtype` of its arithmetic. Operands have x's rank.

    A result has size 1 on the axes along which it does not vary, and a constant one is a scalar.
    """
    return _Evaluation(program, operands, extent, dtype, None).results()


def apply(node: Node, *args: jax.Array, enclosing: Custom | None = None) -> jax.Array:
    """Computes one element-wise node. `enclosing` is the function whose rule it is part of."""
    if node.op == "widen":
        return args[0]
    if node.op == "narrow":
        return round_to(args[0], np.dtype(str(node.param)))
    if isinstance(node.param, Custom):
        custom = node.param if node.param.rule else enclosing
        assert custom is not None
        return _custom_function(custom)(*jnp.broadcast_arrays(*args))[node.param.index]
    # Where `lax` broadcasts, JAX keeps the small array for backward, and not a copy of x's size.
    if len(args) > 2:
        args = tuple(jnp.broadcast_arrays(*args))
    rank = max(map(jnp.ndim, args))
    args = tuple(jax.lax.broadcast_to_rank(arg, rank) if jnp.ndim(arg) else arg for arg in args)
    return TABLE[node.op].function(*args, *([] if node.param is None else [node.param]))


class _Evaluation:
    def __init__(
        self,
        program: Program,
        operands: Mapping[str, jax.Array],
        extent: Extent,
        dtype: np.dtype,
        enclosing: Custom | None,
    ) -> None:
        self.program, self.operands, self.extent = program, operands, extent
        self.dtype, self.enclosing, self.reducer = dtype, enclosing, Reducer(extent)
        tangents = (n for name, n in program.operands.items() if enclosing and name[0] == "t")
        self.tangents = program.following(tangents)

    def results(self) -> Arrays:
        values: list[jax.Array] = []
        for number, node in enumerate(self.program.nodes):
            values.append(self._value(number, node, [values[arg] for arg in node.args]))
        return {name: values[number] for name, number in self.program.results}

    def _value(self, number: int, node: Node, args: list[jax.Array]) -> jax.Array:
        dtype, extent = np.dtype(bool) if node.is_bool else self.dtype, self.extent
        if node.op == "operand":
            array = self.operands[str(node.param)]
            return array if array.dtype == dropout.SEED_DTYPE else array.astype(dtype)
        if node.op == "constant":
            return jnp.asarray(value_of(node).astype(dtype))
        if node.op == "inverse_width":
            return jnp.asarray(extent.inverse_width(), dtype)
        if node.op == "column":
            return jax.lax.broadcast_to_rank(
                jnp.arange(extent.width, dtype=dtype), len(extent.shape)
            )
        if node.op in REDUCTIONS:
            return REDUCTIONS[node.op](self.reducer, *args)
        if node.op in ("part", "whole"):
            pairing = self.program.pairing
            assert pairing is not None
            args = [jax.lax.broadcast_to_rank(arg, len(extent.shape)) for arg in args]
            if node.op == "whole":
                return pairing.gather(extent.width, *args)
            return pairing.scatter(extent.width, *args)[node.param == 1]
        if isinstance(node.param, dropout.Dropout):
            return dropout.is_kept(node.param, extent.width, *args)
        is_tangent = node.op == "narrow" and number in self.tangents
        if is_tangent and np.dtype(str(node.param)).itemsize > 1:
            return args[0]  # Gradients pass unrounded.
        return apply(node, *args, enclosing=self.enclosing)


def _custom_function(custom: Custom) -> Callable[..., list[jax.Array]]:
    """Returns the function with its derivative rule. It gives all of its results."""
    names = [name for name, _ in custom.value.results]

    @jax.custom_jvp
    def function(*args: jax.Array) -> list[jax.Array]:
        results = evaluate(custom.value, numbered(args), dtype=args[0].dtype)
        return [jnp.broadcast_to(results[name], args[0].shape) for name in names]

    @function.defjvp
    def rule(args: Any, tangents: Any) -> Any:
        assert custom.rule is not None
        operands = numbered(args) | numbered(tangents, "t")
        results = _Evaluation(custom.rule, operands, _NO_EXTENT, args[0].dtype, custom).results()
        return tuple(
            [jnp.broadcast_to(results[prefix + name], args[0].shape) for name in names]
            for prefix in ("", "d")
        )

    return function
