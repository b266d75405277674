"""Norms and softmaxes, with the element-wise work that published models put around them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

Norm = Callable[..., jax.Array]  # Takes x, and optionally a scale and a bias.

GROUPS = 32


class Region(NamedTuple):
    """`function(norm, x, *operands)` is the region.

    Attributes:
      operands: The kind of each operand. `types` has their shapes.
      passes: The fewest reads and writes of x's size: forward, and forward with backward. The
        second is None for a region that only serves inference.
      passed_on: An argument whose gradient is the given gradient itself, and so is not returned.
    """

    norm: str
    shape: tuple[int, ...]
    operands: tuple[str, ...]
    passes: tuple[float, float | None]
    function: Callable[..., Any]
    passed_on: int | None = None
    dtype: Any = jnp.bfloat16

    @property
    def bytes_moved(self) -> float:
        """The fewest bytes that its step must read and write."""
        passes = self.passes[1] or self.passes[0]
        return passes * math.prod(self.shape) * jnp.dtype(self.dtype).itemsize

    def types(self, shape: tuple[int, ...] | None = None) -> list[jax.ShapeDtypeStruct]:
        """Those of x and of the operands."""
        samples, *positions, width = shape = shape or self.shape
        kinds = {
            "like x": (shape, self.dtype),
            "mask": (shape, bool),
            "channel": ((width,), _wide(self.dtype)),
            "sample": ((samples, *[1] * len(positions), width), jnp.bfloat16),
            "drop": ((samples, *[1] * len(positions), 1), jnp.bfloat16),
            "padding": ((samples, *positions, 1), bool),
            "angle": ((*positions[:1], 1, width // 2), jnp.float32),
            "scalar": ((), jnp.float32),
            "allowed": (shape[-2:], bool),
            "pair": (shape[1:], jnp.bfloat16),
            "label": (shape[:-1], jnp.int32),
        }
        return [jax.ShapeDtypeStruct(*kinds[kind]) for kind in ("like x", *self.operands)]


def _wide(dtype: Any) -> Any:
    return jnp.float64 if dtype == jnp.float64 else jnp.float32


def plain(kind: str, groups: int = GROUPS) -> Norm:
    """The norm as most models write it, for XLA."""

    def norm(x: jax.Array, scale: Any = 1.0, bias: Any = 0.0, mask: Any = None) -> jax.Array:
        wide, count = x.astype(_wide(x.dtype)), {"group": groups, "instance": x.shape[-1]}.get(kind)
        axes = (1, 3) if count else tuple(range(x.ndim - 1)) if kind == "batch" else -1
        if count:
            wide = wide.reshape(len(x), -1, count, x.shape[-1] // count)
        mean = 0.0 if kind == "rms" else wide.mean(axes, keepdims=True, where=mask)
        var = jnp.square(wide).mean(axes, keepdims=True, where=mask) - jnp.square(mean)
        y = ((wide - mean) * jax.lax.rsqrt(var + 1e-5)).reshape(x.shape)
        return (y * scale + bias).astype(x.dtype)

    return norm


def alone(norm: Norm, *arrays: Any) -> Any:
    return norm(*arrays)


def add_after(norm: Norm, x: Any, residual: Any, scale: Any, bias: Any) -> Any:
    return residual + norm(x, scale, bias)


def bias_before(norm: Norm, x: Any, dense_bias: Any, scale: Any, bias: Any) -> Any:
    return norm(x + dense_bias.astype(x.dtype), scale, bias)


def gelu_after(norm: Norm, x: Any, scale: Any, bias: Any) -> Any:
    return jax.nn.gelu(norm(x, scale, bias))


def gate_before(norm: Norm, x: Any, gate: Any, scale: Any) -> Any:
    return norm(x * jax.nn.silu(gate), scale)


def gate_after(norm: Norm, x: Any, gate: Any, scale: Any) -> Any:
    return norm(x, scale) * jax.nn.silu(gate)


def modulated(norm: Norm, branch: Any, stream: Any, gate: Any, scale: Any, shift: Any) -> Any:
    total = stream + gate * branch
    return norm(total) * (1 + scale) + shift, total


def given_dropout(norm: Norm, x: Any, residual: Any, keep: Any, scale: Any, bias: Any) -> Any:
    return norm(residual + jnp.where(keep, x / 0.9, 0), scale, bias)


def two_norms(norm: Norm, branch: Any, stream: Any, first: Any, second: Any) -> Any:
    total = stream + norm(branch, 1 + first)
    return norm(total, 1 + second), total


def rope_after(norm: Norm, x: Any, scale: Any, sines: Any, cosines: Any) -> Any:
    left, right = jnp.split(norm(x, scale), 2, axis=-1)
    sines, cosines = jax.lax.stop_gradient((sines, cosines))
    turned = [left * cosines - right * sines, right * cosines + left * sines]
    return jnp.concatenate(turned, axis=-1).astype(x.dtype)


def quantized(norm: Norm, x: Any, scale: Any, step: Any) -> Any:
    y = norm(x, scale).astype(jnp.float32)
    return jnp.clip(y / step, -448, 448).astype(jnp.float8_e4m3fn), jnp.abs(y).max()


def relu6_after(norm: Norm, x: Any, scale: Any, bias: Any) -> Any:
    return jax.nn.relu6(norm(x, scale, bias))


def leaky_relu_after(norm: Norm, x: Any, scale: Any, bias: Any) -> Any:
    return jax.nn.leaky_relu(norm(x, scale, bias))


def silu_and_add(norm: Norm, x: Any, residual: Any, scale: Any, bias: Any) -> Any:
    return residual + jax.nn.silu(norm(x, scale, bias))


def drop_path(norm: Norm, x: Any, residual: Any, keep: Any, scale: Any, bias: Any) -> Any:
    return residual + keep * norm(x, scale, bias)


def add_and_relu(norm: Norm, x: Any, residual: Any, scale: Any, bias: Any) -> Any:
    return jax.nn.relu(residual + norm(x, scale, bias))


def time_embedding(
    norm: Norm, x: Any, time: Any, scale: Any, bias: Any, gain: Any, shift: Any
) -> Any:
    return jax.nn.silu(norm(x + time, scale, bias) * (1 + gain) + shift)


def masked(norm: Norm, x: Any, mask: Any, scale: Any, bias: Any) -> Any:
    return norm(x, scale, bias, mask=mask)


def masked_scores(_: Norm, x: Any, allowed: Any) -> Any:
    scores = jnp.where(allowed, x.astype(jnp.float32) * 0.088, -2e38)
    return jax.nn.softmax(scores).astype(x.dtype)


def capped_scores(_: Norm, x: Any, allowed: Any) -> Any:
    scores = jnp.where(allowed, jnp.tanh(x.astype(jnp.float32) / 50) * 50, -2e38)
    return jax.nn.softmax(scores).astype(x.dtype)


def pair_bias(_: Norm, x: Any, bias: Any) -> Any:
    return jax.nn.softmax(x.astype(jnp.float32) + bias).astype(x.dtype)


def bare_softmax(_: Norm, x: Any) -> Any:
    return jax.nn.softmax(x)


def dropped_weights(_: Norm, x: Any, keep: Any) -> Any:
    return jnp.where(keep, jax.nn.softmax(x) / 0.9, 0)


def optax_loss(_: Norm, x: Any, labels: Any) -> Any:
    return optax.softmax_cross_entropy_with_integer_labels(x.astype(jnp.float32), labels)


def z_loss(_: Norm, x: Any, labels: Any) -> Any:
    total = jax.nn.logsumexp(x.astype(jnp.float32), -1)
    picked = jnp.take_along_axis(x.astype(jnp.float32), labels[:, None], -1)
    return total - picked[:, 0] + 1e-4 * total**2


def one_hot_loss(_: Norm, x: Any, labels: Any) -> Any:
    targets = jax.nn.one_hot(labels, x.shape[-1])
    return -jnp.sum(jax.nn.log_softmax(x.astype(jnp.float32)) * targets, -1)


_AFFINE, _GATED = ("channel", "channel"), ("like x", "channel")
ROWS = {
    "add after (GraphCast)": Region(
        "layer", (8, 8192, 512), ("like x", *_AFFINE), (3, 6), add_after, passed_on=1
    ),
    "bias before": Region("layer", (64, 512, 768), ("channel", *_AFFINE), (2, 5), bias_before),
    "GELU after": Region("layer", (64, 3136, 192), _AFFINE, (2, 5), gelu_after),
    "gate before (Mamba-2)": Region("rms", (8, 2048, 2048), _GATED, (3, 8), gate_before),
    "gate after (DeltaNet)": Region("rms", (8, 2048, 16, 128), _GATED, (3, 8), gate_after),
    "gate, add, adaLN (DiT)": Region(
        "layer", (128, 256, 1152), ("like x", "sample", "sample", "sample"), (4, 10), modulated
    ),
    "given dropout mask (BERT)": Region(
        "layer", (64, 512, 768), ("like x", "mask", *_AFFINE), (3.5, 9), given_dropout
    ),
    "norm, add, norm (Gemma)": Region(
        "rms", (8, 2048, 2304), ("like x", *_AFFINE), (4, 10), two_norms
    ),
    "RoPE after (Qwen3)": Region(
        "rms", (8, 2048, 16, 128), ("channel", "angle", "angle"), (2, 5), rope_after
    ),
    "FP8 and its maximum": Region(
        "rms", (8, 2048, 4096), ("channel", "scalar"), (1.5, None), quantized
    ),
}
SLABS = {
    "ReLU6 (MobileNet)": Region("batch", (128, 28, 28, 192), _AFFINE, (2, 5), relu6_after),
    "leaky ReLU (nnU-Net)": Region(
        "instance", (2, 64, 64, 64, 64), _AFFINE, (2, 5), leaky_relu_after
    ),
    "SiLU, add (YOLO)": Region(
        "batch", (32, 80, 80, 128), ("like x", *_AFFINE), (3, 6), silu_and_add, passed_on=1
    ),
    "drop-path, add (EfficientNet)": Region(
        "batch", (128, 56, 56, 48), ("like x", "drop", *_AFFINE), (3, 6), drop_path, passed_on=1
    ),
    "add, ReLU (BiT)": Region(
        "group", (64, 28, 28, 512), ("like x", *_AFFINE), (3, 7), add_and_relu
    ),
    "time embedding (ADM)": Region(
        "group", (16, 64, 64, 320), ("sample", *_AFFINE, "sample", "sample"), (2, 5), time_embedding
    ),
}
MASKED = {
    "batch norm over padded frames": Region(
        "batch", (64, 1024, 512), ("padding", *_AFFINE), (2, 5), masked
    ),
    "layer norm with a mask for each element": Region(
        "layer", (64, 512, 768), ("mask", *_AFFINE), (2.5, 6), masked
    ),
}
SOFTMAXES = {
    "scale, mask (Qwen3)": Region(
        "softmax", (8, 16, 1024, 1024), ("allowed",), (2, 5), masked_scores
    ),
    "soft cap, mask (Gemma 2)": Region(
        "softmax", (4, 8, 2048, 2048), ("allowed",), (2, 5), capped_scores
    ),
    "pair bias (AlphaFold)": Region("softmax", (256, 4, 384, 384), ("pair",), (2, 5), pair_bias),
    "196 tokens (ViT)": Region("softmax", (256, 12, 196, 196), (), (2, 5), bare_softmax),
    "dropout after (BERT)": Region(
        "softmax", (32, 12, 512, 512), ("mask",), (2.5, 6), dropped_weights
    ),
    "cross-entropy (Optax)": Region("softmax", (8192, 32768), ("label",), (1, 3), optax_loss),
    "z-loss, 152k classes": Region("softmax", (2048, 151936), ("label",), (1, 3), z_loss),
    "log-softmax times one-hot": Region("softmax", (4096, 50257), ("label",), (1, 3), one_hot_loss),
}
_IN_FLOAT64: dict[str, Any] = {"passes": (2, 5), "dtype": jnp.float64}
FLOAT64 = {
    f"{norm} norm in float64": Region(norm, shape, operands, function=alone, **_IN_FLOAT64)
    for norm, shape, operands in [
        ("batch", (128, 28, 28, 128), _AFFINE),
        ("group", (16, 64, 64, 320), _AFFINE),
        ("instance", (16, 128, 128, 64), _AFFINE),
        ("layer", (16384, 1024), _AFFINE),
        ("rms", (4096, 4096), ("channel",)),
    ]
} | {
    "softmax in float64": Region("softmax", (16384, 1024), (), function=bare_softmax, **_IN_FLOAT64)
}
TABLES = {"rows": ROWS, "slabs": SLABS, "masked": MASKED, "softmaxes": SOFTMAXES}
REGIONS = ROWS | SLABS | MASKED | SOFTMAXES
