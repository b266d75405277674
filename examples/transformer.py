"""Trains a small transformer twice, on jax_norm and on plain JAX, and compares the losses.

It learns to predict the next byte of Python's `argparse` source.
"""

import argparse
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_norm

LAYERS, HEADS, WIDTH = 2, 4, 64
BATCH, TOKENS = 16, 32

AddNorm = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


def plain_add_layer_norm(
    x: jax.Array, residual: jax.Array, scale: jax.Array, bias: jax.Array
) -> tuple[jax.Array, jax.Array]:
    total = x + residual
    mean, var = total.mean(-1, keepdims=True), total.var(-1, keepdims=True)
    return (total - mean) / jnp.sqrt(var + 1e-5) * scale + bias, total


class Transformer(nn.Module):
    """Pre-norm. Each branch joins the residual stream inside the norm that follows it."""

    add_norm: AddNorm

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        def norm(name: str, branch: jax.Array, stream: jax.Array) -> tuple[jax.Array, jax.Array]:
            scale = self.param(f"{name}_scale", nn.initializers.ones, (WIDTH,))
            bias = self.param(f"{name}_bias", nn.initializers.zeros, (WIDTH,))
            return self.add_norm(branch, stream, scale, bias)

        stream = nn.Embed(256, WIDTH)(tokens)
        branch = nn.Embed(TOKENS, WIDTH)(jnp.indices(tokens.shape)[1])
        for layer in range(LAYERS):
            y, stream = norm(f"attention{layer}", branch, stream)
            branch = nn.MultiHeadAttention(HEADS)(y, mask=nn.make_causal_mask(tokens))
            y, stream = norm(f"mlp{layer}", branch, stream)
            branch = nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(y)))
        return nn.Dense(256)(norm("last", branch, stream)[0])


def train(add_norm: AddNorm, batches: np.ndarray) -> tuple[np.ndarray, str]:
    """Returns the loss at each step, and where the norms ran."""
    model, optimizer = Transformer(add_norm), optax.adam(3e-3)

    def loss_of(params: Any, batch: jax.Array) -> jax.Array:
        logits = model.apply(params, batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    def step(state: Any, batch: jax.Array) -> Any:
        params, optimizer_state = state
        loss, grads = jax.value_and_grad(loss_of)(params, batch)
        updates, optimizer_state = optimizer.update(grads, optimizer_state)
        return (optax.apply_updates(params, updates), optimizer_state), loss

    def run(batches: jax.Array) -> jax.Array:
        params = model.init(jax.random.key(0), batches[0, :, :-1])
        return jax.lax.scan(step, (params, optimizer.init(params)), batches)[1]

    program = jax.jit(run).lower(batches)
    path = "CUDA kernels" if "@jax_norm_row" in program.as_text() else "JAX path"
    return np.asarray(program.compile()(batches)), path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")

    text = np.frombuffer(inspect.getsource(argparse).encode(), np.uint8).astype(np.int32)
    starts = np.random.default_rng(0).integers(len(text) - TOKENS, size=(steps, BATCH, 1))
    batches = text[starts + np.arange(TOKENS + 1)]
    with jax.default_matmul_precision("highest"):  # Otherwise a GPU's rounding parts the curves.
        ours, path = train(jax_norm.add_layer_norm, batches)
        plain, _ = train(plain_add_layer_norm, batches)

    print(f"jax_norm runs on the {path}, on {jax.devices()[0].device_kind}.")
    print(" step  jax_norm  plain JAX")
    for step in sorted({*range(0, steps, 20), steps - 1}):
        print(f"{step:5} {ours[step]:9.4f} {plain[step]:10.4f}")
    print(f"Largest difference: {abs(ours - plain).max():.1e}")


if __name__ == "__main__":
    main()
