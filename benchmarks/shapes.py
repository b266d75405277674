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
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import timing
from benchmarks.random_shapes import CLIFFS, DTYPES, MOST_ELEMENTS, Call, draw_calls

_AT_ONCE = 5  # The calls whose inputs are in memory together.
_MOST_SETS = 20  # Of inputs. An x under a megabyte may then start in L2, on both paths.
_MOST_WORKERS = 14


def step_of(function: Callable[..., jax.Array]) -> Callable[..., Any]:
    def step(x: jax.Array, given: jax.Array, parameters: Any) -> Any:
        y, pull_back = jax.vjp(function, x, parameters)
        # In a model, other layers lie between the two directions.
        y, given = jax.lax.optimization_barrier((y, given))
        return y, pull_back(given)

    return step


def compiled(call: Call, implementation: str | None) -> Any:
    x, parameter = (
        jax.ShapeDtypeStruct(call.shape, call.dtype),
        jax.ShapeDtypeStruct((call.channels,), "f4"),
    )
    step = jax.jit(step_of(call.function(implementation)))
    return step.lower(x, x, (parameter,) * 2 * call.has_parameters).compile()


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


def warm_up() -> None:
    """Does what takes a worker long the first time, before it has its turn."""
    for dtype in DTYPES:
        noise(dtype)
    timing.record(lambda: jax.device_put(np.zeros(1)).block_until_ready())


def measure(
    calls: Sequence[Call], all_compiled: Any, gpu: Any
) -> list[tuple[Call, bool, float, float]]:
    """For each call: whether it reached a kernel, our time and XLA's. It runs in a worker."""
    try:
        steps = {call: [compiled(call, own) for own in (None, "xla")] for call in calls}
        warm_up()
    finally:
        all_compiled.wait()
    times: list[float] = []
    for start in range(0, len(calls), _AT_ONCE):
        with gpu:
            own = calls[start : start + _AT_ONCE]
            times += timing.kernel_times([w for call in own for w in workloads(call, steps[call])])
    uses_kernels = ('target="jax_norm_' in steps[call][0].as_text() for call in calls)
    return [*zip(calls, uses_kernels, times[::2], times[1::2], strict=True)]


def in_workers(function: Callable[..., list[Any]], calls: Sequence[Call]) -> list[Any]:
    """Compiling takes far longer than timing. So workers compile, and then take turns."""
    count, context = (
        min(len(os.sched_getaffinity(0)), _MOST_WORKERS, len(calls)),
        multiprocessing.get_context("spawn"),
    )
    with (
        context.Manager() as manager,
        concurrent.futures.ProcessPoolExecutor(count, context) as pool,
    ):
        shared = manager.Barrier(count), manager.Lock()
        jobs = [pool.submit(function, calls[i::count], *shared) for i in range(count)]
        return [row for job in jobs for row in job.result()]


def report(rows: Sequence[tuple[Call, bool, float, float]], shown: int) -> None:
    timing.print_row("call", "path", "jax_norm", "XLA", "XLA / jax_norm")
    timing.print_row(*["---"] * 5)
    for call, is_kernel, ours, xla in sorted(rows, key=lambda row: (1.05 * row[3] + 1) / row[2])[
        :shown
    ]:
        path = "kernel" if is_kernel else "JAX"
        timing.print_row(call, path, f"{ours:.1f}", f"{xla:.1f}", f"{xla / ours:.2f}")
    speedup = statistics.geometric_mean(xla / ours for *_, ours, xla in rows)
    slower = sum(ours > 1.05 * xla + 1 for *_, ours, xla in rows)
    print(
        f"\n{len(rows)} calls, {sum(row[1] for row in rows)} on the kernels: {speedup:.2f}x XLA in "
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
    rows = {row[0]: row for row in in_workers(measure, sum(drawn.values(), CLIFFS))}
    print("Microseconds. Shapes with many tiny samples, or few values a channel:\n")
    report([rows[call] for call in CLIFFS], len(CLIFFS))
    for seed, calls in drawn.items():
        print(f"The worst of seed {seed}:\n")
        report([rows[call] for call in calls], 10)


if __name__ == "__main__":
    main()
