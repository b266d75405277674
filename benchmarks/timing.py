"""GPU time from CUPTI, for JAX and PyTorch alike."""

import collections
import dataclasses
import itertools
import math
import pathlib
import statistics
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

Row = TypeVar("Row")

ROTATED_BYTES = 400e6  # Several times any L2, so that no input starts there.
MAX_SETS = 200  # Inputs under 2 MB rotate through less, and may start there.
COPIED_BYTES = 2**31


@dataclasses.dataclass(frozen=True)
class Workload:
    """`run(*draw(index))` enqueues the work, and `wait(its result)` returns when that is done."""

    run: Callable[..., Any]
    draw: Callable[[int], Sequence[Any]]
    sets: int  # Of inputs to rotate through.
    wait: Callable[[Any], Any] = jax.block_until_ready
    input_bytes: int = 0  # In all sets together.

    def compiled(self) -> "Workload":
        """Runs it once, which compiles and loads it."""
        inputs = self.draw(0)
        self.wait(self.run(*inputs))
        size = sum(array.nbytes for array in jax.tree.leaves(inputs))
        return dataclasses.replace(self, input_bytes=size * self.sets)


def copying() -> Workload:
    """Reads and writes `COPIED_BYTES`, which gives the rate for every floor."""

    def draw(seed: int) -> list[jax.Array]:
        return [jax.random.bits(jax.random.key(seed), (COPIED_BYTES // 8,), np.uint32)]

    return Workload(jax.jit(jax.lax.bitwise_not), draw, 2)


def chosen(
    tables: Mapping[str, Mapping[str, Row]], words: Sequence[str]
) -> dict[str, dict[str, Row]]:
    """Returns the rows whose name, or whose table's title, contains one of the words."""
    kept = {
        title: {
            name: row for name, row in rows.items() if any(w in name or w in title for w in words)
        }
        for title, rows in tables.items()
    }
    if not any(kept.values()):
        raise SystemExit(
            f"--only matches none of: {', '.join(itertools.chain(tables, *tables.values()))}"
        )
    return {title: rows for title, rows in kept.items() if rows}


def count_sets(bytes_a_set: int) -> int:
    return min(max(2, math.ceil(ROTATED_BYTES / bytes_a_set)), MAX_SETS)


def require_gpu() -> None:
    if jax.default_backend() != "gpu":
        raise SystemExit("This benchmark needs an NVIDIA GPU, and JAX with CUDA support.")
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}", flush=True)


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print_row(*["---"] * len(cells))


def start_profiler() -> None:
    """Its first recording in a process takes seconds."""
    record(lambda: jax.device_put(np.zeros(1)).block_until_ready())


def record(action: Callable[[], Any]) -> list[tuple[str, float]]:
    """Every kernel, copy and fill that the process runs on the GPU: (name, microseconds)."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = False  # Of every compiled program, which takes long.
    with tempfile.TemporaryDirectory() as folder:
        jax.profiler.start_trace(folder, profiler_options=options)
        try:
            action()
        finally:
            jax.profiler.stop_trace()
        (path,) = pathlib.Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(path))
    events = [
        (event.start_ns, event.name, event.duration_ns / 1e3)
        for plane in profile.planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        if line.name.startswith("Stream")
        for event in line.events
    ]
    if not events:
        raise RuntimeError("The profiler saw nothing run on the GPU. Is CUPTI installed?")
    return [(name, duration) for _, name, duration in sorted(events)]


def kernel_times(workloads: Sequence[Workload], at_least: int = 20) -> list[float]:
    """Microseconds of GPU work in a call: the median of calls that rotate through the inputs."""
    inputs = [[own.draw(index) for index in range(own.sets)] for own in workloads]
    counts = [own.sets * math.ceil(at_least / own.sets) for own in workloads]

    def rotate(calls: Sequence[int]) -> None:
        for workload, sets, count in zip(workloads, inputs, calls, strict=True):
            for call in range(count):
                result = workload.run(*sets[call % len(sets)])
            workload.wait(result)
            jax.device_put(np.zeros(1)).block_until_ready()  # This copy parts the workloads.

    rotate([own.sets for own in workloads])
    runs = itertools.groupby(record(lambda: rotate(counts)), lambda event: event[0] == "MemcpyH2D")
    durations = [[duration for _, duration in run] for is_between, run in runs if not is_between]
    return [_median_call(*pair) for pair in zip(durations, counts, strict=True)]


def _median_call(durations: list[float], calls: int) -> float:
    each, left_over = divmod(len(durations), calls)
    if left_over:
        raise RuntimeError(f"{calls} equal calls cannot have run {len(durations)} kernels.")
    return statistics.median(sum(durations[i : i + each]) for i in range(0, len(durations), each))


def totals_by_name(events: list[tuple[str, float]]) -> list[tuple[str, float]]:
    totals: dict[str, float] = collections.defaultdict(float)
    for name, duration in events:
        totals[name] += duration
    return sorted(totals.items(), key=lambda item: -item[1])
