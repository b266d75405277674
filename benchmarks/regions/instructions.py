"""Prints each region's instructions for one element of x, as Nsight Compute's `ncu` counts them.

At an H200's copy rate, each read or write of a bfloat16 element has time for about 11 of them.
"""

import argparse
import collections
import csv
import math
import subprocess
import sys
import tempfile

from benchmarks import timing
from benchmarks.regions import run
from benchmarks.regions.neighbours import TABLES

_INSTRUCTIONS = "smsp__inst_executed.sum"  # Each counts for a whole warp.
_METRICS = {
    _INSTRUCTIONS: "instructions an element",
    "smsp__issue_active.avg.pct_of_peak_sustained_active": "issue slots used, %",
    "dram__throughput.avg.pct_of_peak_sustained_elapsed": "DRAM's rate used, %",
}


def profile(names: list[str]) -> list[dict[str, float]]:
    """Runs each region once under ncu. Returns the metrics of each of our kernels, in order."""
    with tempfile.NamedTemporaryFile("r") as log:
        options = ["--csv", "--log-file", log.name, "--metrics", ",".join(_METRICS)]
        ours = ["--kernel-name-base", "demangled", "--kernel-name", "regex:(row|slab)::kernel"]
        command = ["ncu", *options, *ours, sys.executable, "-m", __name__, *names]
        subprocess.run(command, check=True)
        rows = [*csv.DictReader(line for line in log if line.startswith('"'))]
    kernels: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for row in rows:
        kernels[row["ID"]][row["Metric Name"]] = float(row["Metric Value"].replace(",", ""))
    return [*kernels.values()]


def main(options: argparse.Namespace) -> None:
    timing.require_gpu()
    tables = timing.chosen(TABLES, options.only)
    regions = {name: region for table in tables.values() for name, region in table.items()}
    kernels = profile([*regions])
    counts = [1 if region.passes[1] is None else 2 for region in regions.values()]
    if len(kernels) != sum(counts):
        raise SystemExit(
            f"Expected one kernel for each direction, {sum(counts)}, and saw {len(kernels)}."
        )
    timing.print_header("region, forward / backward", *_METRICS.values())
    for (name, region), count in zip(regions.items(), counts, strict=True):
        directions, kernels = kernels[:count], kernels[count:]
        for kernel in directions:
            kernel[_INSTRUCTIONS] *= 32 / math.prod(region.shape)
        timing.print_row(name, *(" / ".join(f"{k[m]:.0f}" for k in directions) for m in _METRICS))


if __name__ == "__main__":  # As ncu runs it.
    for name in sys.argv[1:]:
        run.workload(name, run.ours).compiled()
