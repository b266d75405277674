"""Times single norms beside their peers and the memory floor, as docs/performance.md says."""

import argparse
import collections
import functools
import importlib
import importlib.util
import statistics
from collections.abc import Callable

from benchmarks import timing, workers
from benchmarks.layers import jax_peers
from benchmarks.layers.cases import AWKWARD, SUITE, Case

Peer = Callable[[Case, bool], timing.Workload | None]


def find_peers() -> dict[str, Peer]:
    peers: dict[str, Peer] = {"jax_norm": jax_peers.ours, "Flax under XLA": jax_peers.flax}
    peers["split kernels"] = jax_peers.split
    if not all(map(importlib.util.find_spec, ("torch", "liger_kernel"))):
        print("PyTorch and Liger are left out. They need the packages torch and liger-kernel.")
        return peers
    torch_peers = importlib.import_module("benchmarks.layers.torch_peers")
    return peers | {"torch.compile": torch_peers.compiled, "Liger": torch_peers.liger}


def main(options: argparse.Namespace) -> None:
    timing.require_gpu()
    tables = {
        title: {str(c): c for c in own} for title, own in (("layers", SUITE), ("awkward", AWKWARD))
    }
    cases = [
        case for table in timing.chosen(tables, options.only).values() for case in table.values()
    ]
    peers = find_peers()
    builders: dict[object, Callable[[], timing.Workload | None]] = {
        (case, name, backward): functools.partial(peer, case, backward)
        for case in cases
        for name, peer in peers.items()
        for backward in (False, True)
    }
    times = workers.time_workloads(builders | {"copy": timing.copying})
    rate = timing.COPIED_BYTES / times["copy"]
    print(f"Copy rate {rate / 1e6:.2f} TB/s. Microseconds, forward / with backward.\n")

    timing.print_header("case", "floor", *peers, "XLA / jax_norm")
    speedups = collections.defaultdict(list)
    for case in cases:
        floor = [passes * case.nbytes / rate for passes in case.passes]
        pairs = [
            [times[case, name, b] for b in (False, True) if (case, name, b) in times]
            for name in peers
        ]
        speedup = pairs[1][1] / pairs[0][1]
        for family in (case.family, "all") if case in SUITE else ():
            speedups[family].append(speedup)
        cells = (" / ".join(f"{time:.1f}" for time in pair) or "-" for pair in [floor, *pairs])
        timing.print_row(case, *cells, f"{speedup:.2f}")
    for family, ratios in speedups.items():
        print(
            f"\nForward and backward against XLA, {family} ({len(ratios)} cases): geometric mean "
            f"{statistics.geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x"
        )
