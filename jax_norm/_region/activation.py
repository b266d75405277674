"""The activations that the public functions take by name."""

import functools
from collections.abc import Callable
from typing import Literal

import jax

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
    """Returns the activation's program, whose operand and result are both named "0"."""
    return from_jaxpr.trace(lambda z: activate(z, activation), [False])
