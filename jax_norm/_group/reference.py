"""Group norm's two kernels in plain JAX, with batch norm's array shapes."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_norm._batch import reference as batch
from jax_norm._batch.reference import Options
from jax_norm._core import moments
from jax_norm._core.kernel import Arrays


def pool(options: Options, own: Arrays, pre_bias: jax.Array | None) -> Arrays:
    """From each channel's moments of x to its group's of x + pre_bias.

    `mean` is what a channel subtracts from x, and `excess` what that leaves of its own mean.
    """
    shift = 0 if pre_bias is None else pre_bias.astype(jnp.float32)
    mean, var = moments.pool(
        own["mean"] + shift, own["var"], lambda *arrays: [_average(options, a) for a in arrays]
    )
    mean = own["mean"] if options.group == 1 else mean - shift
    return {"mean": mean, "var": var, "excess": own["mean"] - mean}


def moment_gradients(options: Options, saved: Arrays, sums: Arrays) -> Arrays:
    """Each channel's share of the gradients of its group's moments."""
    through_y = batch.through_output(options, saved, sums)
    return {name: _average(options, gradient) for name, gradient in through_y.items()}


def pre_bias_gradient(options: Options, saved: Arrays, sums: Arrays) -> jax.Array:
    """The sum of dx over each channel."""
    shares = moment_gradients(options, saved, sums)
    direct = -batch.through_output(options, saved, sums)["dmean"]
    return direct + shares["dmean"] + 2 * shares["dvar"] * saved["excess"]


def forward(options: Options, pre_bias: jax.Array | None = None, **operands: jax.Array) -> Arrays:
    pooled = pool(options, batch.stats(options, operands["x"]), pre_bias)
    return pooled | batch.apply(options, **operands, **pooled)


def backward(options: Options, **operands: jax.Array) -> Arrays:
    if options.group == 1:
        return batch.backward(options, **operands)
    sums = batch.backward_reduce(options, **operands)
    counted = dataclasses.replace(options, count=batch.positions(operands["x"]))
    shares = moment_gradients(options, operands, sums)
    return sums | batch.backward_apply(counted, **operands, **shares)


def _average(options: Options, per_channel: jax.Array) -> jax.Array:
    """Gives each channel its group's average."""
    *batch_shape, channels = per_channel.shape
    grouped = per_channel.reshape(*batch_shape, channels // options.group, options.group)
    averages = jnp.broadcast_to(grouped.mean(-1, keepdims=True), grouped.shape)
    return averages.reshape(per_channel.shape)
