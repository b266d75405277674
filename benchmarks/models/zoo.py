"""Blocks of published architectures, written the way their users write them, at real widths.

Transformers are a few layers deep: the share of time in norms does not depend on depth.
"""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

BF16, F32 = jnp.bfloat16, jnp.float32
Dense = partial(nn.Dense, dtype=BF16)
Linear = partial(nn.Dense, dtype=BF16, use_bias=False)
Conv = partial(nn.Conv, dtype=BF16, use_bias=False)


class HandRMSNorm(nn.Module):
    """Rounds before it multiplies by the weight, as Llama does. Gemma's has an offset of 1."""

    offset: float = 0.0

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        wide = x.astype(F32)
        y = (wide * jax.lax.rsqrt(jnp.mean(jnp.square(wide), -1, keepdims=True) + 1e-6)).astype(
            x.dtype
        )
        return y * (scale + self.offset if self.offset else scale).astype(x.dtype)


class HandLayerNorm(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        wide = x.astype(F32)
        y = (wide - wide.mean(-1, keepdims=True)) / jnp.sqrt(wide.var(-1, keepdims=True) + 1e-5)
        return (y * scale + bias).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class Norms:
    """Adds each kind of norm to the module that is being built."""

    train: bool = True

    def batch(self, x: Array) -> Array:
        return nn.BatchNorm(not self.train, dtype=x.dtype)(x)

    def group(self, x: Array) -> Array:
        return nn.GroupNorm(32, dtype=x.dtype)(x)

    def instance(self, x: Array) -> Array:
        return nn.InstanceNorm(dtype=x.dtype)(x)

    def layer(self, x: Array, **options: Any) -> Array:
        return nn.LayerNorm(dtype=x.dtype, **options)(x)

    def rms(self, x: Array) -> Array:
        return nn.RMSNorm(dtype=x.dtype)(x)

    def hand_layer(self, x: Array) -> Array:
        return HandLayerNorm()(x)

    def hand_rms(self, x: Array, offset: float = 0.0) -> Array:
        return HandRMSNorm(offset)(x)


class Model(nn.Module):
    norms: Norms


def attend(q: Array, k: Array, v: Array, causal: bool = False) -> Array:
    fused: Any = "cudnn" if jax.default_backend() == "gpu" else None
    y = jax.nn.dot_product_attention(q, k, v, is_causal=causal, implementation=fused)
    return y.reshape(*y.shape[:2], -1)


def self_attention(x: Array, heads: int) -> Array:
    q, k, v = (Dense(x.shape[-1])(x).reshape(*x.shape[:2], heads, -1) for _ in range(3))
    return Dense(x.shape[-1])(attend(q, k, v))


def mlp(x: Array) -> Array:
    return Dense(x.shape[-1])(nn.gelu(Dense(4 * x.shape[-1])(x)))


def rope(x: Array) -> Array:
    half = x.shape[-1] // 2
    angle = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    a, b = jnp.split(x, 2, -1)
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


class ResNet50(Model):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        norm = self.norms.batch
        x = nn.max_pool(nn.relu(norm(Conv(64, (7, 7), 2)(x))), (3, 3), (2, 2), "SAME")
        for stage, blocks in enumerate([3, 4, 6, 3]):
            for block in range(blocks):
                width, stride = 64 << stage, 2 if stage and not block else 1
                y = nn.relu(norm(Conv(width, (1, 1))(x)))
                y = nn.relu(norm(Conv(width, (3, 3), stride)(y)))
                y = norm(Conv(4 * width, (1, 1))(y))
                x = nn.relu(y + (x if block else norm(Conv(4 * width, (1, 1), stride)(x))))
        return Dense(1000)(x.mean((1, 2)))


class MobileNetV2(Model):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        norm = self.norms.batch
        x = nn.relu6(norm(Conv(32, (3, 3), 2)(x)))
        for width, stride in [(24, 2), (24, 1), (32, 2), (32, 1), (64, 2), (64, 1), (64, 1)]:
            wide = 6 * x.shape[-1]
            y = nn.relu6(norm(Conv(wide, (1, 1))(x)))
            y = nn.relu6(norm(Conv(wide, (3, 3), stride, feature_group_count=wide)(y)))
            y = norm(Conv(width, (1, 1))(y))
            x = x + y if y.shape == x.shape else y
        return x.mean((1, 2))


class UNet3D(Model):
    """The encoder of nnU-Net."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for level, width in enumerate([32, 64, 128]):
            for stride in (2 if level else 1, 1):
                x = nn.leaky_relu(self.norms.instance(Conv(width, (3, 3, 3), stride)(x)))
        return x


class DiffusionUNet(Model):
    """Residual blocks in which the time embedding scales and shifts the second norm."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        conv = partial(nn.Conv, kernel_size=(3, 3), dtype=BF16)
        time = nn.silu(Dense(512)(x[:, 0, 0]))
        for width in (128, 128, 256, 256):
            x = x if x.shape[-1] == width else conv(width, strides=1 + (width > 128))(x)
            y = conv(width)(nn.silu(self.norms.group(x)))
            scale, shift = jnp.split(Dense(2 * width)(time)[:, None, None], 2, -1)
            x = x + conv(width)(nn.silu(self.norms.group(y) * (1 + scale) + shift))
        return x


class ConvNeXt(Model):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        for stride, width in [(4, 96), (2, 192), (2, 384)]:
            x = self.norms.layer(Conv(width, (stride, stride), stride)(x))
            for _ in range(2):
                y = nn.Conv(width, (7, 7), feature_group_count=width, dtype=BF16)(x)
                gamma = self.param(f"gamma{width}_{_}", nn.initializers.ones, (width,))
                x = x + gamma.astype(BF16) * mlp(self.norms.layer(y))
        return x


class Bert(Model):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        def drop(y: Array) -> Array:
            return nn.Dropout(0.1, deterministic=False)(y)

        for _ in range(4):
            x = self.norms.layer(x + drop(self_attention(x, 12)))
            x = self.norms.layer(x + drop(mlp(x)))
        return x


class DiT(Model):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        norm = partial(self.norms.layer, use_scale=False, use_bias=False)
        time = nn.silu(x[:, 0])
        for _ in range(4):
            m = jnp.split(Dense(6 * x.shape[-1])(time)[:, None], 6, -1)
            x = x + m[0] * self_attention(norm(x) * (1 + m[1]) + m[2], 12)
            x = x + m[3] * mlp(norm(x) * (1 + m[4]) + m[5])
        return x


class Qwen3Layer(Model):
    @nn.compact
    def __call__(self, x: Array, _: Any) -> tuple[Array, None]:
        norm = self.norms.hand_rms
        y = norm(x)
        q, k, v = (Linear(n * 128)(y).reshape(*x.shape[:2], n, 128) for n in (16, 8, 8))
        x = x + Linear(1024)(attend(rope(norm(q)), rope(norm(k)), v, causal=True))
        y = norm(x)
        return x + Linear(1024)(nn.silu(Linear(3072)(y)) * Linear(3072)(y)), None


class Qwen3(Model):
    """The 0.6B model, with its layers under scan and remat."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        layer: Any = nn.remat(Qwen3Layer, prevent_cse=False)
        layers = nn.scan(layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=4)
        return self.norms.hand_rms(layers(self.norms)(x, None)[0])


class Gemma3(Model):
    """The 1B model's widths, with a norm on each side of each branch, and 8 heads of 128."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        norm = partial(self.norms.hand_rms, offset=1.0)
        for _ in range(4):
            y = norm(x)
            q, k, v = (Linear(n * 128)(y).reshape(*x.shape[:2], n, 128) for n in (8, 2, 2))
            x = x + norm(Linear(1152)(attend(rope(norm(q)), rope(norm(k)), v, causal=True)))
            y = norm(x)
            x = x + norm(Linear(1152)(nn.gelu(Linear(6912)(y)) * Linear(6912)(y)))
        return norm(x)


class GatedMixer(Model):
    """The projections and gated norm of Mamba-2, with a shift in place of its scan."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(4):
            y = self.norms.hand_rms(x)
            y, gate = Linear(2048)(y), Linear(2048)(y)
            y = jax.lax.optimization_barrier(nn.silu(y + jnp.roll(y, 1, 1)))
            x = x + Linear(1024)(self.norms.hand_rms(y * nn.silu(gate)))
        return x


class Pairformer(Model):
    """AlphaFold's triangle multiplication and transition."""

    @nn.compact
    def __call__(self, z: Array) -> Array:
        norm = self.norms.hand_layer
        for equation in ("bikc,bjkc->bijc", "bkic,bkjc->bijc"):
            y = norm(z)
            left, right = (Linear(128)(y) * nn.sigmoid(Linear(128)(y)) for _ in range(2))
            z = z + nn.sigmoid(Linear(128)(y)) * Linear(128)(
                norm(jnp.einsum(equation, left, right))
            )
            y = norm(z)
            z = z + Linear(128)(nn.silu(Linear(512)(y)) * Linear(512)(y))
        return z


class GraphNet(Model):
    """GraphCast's edge update: an MLP, a norm, then the residual add."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(4):
            x = x + self.norms.layer(Dense(512)(nn.silu(Dense(512)(x))))
        return x


class Critic(Model):
    """Float32 MLPs for ten seeds at once, as reinforcement learning runs them."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        def one(_: Any, x: Array) -> Array:
            for _ in range(3):
                x = nn.relu(self.norms.layer(nn.Dense(512)(x)))
            return nn.Dense(1)(x)

        return nn.vmap(one, variable_axes={"params": 0}, split_rngs={"params": True})(self, x)


class Entry(NamedTuple):
    model: Any
    shape: tuple[int, ...]
    dtype: Any = BF16
    train: bool = True


ZOO = {
    "resnet50": Entry(ResNet50, (128, 224, 224, 3)),
    "mobilenet_v2": Entry(MobileNetV2, (128, 224, 224, 3)),
    "unet3d": Entry(UNet3D, (2, 128, 128, 128, 8)),
    "diffusion_unet": Entry(DiffusionUNet, (64, 64, 64, 8)),
    "convnext": Entry(ConvNeXt, (128, 224, 224, 3)),
    "bert": Entry(Bert, (64, 512, 768)),
    "dit": Entry(DiT, (128, 256, 768)),
    "qwen3": Entry(Qwen3, (8, 2048, 1024)),
    "gemma3": Entry(Gemma3, (8, 2048, 1152)),
    "gated_mixer": Entry(GatedMixer, (16, 2048, 1024)),
    "pairformer": Entry(Pairformer, (2, 384, 384, 128)),
    "graph_net": Entry(GraphNet, (327660, 512)),
    "critic": Entry(Critic, (10, 4096, 64), F32),
    "resnet50_inference": Entry(ResNet50, (128, 224, 224, 3), train=False),
    "gemma3_prefill": Entry(Gemma3, (8, 2048, 1152), train=False),
}
