"""Compiling takes far longer than timing, so processes compile side by side and time in turns."""

import concurrent.futures
import multiprocessing
import os
import queue
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import tqdm

from benchmarks import timing

Key = TypeVar("Key")

_MOST_WORKERS = 15
_BYTES_AT_ONCE = 4e9  # Of the inputs that one recording times.


def in_turns(
    prepare: Callable[[Any], Any], measure: Callable[[list[Any]], list[Any]], jobs: Sequence[Any]
) -> list[Any]:
    """Returns each job's result. `measure` takes what one worker has prepared, and runs alone."""
    count = min(len(os.sched_getaffinity(0)), _MOST_WORKERS, len(jobs))
    context = multiprocessing.get_context("spawn")
    with (
        context.Manager() as manager,
        # A worker exits after its turn, which frees its share of the GPU's memory.
        concurrent.futures.ProcessPoolExecutor(count, context, max_tasks_per_child=1) as pool,
        tqdm.tqdm(
            total=2 * len(jobs), desc="compiling and timing", leave=False, disable=None
        ) as bar,
    ):
        waiting, steps = manager.Queue(), manager.Queue()
        for pair in [*enumerate(jobs), *[None] * count]:
            waiting.put(pair)
        shared = waiting, steps, manager.Barrier(count), manager.Lock()
        workers = [pool.submit(_work, prepare, measure, *shared) for _ in range(count)]
        while concurrent.futures.wait(workers, timeout=0.2).not_done:
            bar.update(sum(steps.get() for _ in range(steps.qsize())))
        results = {index: result for worker in workers for index, result in worker.result()}
    return [results[index] for index in range(len(jobs))]


def _work(
    prepare: Callable[[Any], Any],
    measure: Callable[[list[Any]], list[Any]],
    waiting: queue.Queue[Any],
    steps: queue.Queue[int],
    all_prepared: Any,
    gpu: Any,
) -> list[tuple[int, Any]]:
    prepared = {}
    try:
        for index, job in iter(waiting.get, None):
            prepared[index] = prepare(job)
            steps.put(1)
        timing.start_profiler()
    finally:
        all_prepared.wait()
    with gpu:
        results = measure([*prepared.values()])
    steps.put(len(results))
    return [*zip(prepared, results, strict=True)]


def time_workloads(
    builders: Mapping[Key, Callable[[], timing.Workload | None]],
) -> dict[Key, float]:
    """Returns the microseconds of each workload. A builder must pickle, and may give none."""
    times = in_turns(_built, time_all, [*builders.values()])
    return {key: own[0] for key, own in zip(builders, times, strict=True) if own}


def _built(builder: Callable[[], timing.Workload | None]) -> list[timing.Workload]:
    return [workload.compiled()] if (workload := builder()) else []


def time_all(groups: list[list[timing.Workload]]) -> list[list[float]]:
    """Times many workloads in few recordings, each of which takes long to start and to read."""
    batches: list[list[timing.Workload]] = [[]]
    for workload in (workload for group in groups for workload in group):
        if sum(own.input_bytes for own in batches[-1]) > _BYTES_AT_ONCE:
            batches.append([])
        batches[-1].append(workload)
    times = (time for batch in batches if batch for time in timing.kernel_times(batch))
    return [[next(times) for _ in group] for group in groups]
