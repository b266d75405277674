"""Layer norm's and RMS norm's two kernels in plain JAX.

Every array has x's rank and broadcasts against it, but for `seeds` and `stats`, which have one or
two values for each row.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_norm._ops import checks
from jax_norm._ops.activation import Activation, activate
from jax_norm._ops.call_names import Kind
from jax_norm._ops.moments import measure, measure_rows_at_once
from jax_norm._ops.row import dropout
from jax_norm._ops.row.arrays import NORM_PARAMETERS, SETS
from jax_norm._primitive.kernel import Arrays
from jax_norm._region.elementwise import rsqrt
from jax_norm._region.narrow import round_to


@dataclasses.dataclass(frozen=True)
class Options:
    centered: bool  # Layer norm, rather than RMS norm.
    epsilon: float
    scale_offset: float
    activation: Activation
    rates: tuple[float, float]  # The rate of each branch's dropout.
    dtypes: tuple[tuple[str, np.dtype], ...]  # For the inputs, the outputs and the sum.
    shared_axes: int = 0  # The last batch axes, which have the same parameters, as the rows do.
    one_pass: bool = False  # For small calls on the JAX path, where each launch counts.
    kind: Kind = "row"  # It differs for a group norm that runs as rows.

    def dtype(self, name: str) -> np.dtype:
        return dict(self.dtypes)[name]

    def has(self, name: str) -> bool:
        return name in dict(self.dtypes)

    @property
    def wide(self) -> np.dtype:
        """The dtype of the arithmetic."""
        return checks.promote(jnp.float32, *dict(self.dtypes).values())

    def count_shared(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape[-3 - self.shared_axes : -3])

    def attributes(self, shape: tuple[int, ...]) -> dict[str, Any]:
        attributes = {
            "shared": np.int64(self.count_shared(shape)),
            "centered": self.centered,
            "epsilon": np.float32(self.epsilon),
            "scale_offset": np.float32(self.scale_offset),
            "activation": self.activation or "none",
            "sum_dtype": self.dtype("sum").name,
        }
        for prefix, rate in zip(SETS, self.rates, strict=True):
            attributes[f"{prefix}threshold"] = np.uint32(dropout.threshold(rate))
            attributes[f"{prefix}gain"] = np.float32(dropout.gain(rate))
        return attributes


def plain(
    options: Options, inputs: Arrays, axes: tuple[int, ...], mask: jax.Array | None
) -> Arrays:
    """The JAX path, for arrays that are not collapsed."""
    arrays = _widen(options, inputs)
    total = _join(options, arrays)
    if total is not arrays["x"] or options.dtype("x") != options.dtype("sum"):
        total = round_to(total, options.dtype("sum"))
    results = _normalize(options, arrays | {"x": total}, axes, mask) | {"sum": total}
    return _narrow(options, results)


def forward(options: Options, **operands: jax.Array) -> Arrays:
    results = plain(options, operands, (-1,), None)
    stats = [results["inverse_std"], results["mean"]][: 1 + options.centered]
    return results | {"stats": jnp.concatenate(stats, -1)}


def backward(options: Options, **operands: jax.Array) -> Arrays:
    """`x` is the sum here. Unlike the kernel, this recomputes the statistics from it."""
    arrays = _widen(options, operands)
    given = {f"{p}y": arrays[f"d{p}y"] for p in SETS if f"d{p}y" in arrays}

    def outputs(inputs: Arrays) -> Arrays:
        results = _normalize(options, inputs, (-1,), None)
        return {name: results[name] for name in given}

    inputs = {name: arrays[name] for name in ("x", *NORM_PARAMETERS) if name in arrays}
    (gradients,) = jax.vjp(outputs, inputs)[1](given)
    total = gradients["x"] + arrays["dsum"] if "dsum" in arrays else gradients["x"]
    gradients |= _split(options, arrays, total)
    return {f"d{name}": array for name, array in _narrow(options, gradients).items()}


def row_scale_gradient(options: Options, **operands: jax.Array) -> jax.Array:
    """The gradient of row_scale, given backward's operands and its result `dresidual`."""
    arrays = _widen(options, operands)
    terms = _scaled(_branches(options, arrays, "branch"), arrays, "layer_scale")
    return (arrays["dresidual"] * terms).sum(-1, keepdims=True)


def _widen(options: Options, operands: Arrays) -> Arrays:
    return {n: a if n == "seeds" else a.astype(options.wide) for n, a in operands.items()}


def _narrow(options: Options, results: Arrays) -> Arrays:
    return {n: a.astype(options.dtype(n)) if options.has(n) else a for n, a in results.items()}


def _scaled(array: jax.Array, arrays: Arrays, *factors: str) -> jax.Array:
    for name in factors:
        if name in arrays:
            array *= arrays[name]
    return array


def _branches(options: Options, arrays: Arrays, name: str) -> jax.Array:
    if "pre_bias" in arrays:
        arrays = arrays | {name: arrays[name] + arrays["pre_bias"]}
    first, *rest = (
        dropout.drop(arrays[prefix + name], arrays.get("seeds"), branch, options.rates[branch])
        for branch, prefix in enumerate(SETS)
        if prefix + name in arrays
    )
    return sum(rest, first)


def _join(options: Options, arrays: Arrays) -> jax.Array:
    total = _scaled(_branches(options, arrays, "x"), arrays, "row_scale", "layer_scale")
    return total + arrays["residual"] if "residual" in arrays else total


def _split(options: Options, arrays: Arrays, gradient: jax.Array) -> Arrays:
    """Takes the sum's gradient back through `_join`."""
    rows = range(-3 - options.shared_axes, -2)
    gradients = {"residual": gradient}
    gradient = _scaled(gradient, arrays, "row_scale")
    if "branch" in arrays:
        terms = gradient * _branches(options, arrays, "branch")
        gradients["layer_scale"] = terms.sum(rows, keepdims=True)
    gradient = _scaled(gradient, arrays, "layer_scale")
    for branch, prefix in enumerate(SETS):
        rate = options.rates[branch]
        gradients[f"{prefix}x"] = dropout.drop(gradient, arrays.get("seeds"), branch, rate)
    return gradients | {"pre_bias": gradients["x"].sum(rows, keepdims=True)}


def _normalize(
    options: Options, arrays: Arrays, axes: tuple[int, ...], mask: jax.Array | None
) -> Arrays:
    x = arrays["x"]
    if options.one_pass and options.centered:
        mean, var = measure_rows_at_once(x)
    else:
        mean, var, _ = measure(x, tuple(axis % x.ndim for axis in axes), mask, options.centered)
    inverse_std = rsqrt(var + options.epsilon)
    normalized = (x - mean if options.centered else x) * inverse_std
    results = {"inverse_std": inverse_std, "mean": mean}
    for prefix in SETS:
        z = normalized
        if f"{prefix}scale" in arrays:
            z *= arrays[f"{prefix}scale"] + options.scale_offset
        if f"{prefix}bias" in arrays:
            z += arrays[f"{prefix}bias"]
        if options.has(f"{prefix}y"):
            results[f"{prefix}y"] = activate(z, options.activation)
    return results
