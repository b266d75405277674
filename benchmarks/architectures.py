"""The sweep: norm layers of published models, each with a seeded batch size and dtype."""

import dataclasses
import random
from collections.abc import Iterator
from typing import Any

from benchmarks.cases import Case

_DTYPES = ("bfloat16", "bfloat16", "float16", "float32")


@dataclasses.dataclass(frozen=True)
class _Layers:
    model: str
    batches: tuple[int, ...]
    norm: str
    shapes: str  # Of one sample each.
    options: dict[str, Any] = dataclasses.field(default_factory=dict)


_RELU, _SILU, _ADD = {"activation": "relu"}, {"activation": "silu"}, {"add": True}
_NCHW, _INFERENCE = {"channels_first": True}, {"inference": True}
_IMAGES, _FEW, _SEQUENCES = (32, 64, 128), (1, 2, 8), (1, 2, 4, 8)

_LAYERS = [
    _Layers("EfficientNet-B0", _IMAGES, "batch", "112x112x32 112x112x96 56x56x144", _SILU),
    _Layers("EfficientNet-B0", _IMAGES, "batch", "28x28x240 14x14x672 7x7x1152", _SILU),
    _Layers("EfficientNet-B0", _IMAGES, "batch", "56x56x24 28x28x40 14x14x112", _ADD),
    _Layers("EfficientNet-B4", (8, 16, 32), "batch", "190x190x48 95x95x192 12x12x1632", _SILU),
    _Layers("Xception", (16, 32, 64), "batch", "149x149x32 74x74x256 19x19x728 10x10x2048", _RELU),
    _Layers("Xception", (32, 64), "batch", "128x147x147 728x19x19", _RELU | _NCHW),
    _Layers("ResNet-50", _IMAGES, "batch", "64x56x56 256x14x14 512x7x7", _RELU | _NCHW),
    _Layers("ResNet-50", _IMAGES, "batch", "512x28x28 2048x7x7", _RELU | _ADD | _NCHW),
    _Layers("ResNet-50", (1, 32), "batch", "56x56x64 28x28x128 7x7x512", _RELU | _INFERENCE),
    _Layers("ShuffleNetV2", _IMAGES, "batch", "28x28x58 14x14x116", _RELU),
    _Layers("HRNet-W18", _IMAGES, "batch", "56x56x18 28x28x36", _RELU | _ADD),
    _Layers("HRNet-W18", _FEW, "batch", "128x256x270", _RELU),
    _Layers("ReXNet", _IMAGES, "batch", "56x56x27 28x28x61 14x14x95"),
    _Layers("ConvNeXt", _IMAGES, "layer", "56x56x96 28x28x192 14x14x384 7x7x768"),
    _Layers("Swin-B", _IMAGES, "layer", "3136x128 784x256 196x512 49x1024", _ADD),
    _Layers("Swin-B", _IMAGES, "layer", "784x512 49x2048"),
    _Layers("ViT", _IMAGES, "layer", "197x192 197x768 257x1024 256x1152 257x1408", _ADD),
    _Layers("ViT", _IMAGES, "layer", "197x384 577x1024", _ADD | {"dropout": True}),
    _Layers("ViT", (1,), "layer", "197x768", _ADD | _INFERENCE),
    _Layers("Gemma", _SEQUENCES, "rms", "2048x1152 2048x2304 2048x3584 2048x5376 2048x16x256"),
    _Layers("Gemma", (1, 8, 64), "rms", "1x2304 1x5376 1x16x256", _INFERENCE),
    _Layers("Llama", _SEQUENCES, "rms", "2048x2048 2048x4096 2048x5120 2048x8192", _ADD),
    _Layers("Llama", (1,), "rms", "4096x3072 2048x16384"),
    _Layers("Llama", (1,), "rms", "1x4096 2048x4096", _ADD | _INFERENCE),
    _Layers("Llama", (8, 64), "rms", "1x4096 1x8192", _ADD | _INFERENCE),
    _Layers("Stable Diffusion", (2, 8, 16), "group", "64x64x320 64x64x960 32x32x1920", _SILU),
    _Layers("Stable Diffusion", (2, 8, 16), "group", "16x16x2560 8x8x1280 8x8x2560", _SILU),
    _Layers("Stable Diffusion", (2, 8, 16), "group", "640x32x32 1280x8x8", _SILU | _NCHW),
    _Layers("Stable Diffusion", (1, 2), "group", "64x64x320 16x16x1280", _SILU | _INFERENCE),
    _Layers("SDXL", _FEW, "group", "128x128x320 64x64x640 32x32x1280", _SILU),
    _Layers("DDPM", _IMAGES, "group", "32x32x128 16x16x384 8x8x256 4x4x512", _SILU),
    _Layers("CogVideoX VAE", (1,), "group", "9x256x256x128 9x128x128x256 3x32x32x512", _SILU),
    _Layers("CogVideoX VAE", (1, 2), "group", "128x9x128x128 512x5x30x45", _SILU | _NCHW),
    _Layers("Wan VAE", (1,), "rms", "4x240x416x96 2x120x208x192 1x60x104x384", _SILU),
    _Layers("PQN", (32, 128, 256), "layer", "20x20x32 9x9x64 512", _RELU),
    _Layers("DroQ", (256,), "layer", "256", _RELU),
    _Layers("DroQ", (1,), "layer", "256", _RELU | _INFERENCE),
    _Layers("CrossQ", (256, 512), "batch", "23 393 256 2048"),
    _Layers("DreamerV3", (16,), "rms", "64x1024 64x32x32x64", _SILU),
]


def draw_cases(seed: int) -> Iterator[tuple[str, Case]]:
    """Each layer's model, and its case."""
    rng = random.Random(seed)
    for layers in _LAYERS:
        for text in layers.shapes.split():
            shape = (rng.choice(layers.batches), *map(int, text.split("x")))
            yield layers.model, Case(layers.norm, shape, rng.choice(_DTYPES), **layers.options)
