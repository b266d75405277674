"""Models with concatenations, transposes and pooling beside their norms."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.models.zoo import BF16, F32, Conv, Dense, Entry, Model, mlp, rope


class DenseNet(Model):
    """The stem and two dense blocks, with a growth rate of 32."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        def convolved(x: Array, width: int, size: int) -> Array:
            return Conv(width, (size, size))(nn.relu(self.norms.batch(x)))

        x = nn.max_pool(nn.relu(self.norms.batch(Conv(64, (7, 7), 2)(x))), (3, 3), (2, 2), "SAME")
        for _ in range(2):
            for _ in range(4):
                new = convolved(convolved(x, 128, 1), 32, 3)
                x = jnp.concatenate([x, new], axis=-1)
            x = nn.avg_pool(convolved(x, 128, 1), (2, 2), (2, 2))
        return x


class UNetDecoder(Model):
    """Three blocks that each normalize their input joined with a skip connection."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        def convolved(x: Array) -> Array:
            return nn.Conv(128, (3, 3), dtype=BF16)(nn.silu(self.norms.group(x)))

        x, skips = nn.Conv(128, (3, 3), dtype=BF16)(x), []
        for _ in range(3):
            skips.append(x)
            x = convolved(x)
        while skips:
            joined = jnp.concatenate([x, skips.pop()], axis=-1)
            x = Dense(128)(joined) + convolved(convolved(joined))
        return x


class Mixer(Model):
    """MLP-Mixer, whose first MLP in each layer runs across the tokens."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(4):
            hidden = nn.gelu(Dense(256)(self.norms.layer(x).mT))
            x = x + Dense(x.shape[1])(hidden).mT
            x = x + mlp(self.norms.layer(x))
        return x


class Flux(Model):
    """Attention whose q, k and v come from one projection, with a QK norm and RoPE."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        def rotated(heads_first: Array) -> Array:
            return rope(self.norms.hand_rms(heads_first).swapaxes(1, 2)).swapaxes(1, 2)

        samples, tokens, width = x.shape
        for _ in range(4):
            packed = Dense(3 * width)(self.norms.layer(x)).reshape(samples, tokens, 3, -1, 128)
            q, k, v = packed.transpose(2, 0, 3, 1, 4)
            scores = jnp.einsum("bhqd,bhkd->bhqk", rotated(q), rotated(k))
            weights = jax.nn.softmax(scores.astype(F32) * 128**-0.5).astype(BF16)
            x = x + Dense(width)(jnp.einsum("bhqk,bhkd->bqhd", weights, v).reshape(x.shape))
        return x


MOVE_MODELS = {
    "densenet": Entry(DenseNet, (128, 224, 224, 3)),
    "unet_decoder": Entry(UNetDecoder, (64, 64, 64, 8)),
    "mixer": Entry(Mixer, (256, 256, 512)),
    "flux": Entry(Flux, (64, 256, 1024)),
}
