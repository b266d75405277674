"""Times what `implementation=None` gives on many real layers, and how time and workspace grow."""

import argparse
import dataclasses
import statistics
from typing import Any

from benchmarks import jax_peers, timing
from benchmarks.architectures import draw_cases
from benchmarks.cases import Case
from benchmarks.timing import print_row

GROWING = [
    Case("batch", (32, 28, 28, 256), activation="relu", add=True),
    Case("batch", (32, 28, 28, 267), activation="relu"),
    Case("batch", (128, 512, 7, 7), channels_first=True),
    Case("group", (4, 64, 64, 320), activation="silu"),
    Case("layer", (8192, 768), add=True),
    Case("rms", (2048, 4096)),
    Case("rms", (32, 262144)),
]


def chosen(case: Case) -> timing.Workload:
    return jax_peers.ours(case, not case.inference, implementation=None)


def lowered(workload: timing.Workload) -> Any:
    run: Any = workload.run
    return run.lower(*workload.draw(0))


def compare(cases: list[tuple[str, Case]]) -> None:
    pairs = [(chosen(case), jax_peers.flax(case, not case.inference)) for _, case in cases]
    timing.compile_together([workload for pair in pairs for workload in pair])
    print("Microseconds, forward and backward. For inference, forward alone.\n")
    print_row("model", "case", "path", "jax_norm", "Flax under XLA", "XLA / jax_norm")
    print_row(*["---"] * 6)
    speedups = []
    for (model, case), pair in zip(cases, pairs, strict=True):
        path = "kernel" if "@jax_norm_" in lowered(pair[0]).as_text() else "JAX"
        ours, stock = map(timing.kernel_time, pair)
        speedups.append(stock / ours)
        print_row(model, case, path, f"{ours:.1f}", f"{stock:.1f}", f"{stock / ours:.2f}")
    print(
        f"\nAgainst XLA ({len(cases)} cases): geometric mean "
        f"{statistics.geometric_mean(speedups):.2f}x, lowest {min(speedups):.2f}x\n"
    )


def grow() -> None:
    def tenfold(case: Case) -> Case:
        return dataclasses.replace(case, shape=(10 * case.shape[0], *case.shape[1:]))

    pairs = [(chosen(case), chosen(tenfold(case))) for case in GROWING]
    timing.compile_together([workload for pair in pairs for workload in pair])
    print_row("at ten times the batch", "microseconds", "growth", "scratch MiB", "growth")
    print_row(*["---"] * 5)
    for case, pair in zip(GROWING, pairs, strict=True):
        times = [timing.kernel_time(workload) for workload in pair]
        scratch = [lowered(w).compile().memory_analysis().temp_size_in_bytes / 2**20 for w in pair]
        cells = ((f"{a:.1f} to {b:.1f}", f"{b / a:.1f}") for a, b in (times, scratch))
        print_row(case, *(cell for both in cells for cell in both))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="draws the batch sizes and dtypes")
    arguments = parser.parse_args()
    timing.require_gpu()
    compare(list(draw_cases(arguments.seed)))
    grow()


if __name__ == "__main__":
    main()
