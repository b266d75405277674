"""An image decoder in bfloat16, on either group norm. Both have the same variables."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

import jax_norm

GROUPS = 32

Conv = functools.partial(nn.Conv, kernel_size=(3, 3), dtype=jnp.bfloat16)


class GroupNorm(nn.Module):
    """With its SiLU."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return jax_norm.group_norm(
            x, scale, bias, num_groups=GROUPS, activation="silu", epsilon=1e-6
        )


def fused_norm(x: jax.Array) -> jax.Array:
    return GroupNorm()(x)


def stock_norm(x: jax.Array) -> jax.Array:
    return nn.silu(nn.GroupNorm(GROUPS, dtype=jnp.bfloat16)(x))


class Decoder(nn.Module):
    """From latents to images of eight times their side."""

    fused: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        norm = fused_norm if self.fused else stock_norm
        x = Conv(512)(x)
        for stage, width in enumerate((512, 512, 256, 128)):
            if stage:
                x = Conv(x.shape[-1])(x.repeat(2, axis=1).repeat(2, axis=2))
            for _ in range(3):
                y = Conv(width)(norm(Conv(width)(norm(x))))
                x = y + (x if x.shape[-1] == width else Conv(width, kernel_size=(1, 1))(x))
        return Conv(3)(norm(x)).astype(jnp.float32)
