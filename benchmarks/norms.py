"""Times single norms beside their peers and the memory floor, as docs/performance.md says."""

import argparse
import importlib
import importlib.util
import os
import statistics
from collections.abc import Callable

from benchmarks import jax_peers, timing
from benchmarks.cases import AWKWARD, SUITE, Case

Peer = Callable[[Case, bool], timing.Workload]


def find_peers(with_torch: bool) -> dict[str, Peer]:
    peers: dict[str, Peer] = {"jax_norm": jax_peers.ours, "Flax under XLA": jax_peers.flax}
    if with_torch and importlib.util.find_spec("torch") is None:
        print("PyTorch is not installed, so its columns are left out.")
    elif with_torch:
        torch_peers = importlib.import_module("benchmarks.torch_peers")
        peers |= {"PyTorch eager": torch_peers.eager, "torch.compile": torch_peers.compiled}
    return peers


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    parser.add_argument("--no-torch", action="store_true", help="leave PyTorch out")
    arguments = parser.parse_args()
    cases = [case for case in SUITE + AWKWARD if arguments.only in str(case)]
    if not cases:
        parser.error(f"--only matches none of: {', '.join(map(str, SUITE + AWKWARD))}")

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs room too.
    timing.require_gpu()
    peers = find_peers(not arguments.no_torch)
    bytes_a_microsecond = 2 * 2**30 / timing.kernel_time(jax_peers.copy(2**30))
    print(
        f"Copy rate {bytes_a_microsecond / 1e6:.2f} TB/s. Microseconds, forward / with backward.\n"
    )

    print_row("case", "floor", *peers, "XLA / jax_norm")
    print_row(*["---"] * (len(peers) + 3))
    speedups = []
    for case in cases:
        floor = [passes * case.nbytes / bytes_a_microsecond for passes in case.passes]
        times = [
            [timing.kernel_time(peer(case, backward)) for backward in (False, True)]
            for peer in peers.values()
        ]
        speedup = times[1][1] / times[0][1]
        speedups += [speedup] * (case in SUITE)
        print_row(case, *(f"{a:.0f} / {b:.0f}" for a, b in [floor, *times]), f"{speedup:.2f}")
    if speedups:
        print(
            f"\nForward+backward against XLA on {len(speedups)} cases: geometric mean "
            f"{statistics.geometric_mean(speedups):.2f}x, lowest {min(speedups):.2f}x"
        )


if __name__ == "__main__":
    main()
