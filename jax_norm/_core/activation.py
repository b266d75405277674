"""The fused activations in plain JAX, and the one bit an element that add+ReLU keeps."""

import math
from typing import Literal

import jax
import jax.numpy as jnp

Activation = Literal["relu", "silu"] | None


def activate(z: jax.Array, activation: Activation) -> jax.Array:
    if activation is None:
        return z
    return jax.nn.relu(z) if activation == "relu" else jax.nn.silu(z)


def through_activation(z: jax.Array, gradient: jax.Array, activation: Activation) -> jax.Array:
    """Turns the gradient of `activate(z)` into that of z."""
    if activation is None:
        return gradient
    if activation == "relu":
        return jnp.where(z > 0, gradient, 0)
    sigmoid = jax.nn.sigmoid(z)
    return gradient * (sigmoid * (1 + z * (1 - sigmoid)))


def relu_gate(z: jax.Array, batch_rank: int) -> jax.Array:
    """For each sample, bytes in which bit i % 8 of byte i // 8 says that element i is positive."""
    flat = (z > 0).reshape(*z.shape[:batch_rank], math.prod(z.shape[batch_rank:]))
    return jnp.packbits(flat, axis=-1, bitorder="little")


def through_gate(gate: jax.Array, gradient: jax.Array) -> jax.Array:
    count = math.prod(gradient.shape[gate.ndim - 1 :])
    bits = jnp.unpackbits(gate, axis=-1, count=count, bitorder="little")
    return jnp.where(bits.reshape(gradient.shape) != 0, gradient, 0)
