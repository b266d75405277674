"""Batch norm's six kernels in plain JAX.

Activation-sized arrays are (..., outer, channels, inner), and the others (..., channels).
src/device/batch_norm/backward.cuh has the gradient's formula.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_norm._ops import activation as act
from jax_norm._ops import checks, moments
from jax_norm._ops.batch import relu_mask
from jax_norm._ops.batch.arrays import RELU_MASK, of_shortcut
from jax_norm._primitive.kernel import Arrays
from jax_norm._region.elementwise import rsqrt

_POSITIONS = (-3, -1)


@dataclasses.dataclass(frozen=True)
class Options:
    epsilon: float
    activation: act.Activation
    dtype: np.dtype  # The dtype of y and of the residual.
    frozen: bool = False  # The statistics do not depend on x.
    has_shortcut: bool = False  # The residual has a norm of its own.
    tiled_mask: bool = False  # See relu_mask.py.
    count: int = 0  # For backward_apply: the values behind a channel's statistics, on all devices.
    group: int = 1  # For group norm: the channels that share statistics.

    def attributes(self, shape: tuple[int, ...]) -> dict[str, Any]:
        return {
            "epsilon": np.float32(self.epsilon),
            "activation": self.activation or "none",
            "dtype": self.dtype.name,
            "frozen": self.frozen,
            "tiled_gate": self.tiled_mask,
            "count": np.float32(self.count),
            "group": np.int32(self.group),
        }


def preactivation(
    epsilon: float,
    x: jax.Array,
    mean: jax.Array,
    var: jax.Array,
    scale: jax.Array | None = None,
    bias: jax.Array | None = None,
    residual: jax.Array | None = None,
) -> jax.Array:
    """The activation's input, in mean's dtype. Here all arrays broadcast against x."""
    z = _scaled((x.astype(mean.dtype) - mean) * rsqrt(var + epsilon), scale)
    for term in (bias, residual):
        if term is not None:
            z += term.astype(z.dtype)
    return z


def _scaled(array: jax.Array, scale: jax.Array | None) -> jax.Array:
    """The scale is never merged with the inverse deviation: their product could overflow."""
    return array if scale is None else array * scale.astype(array.dtype)


def stats(options: Options, x: jax.Array) -> Arrays:
    mean, var, _ = moments.measure(x.astype(jnp.float32), (x.ndim - 3, x.ndim - 1))
    return {"mean": mean.squeeze(_POSITIONS), "var": var.squeeze(_POSITIONS)}


def apply(options: Options, **operands: jax.Array) -> Arrays:
    if "residual_mean" in operands:
        operands["residual"] = _preactivation(options, of_shortcut(operands))
    z = _preactivation(options, operands)
    y = act.activate(z, options.activation).astype(options.dtype)
    return {"y": y, RELU_MASK: relu_mask.of(z, options.tiled_mask)}


def forward(options: Options, **operands: jax.Array) -> Arrays:
    measured = stats(options, operands["x"])
    return measured | apply(options, **operands, **measured)


def backward_reduce(options: Options, **operands: jax.Array) -> Arrays:
    g, centered = _gradient_and_centered(options, operands)
    dscale = (g * centered).sum(_POSITIONS) * rsqrt(operands["var"] + options.epsilon)
    return {"dscale": dscale, "dbias": g.sum(_POSITIONS)}


def backward_apply(options: Options, **operands: jax.Array) -> Arrays:
    """`dmean` and `dvar` are the moments' whole gradients, through y too."""
    return _input_gradients(options, operands, options.count)


def backward(options: Options, **operands: jax.Array) -> Arrays:
    sums = backward_reduce(options, **operands)
    through_y = {} if options.frozen else sums
    return sums | _input_gradients(options, operands | through_y, positions(operands["x"]))


def through_output(options: Options, saved: Arrays, sums: Arrays) -> Arrays:
    """The gradients that reach the moments through y, from dscale and dbias."""
    r = rsqrt(saved["var"] + options.epsilon)
    dbias, dscale = (_scaled(sums[name], saved.get("scale")) for name in ("dbias", "dscale"))
    return {"dmean": -dbias * r, "dvar": -0.5 * dscale * r * r}


def positions(x: jax.Array) -> int:
    """The number of a channel's values in one sample."""
    return x.shape[-3] * x.shape[-1]


def kernel_dtype(x: np.dtype, y: np.dtype) -> np.dtype:
    """A kernel's input and output have one dtype, or one of them is float32."""
    return y if checks.promote(x, y) in (x, y) else np.dtype(jnp.float32)


def _input_gradients(options: Options, operands: Arrays, count: int) -> Arrays:
    def average(per_channel: jax.Array) -> jax.Array:
        return _broadcastable(per_channel / float(max(count, 1)))

    g, centered = _gradient_and_centered(options, operands)
    r, scale = rsqrt(operands["var"] + options.epsilon), operands.get("scale")
    # Subtracted before scaling, so that a single value's gradient is exactly 0.
    direct = g - average(operands["dbias"]) if "dbias" in operands else g
    dx = _scaled(direct, None if scale is None else _broadcastable(scale)) * _broadcastable(r)
    if "dbias" in operands:
        dx -= centered * average(_scaled(operands["dscale"], scale) * r * r)
    if "dmean" in operands:
        dx += average(operands["dmean"])
    if "dvar" in operands:
        dx += centered * average(2 * operands["dvar"])
    return {"dx": dx.astype(operands["x"].dtype), "dresidual": g.astype(options.dtype)}


def _broadcastable(per_channel: jax.Array) -> jax.Array:
    return jnp.expand_dims(per_channel, _POSITIONS)


def _preactivation(options: Options, operands: Arrays) -> jax.Array:
    names = [name for name in ("mean", "var", "scale", "bias") if name in operands]
    per_channel = {name: _broadcastable(operands[name]) for name in names}
    return preactivation(
        options.epsilon, operands["x"], **per_channel, residual=operands.get("residual")
    )


def _gradient_and_centered(options: Options, operands: Arrays) -> tuple[jax.Array, jax.Array]:
    dy = operands["dy"].astype(jnp.float32)
    if RELU_MASK in operands:
        g = relu_mask.apply(operands[RELU_MASK], options.tiled_mask, dy)
    else:
        g = act.through_activation(_preactivation(options, operands), dy, options.activation)
    return g, operands["x"].astype(jnp.float32) - _broadcastable(operands["mean"])
