"""Norms beside steps that move or pool elements, as published models have them."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.regions.neighbours import Norm, Region

_HEAD, _WINDOW = 128, 8


def with_a_skip(norm: Norm, x: Any, skipped: Any) -> Any:
    return jax.nn.silu(norm(jnp.concatenate([x, skipped], axis=-1)))


def packed_heads(norm: Norm, queries_and_keys: Any) -> Any:
    samples, positions, _ = queries_and_keys.shape
    halves = jnp.split(queries_and_keys, 2, axis=-1)
    heads = (half.reshape(samples, positions, -1, _HEAD) for half in halves)
    return tuple(norm(half).transpose(0, 2, 1, 3) for half in heads)


def from_channels_first(norm: Norm, x: Any) -> Any:
    return norm(jnp.moveaxis(x, 1, -1))


def to_tokens_last(norm: Norm, x: Any, scale: Any, bias: Any) -> Any:
    return norm(x, scale, bias).mT


def to_windows(norm: Norm, x: Any, scale: Any, bias: Any) -> Any:
    samples, height, width, channels = x.shape
    grid = samples, height // _WINDOW, _WINDOW, width // _WINDOW, _WINDOW, channels
    windows = norm(x, scale, bias).reshape(grid).transpose(0, 1, 3, 2, 4, 5)
    return windows.reshape(-1, _WINDOW**2, channels)


def padded(norm: Norm, x: Any, scale: Any, bias: Any) -> Any:
    return jnp.pad(jax.nn.relu6(norm(x, scale, bias)), ((0, 0), (0, 1), (0, 1), (0, 0)))


def max_pooled(norm: Norm, x: Any, scale: Any, bias: Any) -> Any:
    y = jax.nn.relu(norm(x, scale, bias))
    return nn.max_pool(y, window_shape=(3, 3), strides=(2, 2), padding="SAME")


def with_its_mean(norm: Norm, x: Any, scale: Any, bias: Any) -> Any:
    y = jax.nn.silu(norm(x, scale, bias))
    return y, jnp.mean(y, axis=(1, 2), dtype=jnp.float32)


_AFFINE = "channel", "channel"
MOVES = {
    "concatenate before (UNet)": Region(
        "group", (16, 64, 64, 320), ("like x",), (4, 10), with_a_skip
    ),
    "split before, heads first after (Flux)": Region(
        "rms", (4, 4096, 3072), (), (2, 5), packed_heads
    ),
    "channels first before (AlphaFold)": Region(
        "layer", (2, 128, 384, 384), (), (2, 5), from_channels_first
    ),
    "tokens last after (Mixer)": Region("layer", (256, 256, 768), _AFFINE, (2, 5), to_tokens_last),
    "windows after (Swin)": Region("layer", (64, 64, 64, 96), _AFFINE, (2, 5), to_windows),
    "pad after (strided depthwise)": Region("batch", (128, 56, 56, 144), _AFFINE, (2, 5), padded),
    "max pool after (ResNet)": Region(
        "batch", (128, 112, 112, 64), _AFFINE, (1.25, 3.5), max_pooled
    ),
    "mean after (squeeze-excite)": Region(
        "batch", (128, 28, 28, 240), _AFFINE, (2, 5), with_its_mean
    ),
}
