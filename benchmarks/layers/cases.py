"""The shapes that are timed."""

import dataclasses
import math

DROPOUT_RATE = 0.1


@dataclasses.dataclass(frozen=True)
class Case:
    norm: str
    shape: tuple[int, ...]
    dtype: str = "bfloat16"
    activation: str | None = None
    add: bool = False  # After batch norm, and before the others.
    dropout: bool = False
    channels_first: bool = False
    groups: int = 32
    mapped: bool = False  # In JAX, one sample at a time under vmap.

    def __str__(self) -> str:
        fusions = ["dropout"] * self.dropout + ["add"] * self.add + [self.activation or ""]
        words = [self.norm, "_".join(filter(None, fusions)), "x".join(map(str, self.shape))]
        words += [self.dtype] + ["nchw"] * self.channels_first + ["vmap"] * self.mapped
        return " ".join(filter(None, words))

    @property
    def family(self) -> str:
        return "layer and RMS" if self.norm in ("layer", "rms") else self.norm

    @property
    def axis(self) -> int:
        return 1 if self.channels_first else len(self.shape) - 1

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (4 if self.dtype == "float32" else 2)

    @property
    def outputs(self) -> int:
        """An add before the norm also gives its sum."""
        return 1 + (self.add and self.norm != "batch")

    @property
    def passes(self) -> tuple[int, int]:
        """The fewest activation-sized reads and writes: forward, and forward with backward."""
        if self.outputs == 2:
            return 4, 8 + self.dropout
        return (3, 7) if self.add else (2, 5)


SUITE = [
    Case("batch", (128, 112, 112, 64), activation="relu"),
    Case("batch", (128, 56, 56, 64), activation="relu"),
    Case("batch", (128, 56, 56, 256), activation="relu", add=True),
    Case("batch", (128, 28, 28, 128), activation="relu"),
    Case("batch", (128, 14, 14, 1024), activation="relu", add=True),
    Case("batch", (128, 7, 7, 512), activation="relu"),
    Case("batch", (64, 256, 56, 56), "float32", channels_first=True),
    Case("batch", (8192, 2048), "float32"),
    Case("group", (16, 64, 64, 320), activation="silu"),
    Case("group", (16, 32, 32, 640), activation="silu"),
    Case("group", (16, 16, 16, 1280), activation="silu"),
    Case("group", (2, 512, 512, 128), activation="silu"),
    Case("group", (16, 320, 64, 64), activation="silu", channels_first=True),
    Case("layer", (32768, 768)),
    Case("layer", (16384, 4096)),
    Case("layer", (16384, 1024), "float32"),
    Case("layer", (32768, 1024), add=True, dropout=True),
    Case("rms", (524288, 128)),
    Case("rms", (16384, 4096)),
    Case("rms", (8192, 8192), add=True),
    Case("rms", (4096, 16384)),
    Case("rms", (1024, 65536)),
]

# Narrow or odd. They are reported, but are not part of the geometric means.
AWKWARD = [
    Case("batch", (100_000, 32), "float32"),
    Case("batch", (1_000_000, 3), "float32"),
    Case("batch", (50_000, 267), activation="relu"),
    Case("batch", (128, 512, 7, 7), activation="relu", channels_first=True),
    Case("group", (1024, 512), "float32", groups=8),
    Case("group", (1, 128, 128, 512), activation="silu"),
    Case("group", (16, 320, 64, 64), activation="silu", channels_first=True, mapped=True),
    Case("layer", (200_000, 96)),
    Case("layer", (50_000, 267)),
    Case("layer", (16384, 1152)),
    Case("rms", (8192, 5376)),
]
