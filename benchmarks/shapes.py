"""Times `implementation=None` against "xla", forward and backward, on shapes of every kind."""

import argparse
import concurrent.futures
import functools
import itertools
import math
import multiprocessing
import os
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import timing
from benchmarks.random_shapes import CLIFFS, MOST_ELEMENTS, Call, draw_calls

_AT_ONCE = 12  # The calls whose inputs are in memory together.
_MOST_SETS = 20  # Of inputs. An x under a megabyte may then start in L2, on both paths.
_MOST_WORKERS = 14


class Row(NamedTuple):
    call: Call
    is_kernel: bool
    ours: float
    xla: float


def step_of(function: Callable[..., jax.Array]) -> Callable[..., Any]:
    def step(x: jax.Array, given: jax.Array, parameters: Any) -> Any:
        y, pull_back = jax.vjp(function, x, parameters)
        # In a model, other layers lie between the two directions.
        y, given = jax.lax.optimization_barrier((y, given))
        return y, pull_back(given)

    return step


def compiled(call: Call) -> list[Any]:
    """Our step and XLA's, or only one where they are the same program."""
    x = jax.ShapeDtypeStruct(call.shape, call.dtype)
    parameters = (jax.ShapeDtypeStruct((call.channels,), "f4"),) * 2 * call.has_parameters
    lowered = (
        jax.jit(step_of(call.function(own))).lower(x, x, parameters) for own in (None, "xla")
    )
    return [program.compile() for program in {own.as_text(): own for own in lowered}.values()]


@functools.cache
def noise(dtype: str) -> np.ndarray:
    values = (
        np.random.default_rng(0).standard_normal(2**20 + 1, np.float32).astype(jnp.dtype(dtype))
    )
    return np.resize(values, MOST_ELEMENTS)


def workloads(call: Call, steps: Sequence[Any]) -> list[timing.Workload]:
    """Every set of inputs has the same values, in buffers of its own."""
    x = jax.device_put(noise(call.dtype)[: math.prod(call.shape)].reshape(call.shape))
    parameters = jax.device_put((noise("float32")[: call.channels],) * 2 * call.has_parameters)

    @functools.cache
    def draw(_: int) -> Any:
        return *jax.device_put((x, x), may_alias=False), parameters

    sets = min(timing.count_sets(2 * x.nbytes), _MOST_SETS)
    return [timing.Workload(step, draw, sets, jax.block_until_ready) for step in steps]


def measure(calls: Sequence[Call], all_compiled: Any, gpu: Any) -> list[Row]:
    """It runs in a worker, which has the GPU to itself while it holds that lock."""
    try:
        steps = {call: compiled(call) for call in calls}
        for call in calls:  # A program's first run loads it, and the profiler's sets it up.
            for workload in workloads(call, steps[call]):
                workload.wait(workload.run(*workload.draw(0)))
        timing.record(lambda: jax.device_put(np.zeros(1)).block_until_ready())
    finally:
        all_compiled.wait()
    rows = []
    with gpu:
        for start in range(0, len(calls), _AT_ONCE):
            own = calls[start : start + _AT_ONCE]
            timed = [workload for call in own for workload in workloads(call, steps[call])]
            times = iter(timing.kernel_times(timed))
            for call in own:
                pair = [next(times) for _ in steps[call]]
                is_kernel = 'target="jax_norm_' in steps[call][0].as_text()
                rows.append(Row(call, is_kernel, pair[0], pair[-1]))
    return rows


def in_workers(calls: Sequence[Call]) -> list[Row]:
    """Compiling takes far longer than timing, so workers compile, and then take turns."""
    count = min(len(os.sched_getaffinity(0)), _MOST_WORKERS, len(calls))
    context = multiprocessing.get_context("spawn")
    with (
        context.Manager() as manager,
        # A worker exits after its turn, which frees its share of the GPU's memory.
        concurrent.futures.ProcessPoolExecutor(count, context, max_tasks_per_child=1) as pool,
    ):
        shared = manager.Barrier(count), manager.Lock()
        jobs = [pool.submit(measure, calls[i::count], *shared) for i in range(count)]
        return [row for job in jobs for row in job.result()]


def report(rows: Sequence[Row], shown: int) -> None:
    timing.print_row("call", "path", "jax_norm", "XLA", "XLA / jax_norm")
    timing.print_row(*["---"] * 5)
    for call, is_kernel, ours, xla in sorted(rows, key=lambda row: (1.05 * row.xla + 1) / row.ours)[
        :shown
    ]:
        path = "kernel" if is_kernel else "JAX"
        timing.print_row(call, path, f"{ours:.1f}", f"{xla:.1f}", f"{xla / ours:.2f}")
    speedup = statistics.geometric_mean(xla / ours for *_, ours, xla in rows)
    kernels = sum(row.is_kernel for row in rows)
    slower = sum(ours > 1.05 * xla + 1 for *_, ours, xla in rows)
    print(
        f"\n{len(rows)} calls, {kernels} on the kernels: {speedup:.2f}x XLA in "
        f"geometric mean. {slower} take over 1.05 times XLA's time plus a microsecond.\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0])
    parser.add_argument("--count", type=int, default=300, help="the calls to draw with each seed")
    arguments = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers share the GPU.
    timing.require_gpu()
    drawn = {
        seed: [*itertools.islice(draw_calls(seed), arguments.count)] for seed in arguments.seeds
    }
    rows = {row.call: row for row in in_workers(sum(drawn.values(), CLIFFS))}
    print("Microseconds. Shapes with many tiny samples, or few values a channel:\n")
    report([rows[call] for call in CLIFFS], len(CLIFFS))
    for seed, calls in drawn.items():
        print(f"The worst of seed {seed}:\n")
        report([rows[call] for call in calls], 10)


if __name__ == "__main__":
    main()
