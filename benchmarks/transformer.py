"""A pre-norm transformer in bfloat16, on either layer norm. Both have the same variables."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

import jax_norm

LAYERS, HEADS, WIDTH = 12, 12, 768

Dense = functools.partial(nn.Dense, dtype=jnp.bfloat16)


class LayerNorm(nn.Module):
    """Of `stream + branch`, which it also returns."""

    @nn.compact
    def __call__(self, stream: jax.Array, branch: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        scale = self.param("scale", nn.initializers.ones, (WIDTH,))
        bias = self.param("bias", nn.initializers.zeros, (WIDTH,))
        return jax_norm.add_layer_norm(stream, branch, scale, bias, epsilon=1e-6)


def fused_norm(stream: jax.Array, branch: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    return LayerNorm()(stream, branch)


def stock_norm(stream: jax.Array, branch: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    stream = stream if branch is None else stream + branch
    return nn.LayerNorm(dtype=jnp.bfloat16)(stream), stream


def attention(x: jax.Array) -> jax.Array:
    q, k, v = (Dense(WIDTH)(x).reshape(*x.shape[:2], HEADS, -1) for _ in range(3))
    on_gpu = jax.default_backend() == "gpu"
    y = jax.nn.dot_product_attention(q, k, v, implementation="cudnn" if on_gpu else None)
    return Dense(WIDTH)(y.reshape(x.shape))


class Transformer(nn.Module):
    """Classifies sequences of embedded tokens."""

    fused: bool

    @nn.compact
    def __call__(self, stream: jax.Array) -> jax.Array:
        norm = fused_norm if self.fused else stock_norm
        branch = None
        for _ in range(LAYERS):
            y, stream = norm(stream, branch)
            y, stream = norm(stream, attention(y))
            branch = Dense(WIDTH)(nn.gelu(Dense(4 * WIDTH)(y)))
        return Dense(1000)(norm(stream, branch)[0].mean(1)).astype(jnp.float32)
