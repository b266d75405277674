"""Models that spend their time in softmax or cross-entropy, written as their users write them."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from benchmarks.models.zoo import BF16, F32, Entry, Linear, Model, mlp, rope, self_attention


class GroupedQuery(Model):
    """Qwen3's attention as einsums, with two query heads for each key."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        norm, heads = self.norms.hand_rms, partial(nn.DenseGeneral, use_bias=False, dtype=BF16)
        for _ in range(4):
            y = norm(x)
            q, k, v = (heads((n, 128))(y) for n in (16, 8, 8))
            q = rope(norm(q)).reshape(*x.shape[:2], 8, 2, 128)
            scores = jnp.einsum("bthgd,bshd->bhgts", q, rope(norm(k)))
            weights = jax.nn.softmax(scores.astype(F32) / 11.3).astype(BF16)
            mixed = jnp.einsum("bhgts,bshd->bthgd", weights, v)
            x = x + Linear(1024)(mixed.reshape(*x.shape[:2], -1))
        return x


class ViT(Model):
    """ViT-B/16 on Flax's own attention."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(4):
            x = x + nn.MultiHeadDotProductAttention(12, dtype=BF16)(self.norms.layer(x))
            x = x + mlp(self.norms.layer(x))
        return x


class TriangleAttention(Model):
    """AlphaFold's attention along the rows of the pair array, with a bias that all rows share."""

    @nn.compact
    def __call__(self, z: Array) -> Array:
        present = z[:, None, None, :, 0] > -2
        for _ in range(2):
            y = self.norms.hand_layer(z)
            q, k, v = (Linear(128)(y).reshape(*y.shape[:2], 4, 32) for _ in range(3))
            logits = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(F32) * 0.177
            logits += Linear(4)(y).transpose(2, 0, 1)
            weights = jax.nn.softmax(jnp.where(present, logits, -1e9)).astype(BF16)
            mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(y.shape)
            z = z + Linear(128)(mixed * nn.sigmoid(Linear(128)(y)))
        return z


class SmallLM(Model):
    """All twelve layers of GPT-2 on cuDNN's attention, and its loss for each token."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(12):
            x = x + self_attention(self.norms.layer(x), 12)
            x = x + mlp(self.norms.layer(x))
        labels = jnp.arange(x.size // x.shape[-1]).reshape(x.shape[:-1]) * 31 % 50304
        logits = Linear(50304)(self.norms.layer(x)).astype(F32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


SOFTMAX_MODELS = {
    "grouped_query": Entry(GroupedQuery, (32, 512, 1024)),
    "vit": Entry(ViT, (128, 197, 768)),
    "triangle_attention": Entry(TriangleAttention, (384, 384, 128)),
    "small_lm": Entry(SmallLM, (16, 1024, 768)),
}
