"""The fused activations in plain JAX."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp

from jax_norm._region import from_jaxpr
from jax_norm._region.program import Program

Activation = Literal["relu", "silu"] | None

# What the public functions take. A function never gets this far: see _rewrite/arguments.py.
AnyActivation = Activation | Callable[[jax.Array], jax.Array]


def activate(z: jax.Array, activation: Activation) -> jax.Array:
    if activation is None:
        return z
    return jax.nn.relu(z) if activation == "relu" else jax.nn.silu(z)


@functools.cache
def program_of(activation: Activation) -> Program:
    """Its operand and its result are both named "0"."""
    return from_jaxpr.trace(lambda z: activate(z, activation), [False])


def through_activation(z: jax.Array, gradient: jax.Array, activation: Activation) -> jax.Array:
    """Turns the gradient of `activate(z)` into that of z."""
    if activation is None:
        return gradient
    if activation == "relu":
        return jnp.where(z > 0, gradient, 0)
    sigmoid = jax.nn.sigmoid(z)
    return gradient * (sigmoid * (1 + z * (1 - sigmoid)))
