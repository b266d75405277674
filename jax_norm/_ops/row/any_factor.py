"""Layer and RMS norm with another factor than rsqrt(variance + epsilon), which `accelerate` finds.

1 / (sqrt(variance) + epsilon) is one. The factor is a program of the variance, its operand "0", and
of any scalars. No built kernel has such a norm, so its marker always becomes a generated region.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_norm._ops import cost, marker, path
from jax_norm._ops.activation import Activation, activate
from jax_norm._ops.checks import Implementation
from jax_norm._ops.moments import measure
from jax_norm._primitive import sharding
from jax_norm._region.evaluate import evaluate
from jax_norm._region.program import Program, numbered

_SCALAR = "scalar"


def mark(
    x: jax.Array,
    centered: bool,
    factor: Program,
    scalars: Sequence[jax.Array],
    *,
    axis: tuple[int, ...],
    dtype: Any,
    **parameters: jax.Array,
) -> jax.Array:
    """Leaves a marker. `axis` names x's last axes, and `parameters` has any scale and bias."""
    arrays = {"x": x, **parameters, **numbered(scalars, _SCALAR)}
    options = {"factor": factor, "axis": axis, "dtype": dtype, "activation": None}
    return marker.mark(OPS[centered], arrays | options, {*arrays})


def operands_of_factor(variance: Any, arrays: Mapping[str, Any]) -> dict[str, Any]:
    return numbered([variance, *(own for n, own in arrays.items() if n.startswith(_SCALAR))])


def _plain(
    centered: bool,
    *,
    x: jax.Array,
    factor: Program,
    axis: tuple[int, ...],
    dtype: Any,
    activation: Activation,
    implementation: Implementation = None,
    **arrays: jax.Array,
) -> jax.Array:
    """For a marker whose region could not be generated."""
    axes = tuple(range(x.ndim - len(axis), x.ndim))
    is_split = {"x sharded over a normalized axis": sharding.splits_any(x, axes)}
    width = math.prod(x.shape[axes[0] :])

    def describe() -> cost.Rows:
        return cost.Rows(x.size // width, width, x.dtype.itemsize, centered, int("scale" in arrays))

    path.choose(implementation, x, np.dtype(np.float32), is_split, describe)
    x = x.astype(jnp.float32)
    mean, variance, _ = measure(x, axes, centered=centered)
    y = (x - mean) * evaluate(factor, operands_of_factor(variance, arrays), 1)["0"]
    scale, bias = (
        sharding.beside(x, jax.lax.broadcast_to_rank(arrays.get(name, default), x.ndim))
        for name, default in (("scale", 1.0), ("bias", 0.0))
    )
    return activate(y * scale.astype(y.dtype) + bias.astype(y.dtype), activation).astype(dtype)


# By whether the norm subtracts the mean.
OPS = {
    centered: marker.Op(functools.partial(_plain, centered), name)
    for centered, name in ((True, "layer_norm"), (False, "rms_norm"))
}
