"""Norms and softmaxes of any shape, bare or with neighbours. Each size is drawn log-uniformly."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jax_norm
from benchmarks.regions.neighbours import plain

MOST_ELEMENTS = 2**26
DTYPES = ("bfloat16", "float16", "float32")

# Each takes the norm, x of (samples, positions, channels), and perhaps a second array like x.
NEIGHBOURS: dict[str, Callable[..., Any]] = {
    "alone": lambda norm, x: norm(x),
    "GELU after": lambda norm, x: jax.nn.gelu(norm(x)),
    "residual before": lambda norm, x, other: (norm(total := x - other), total),
    "gate after": lambda norm, x, other: norm(x) * jax.nn.silu(other),
    "add and ReLU after": lambda norm, x, other: jax.nn.relu(norm(x) + other),
    "concatenate before": lambda norm, x, other: norm(jnp.concatenate([x, other], 1)),
    "slice before": lambda norm, x: norm(x[:, x.shape[1] // 2 :]),
    "positions first after": lambda norm, x: norm(x).swapaxes(0, 1),
    "positions last after": lambda norm, x: norm(x).swapaxes(1, 2),
    "pad after": lambda norm, x: jnp.pad(norm(x), [(0, 0), (0, 1), (0, 0)]),
    "max pool after": lambda norm, x: nn.max_pool(norm(x), (3,), (2,), "SAME"),
    "mean after": lambda norm, x: jax.nn.silu(norm(x)).mean(1),
}
_SOFTMAXES = ("softmax", "cross_entropy")


class Call(NamedTuple):
    """A bare call of a public function, or with `neighbours` plain JAX under `accelerate`.

    With `mapped`, the first axis of `shape` is that of a `vmap`, which shares the parameters.
    """

    norm: str
    shape: tuple[int, ...]
    dtype: str = "bfloat16"
    axis: int = -1
    groups: int = 0
    mapped: bool = False
    has_parameters: bool = False
    neighbours: str = ""

    def __str__(self) -> str:
        words = [self.norm, "x".join(map(str, self.shape)), self.dtype]
        words += [f"{self.groups} groups"] * bool(self.groups) + ["channels-first"] * (
            self.axis == 1
        )
        return " ".join(
            words + ["vmap"] * self.mapped + ["parameters"] * self.has_parameters
        ) + f", {self.neighbours}" * bool(self.neighbours)

    @property
    def channels(self) -> int:
        return self.shape[self.mapped :][self.axis]

    @property
    def others_like_x(self) -> int:
        return NEIGHBOURS[self.neighbours].__code__.co_argcount - 2 if self.neighbours else 0

    def types(self) -> tuple[Any, Any]:
        """Those of x, and of a tuple of the other arrays."""
        x, parameter = (
            jax.ShapeDtypeStruct(self.shape, self.dtype),
            jax.ShapeDtypeStruct((self.channels,), "f4"),
        )
        return x, (*[x] * self.others_like_x, *[parameter] * 2 * self.has_parameters)

    def function(self, implementation: str | None) -> Callable[[jax.Array, Any], Any]:
        """Takes x, and the tuple of the other arrays."""
        run = self._as_written() if self.neighbours else self._public(implementation)
        run = (
            jax.vmap(run, (0, (*[0] * self.others_like_x, *[None] * 2 * self.has_parameters)))
            if self.mapped
            else run
        )
        return jax_norm.accelerate(run) if self.neighbours and implementation != "xla" else run

    def _as_written(self) -> Callable[[jax.Array, Any], Any]:
        def norm(x: jax.Array, parameters: Any) -> jax.Array:
            if self.norm not in _SOFTMAXES:
                return plain(self.norm, self.groups)(x, *parameters)
            if self.norm == "softmax":
                return jax.nn.softmax(x.astype(jnp.float32)).astype(x.dtype)
            labels = jnp.arange(x[..., 0].size).reshape(*x.shape[:-1], 1) % x.shape[-1]
            return -jnp.take_along_axis(jax.nn.log_softmax(x.astype(jnp.float32)), labels, -1)

        def run(x: jax.Array, others: Any) -> Any:
            like_x, parameters = others[: self.others_like_x], others[self.others_like_x :]
            return NEIGHBOURS[self.neighbours](lambda x: norm(x, parameters), x, *like_x)

        return run

    def _public(self, implementation: str | None) -> Callable[[jax.Array, Any], jax.Array]:
        name = {"batch": "feature_axes", "layer": "axis", "rms": "axis"}.get(
            self.norm, "feature_axis"
        )
        options = {name: self.axis} | ({"num_groups": self.groups} if self.groups else {})
        norm = functools.partial(getattr(jax_norm, f"{self.norm}_norm"), **options)

        def run(x: jax.Array, parameters: Any) -> jax.Array:
            return jax.tree.leaves(norm(x, *parameters, implementation=implementation))[0]

        return run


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
    """Half of the channels-last calls get neighbours. Of those over rows, half are softmaxes."""
    rng = np.random.default_rng([seed, 1])
    for call in draw_bare_calls(seed):
        if call.axis == -1 and rng.random() < 0.5:
            call = call._replace(neighbours=str(rng.choice([*NEIGHBOURS])))
            if call.norm in ("layer", "rms") and rng.random() < 0.5:
                call = call._replace(norm=str(rng.choice(_SOFTMAXES)), has_parameters=False)
        yield call._replace(neighbours="alone") if call.norm == "cross_entropy" else call


def draw_layers(seed: int) -> Iterator[Call]:
    """Draws the large, well-aligned calls that models have, and that `draw_calls` rarely hits."""
    rng = np.random.default_rng([seed, 2])
    while True:
        norm = str(rng.choice(["batch", "batch", "group", "layer", "layer", "rms", *_SOFTMAXES]))
        channels = 32 * round(2 ** rng.uniform(1, 5 if norm in ("batch", "group") else 8))
        channels += norm in _SOFTMAXES and rng.random() < 0.5  # As with a class token.
        positions = 8 * round(2 ** rng.uniform(2, 9))
        samples = round(2 ** rng.uniform(22, 26) / (positions * channels))
        if samples > 1 and samples * positions * channels <= MOST_ELEMENTS:
            yield Call(
                norm,
                (samples, positions, channels),
                "bfloat16" if rng.random() < 0.8 else "float32",
                groups=32 * (norm == "group"),
                has_parameters=norm not in _SOFTMAXES,
                neighbours="alone" if norm == "cross_entropy" else str(rng.choice([*NEIGHBOURS])),
            )


def draw_bare_calls(seed: int) -> Iterator[Call]:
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
