"""The shapes that are timed."""

import dataclasses
import math


@dataclasses.dataclass(frozen=True)
class Case:
    shape: tuple[int, ...]
    dtype: str
    relu: bool = False
    add: bool = False
    channels_first: bool = False

    def __str__(self) -> str:
        fusion = "add_relu" if self.add else "relu" if self.relu else ""
        words = ["batch", fusion, "x".join(map(str, self.shape)), self.dtype]
        return " ".join(filter(None, words + ["nchw"] * self.channels_first))

    @property
    def axis(self) -> int:
        return 1 if self.channels_first else len(self.shape) - 1

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (4 if self.dtype == "float32" else 2)

    @property
    def passes(self) -> tuple[int, int]:
        """The fewest activation-sized reads and writes: forward, and forward with backward."""
        return (3, 7) if self.add else (2, 5)


SUITE = [
    Case((128, 112, 112, 64), "bfloat16", relu=True),
    Case((128, 56, 56, 64), "bfloat16", relu=True),
    Case((128, 56, 56, 256), "bfloat16", relu=True, add=True),
    Case((128, 28, 28, 128), "bfloat16", relu=True),
    Case((128, 14, 14, 1024), "bfloat16", relu=True, add=True),
    Case((128, 7, 7, 512), "bfloat16", relu=True),
    Case((64, 256, 56, 56), "float32", channels_first=True),
    Case((8192, 2048), "float32"),
]

# Narrow or odd. They are reported, but are not part of the geometric mean.
AWKWARD = [
    Case((100_000, 32), "float32"),
    Case((1_000_000, 3), "float32"),
    Case((50_000, 267), "bfloat16", relu=True),
    Case((128, 512, 7, 7), "bfloat16", relu=True, channels_first=True),
]
