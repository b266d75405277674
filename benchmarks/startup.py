"""Times what the one line adds to a model's first step, up to where XLA starts compiling."""

import argparse
import concurrent.futures
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jax_norm
from benchmarks import timing
from benchmarks.models import step_of
from benchmarks.zoo_models import ZOO, Norms


def added_seconds(name: str, cache: str) -> float:
    """It runs in a fresh process. The line goes first, so it also pays for JAX's warming up."""
    os.environ["JAX_NORM_CACHE_DIR"] = os.path.join(cache, name)
    entry = ZOO[name]
    model = entry.model(Norms(train=entry.train))
    inputs = jax.ShapeDtypeStruct(entry.shape, entry.dtype)
    labels = jax.ShapeDtypeStruct(entry.shape[:1], jnp.int32)
    variables = jax.eval_shape(model.init, jax.random.key(0), inputs)

    def seconds(apply: Callable[..., Any]) -> float:
        jax.clear_caches()
        start = time.perf_counter()
        jax.jit(step_of(apply, entry.train)).lower(variables, inputs, labels)
        return time.perf_counter() - start

    return seconds(jax_norm.accelerate(model.apply)) - seconds(model.apply)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers share the GPU.
    timing.require_gpu()
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as cache,
        concurrent.futures.ProcessPoolExecutor(None, context, max_tasks_per_child=1) as pool,
    ):
        empty, full = ([*pool.map(added_seconds, ZOO, [cache] * len(ZOO))] for _ in range(2))
    timing.print_row("model", "seconds added with an empty cache", "with a full one")
    timing.print_row(*["---"] * 3)
    for name, *pair in zip(ZOO, empty, full, strict=True):
        timing.print_row(name, *(f"{seconds:.1f}" for seconds in pair))


if __name__ == "__main__":
    main()
