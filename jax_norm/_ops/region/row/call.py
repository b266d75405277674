"""The function that the marker of a row region stands for."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_norm._ops.marker import Op
from jax_norm._ops.region.call import Operand, Region, Result, place
from jax_norm._ops.region.row.passes import run_region
from jax_norm._primitive import sharding
from jax_norm._primitive.kernel import Arrays
from jax_norm._region.evaluate import evaluate, join


def _run(*, region: Region, **arrays: jax.Array) -> list[jax.Array]:
    operands = dict(region.operands)
    width, program = operands["x"].shape[-1], region.description.program
    inputs = {
        name: _place(arrays[name], own, width, program.pairing) for name, own in operands.items()
    }
    values = sharding.with_auto_axes(lambda inputs: run_region(inputs, region.description), inputs)
    return [
        values[result.name].reshape(result.shape)
        if result.max_axes is None
        else _maximum(region, result, values[result.name], inputs)
        for result in region.results
    ]


def _place(array: jax.Array, own: Operand, width: int, pairing: Any) -> jax.Array:
    array = place(array, own)
    if own.part == "half":
        return join(pairing, array, jnp.zeros_like(array), width)
    if own.part == "whole":
        return array
    missing = width - array.shape[-1]
    padding = (0, missing) if own.part == "paired" else (missing, 0)
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [padding])


def _maximum(region: Region, result: Result, of_rows: jax.Array, inputs: Arrays) -> jax.Array:
    """The kernel gives the value. A derivative is rarely wanted, and comes from plain JAX."""
    program = region.description.program
    (argument,) = program.nodes[dict(program.results)[result.name]].args
    before = program.giving({"y": argument})

    def finish(values: jax.Array) -> jax.Array:
        return values.max(result.max_axes).reshape(result.shape).astype(result.dtype)

    def plain(inputs: Arrays) -> jax.Array:
        return finish(evaluate(before, inputs, inputs["x"].shape[-1])["y"])

    @jax.custom_jvp
    def maximum(of_rows: jax.Array, inputs: Arrays) -> jax.Array:
        return finish(of_rows)

    maximum.defjvp(
        lambda args, tangents: (maximum(*args), jax.jvp(plain, args[1:], tangents[1:])[1])
    )
    return maximum(jax.lax.stop_gradient(of_rows), inputs)


OP = Op(_run, "region", is_generated=True)
