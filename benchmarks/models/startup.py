"""Times what `accelerate` adds to a model's first step, up to where XLA starts compiling."""

import argparse
import concurrent.futures
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax

import jax_norm
from benchmarks import timing
from benchmarks.models.training import step_of, training_of
from benchmarks.models.zoo import ZOO


def added_seconds(name: str, cache: str) -> float:
    """It runs in a fresh process. Ours goes first, so it also pays for JAX's warming up."""
    os.environ["JAX_NORM_CACHE_DIR"] = os.path.join(cache, name)
    training = training_of(ZOO[name])

    def seconds(wrap: Callable[..., Any]) -> float:
        jax.clear_caches()
        start = time.perf_counter()
        jax.jit(step_of(wrap(training.loss), training.trains)).lower(
            training.variables, *training.batch
        )
        return time.perf_counter() - start

    return seconds(jax_norm.accelerate) - seconds(lambda loss: loss)


def main(_: argparse.Namespace) -> None:
    timing.require_gpu()
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as cache,
        concurrent.futures.ProcessPoolExecutor(None, context, max_tasks_per_child=1) as pool,
    ):
        empty, full = ([*pool.map(added_seconds, ZOO, [cache] * len(ZOO))] for _ in range(2))
    timing.print_header("model", "seconds added with an empty cache", "with a full one")
    for name, *pair in zip(ZOO, empty, full, strict=True):
        timing.print_row(name, *(f"{seconds:.1f}" for seconds in pair))
