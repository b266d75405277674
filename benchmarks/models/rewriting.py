"""Times recognising and rewriting a deep transformer against tracing it. It needs no GPU."""

import argparse
import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from benchmarks import timing
from benchmarks.models.zoo import Model, Norms, mlp, self_attention
from jax_norm._rewrite.rewrite import rewrite
from jax_norm._rewrite.tracing import trace

RUNS = 5


class Transformer(Model):
    """It has two hand-written layer norms in each layer."""

    layers: int = 1

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(self.layers):
            x = x + self_attention(self.norms.hand_layer(x), 12)
            x = x + mlp(self.norms.hand_layer(x))
        return x


def seconds_for(layers: int) -> list[float]:
    """To trace and to rewrite, as medians."""
    model, x = Transformer(Norms(), layers), jax.ShapeDtypeStruct((8, 512, 768), jnp.bfloat16)
    variables = jax.eval_shape(model.init, jax.random.key(0), x)

    def run() -> Any:
        start = time.perf_counter()
        jaxpr = trace(model.apply, None, variables, x).jaxpr
        middle = time.perf_counter()
        rewrite(jaxpr, recognises=True)
        return middle - start, time.perf_counter() - middle

    return [*map(statistics.median, zip(*(run() for _ in range(RUNS)), strict=True))]


def main(_: argparse.Namespace) -> None:
    timing.print_header("layers", "norms", "tracing, s", "recognising and rewriting, s")
    for layers in (10, 100, 1000):
        timing.print_row(layers, 2 * layers, *(f"{s:.3f}" for s in seconds_for(layers)))
