"""Norms of any shape: each dimension is drawn log-uniformly."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

import jax_norm

MOST_ELEMENTS = 2**26
DTYPES = ("bfloat16", "float16", "float32")


class Call(NamedTuple):
    """With `mapped`, the first axis of `shape` is that of a `vmap`, which shares the parameters."""

    norm: str
    shape: tuple[int, ...]
    dtype: str = "bfloat16"
    axis: int = -1
    groups: int = 0
    mapped: bool = False
    has_parameters: bool = False

    def __str__(self) -> str:
        words = [self.norm, "x".join(map(str, self.shape)), self.dtype]
        words += [f"{self.groups} groups"] * bool(self.groups) + ["channels-first"] * (
            self.axis == 1
        )
        return " ".join(words + ["vmap"] * self.mapped + ["parameters"] * self.has_parameters)

    @property
    def channels(self) -> int:
        return self.shape[self.mapped :][self.axis]

    def function(self, implementation: str | None) -> Callable[[jax.Array, Any], jax.Array]:
        """Takes x, and a tuple of any parameters."""
        name = {"batch": "feature_axes", "layer": "axis", "rms": "axis"}.get(
            self.norm, "feature_axis"
        )
        options = {name: self.axis} | ({"num_groups": self.groups} if self.groups else {})
        norm = functools.partial(getattr(jax_norm, f"{self.norm}_norm"), **options)

        def run(x: jax.Array, parameters: Any) -> jax.Array:
            return jax.tree.leaves(norm(x, *parameters, implementation=implementation))[0]

        return jax.vmap(run, (0, None)) if self.mapped else run


# Each has many tiny samples, or few values a channel.
CLIFFS = [
    Call("group", (262144, 16, 3), groups=1),
    Call("group", (65536, 4, 32), groups=8),
    Call("batch", (32768, 8, 16), mapped=True),
    Call("group", (16384, 64, 4), axis=1, groups=8),
    Call("batch", (4, 1000000, 2), axis=1),
    Call("instance", (2048, 512, 7, 7), axis=1),
    Call("group", (16384, 2, 2, 256), groups=32),
    Call("batch", (2, 4000000)),
    Call("instance", (4096, 2, 1024)),
]


def draw_calls(seed: int) -> Iterator[Call]:
    rng = np.random.default_rng(seed)

    def size(most: int, least: int = 1) -> int:
        """Half of the larger ones are multiples of 8, as most real sizes are."""
        value = int(math.exp(rng.uniform(math.log(least), math.log(most + 1))))
        return value // 8 * 8 if value >= 8 and rng.random() < 0.5 else value

    while True:
        norm = str(rng.choice(["batch", "group", "instance", "layer", "rms"]))
        is_row, mapped = norm in ("layer", "rms"), bool(rng.random() < 0.25)
        samples, positions, channels = size(2**18), size(2**16), size(2**16, least=2)
        axis = -1 if is_row or rng.random() < 0.5 else 1
        own = (samples, positions, channels) if axis == -1 else (samples, channels, positions)
        shape = (size(2**14, least=2),) * mapped + own
        divisors = [n for n in range(1, min(channels, 64) + 1) if channels % n == 0]
        groups = int(rng.choice(divisors)) if norm == "group" else 0
        dtype = str(rng.choice(DTYPES))
        if math.prod(shape) <= MOST_ELEMENTS:
            yield Call(norm, shape, dtype, axis, groups, mapped, bool(rng.random() < 0.75))
