"""ResNet-50 (v1.5) in bfloat16, on either batch norm. Both have the same variables."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import jax_norm.linen

Conv = functools.partial(nn.Conv, use_bias=False, dtype=jnp.bfloat16)
_NORM: dict[str, Any] = {"use_running_average": False, "momentum": 0.9, "dtype": jnp.bfloat16}


def stock_norm(x: jax.Array, residual: jax.Array | None = None, relu: bool = True) -> jax.Array:
    y = nn.BatchNorm(**_NORM)(x)
    y = y if residual is None else y + residual
    return nn.relu(y) if relu else y


def fused_norm(x: jax.Array, residual: jax.Array | None = None, relu: bool = True) -> jax.Array:
    layer = jax_norm.linen.BatchNorm(**_NORM, activation="relu" if relu else None)
    return layer(x, residual=residual)


class ResNet50(nn.Module):
    fused: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        norm = fused_norm if self.fused else stock_norm
        x = norm(Conv(64, (7, 7), 2, padding=3)(x))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        for stage, blocks in enumerate((3, 4, 6, 3)):
            width = 64 * 2**stage
            for block in range(blocks):
                stride = 2 if stage > 0 and block == 0 else 1
                y = norm(Conv(width, (1, 1))(x))
                y = norm(Conv(width, (3, 3), stride)(y))
                if block == 0:
                    x = norm(Conv(4 * width, (1, 1), stride)(x), relu=False)
                x = norm(Conv(4 * width, (1, 1))(y), residual=x)
        return nn.Dense(1000, dtype=jnp.bfloat16)(x.mean((1, 2))).astype(jnp.float32)
