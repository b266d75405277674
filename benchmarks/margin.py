"""Times what a launch margin adds to forward and backward, with nothing running beside them."""

import argparse
import os
import statistics

from benchmarks import jax_peers, timing
from benchmarks.cases import SUITE

MARGINS = (0, 4, 16, 32)
CASES = [case for case in SUITE if case.norm in ("batch", "group")]


def compiled(margin: int) -> list[timing.Workload]:
    os.environ["JAX_NORM_LAUNCH_MARGIN"] = str(margin)
    workloads = [jax_peers.ours(case, backward=True) for case in CASES]
    timing.compile_together(workloads)
    return workloads


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    timing.require_gpu()
    timing.print_row("case", *(f"{margin} left free" for margin in MARGINS[1:]))
    timing.print_row(*["---"] * len(MARGINS))
    ratios = {}
    for case, *workloads in zip(CASES, *map(compiled, MARGINS), strict=True):
        without, *others = timing.kernel_times(workloads)
        ratios[case] = [time / without for time in others]
        timing.print_row(case, *(f"{ratio - 1:.1%}" for ratio in ratios[case]))
    for norm in ("batch", "group"):
        columns = zip(*(own for case, own in ratios.items() if case.norm == norm), strict=True)
        means = map(statistics.geometric_mean, columns)
        timing.print_row(f"{norm} norm, geometric mean", *(f"{mean - 1:.1%}" for mean in means))


if __name__ == "__main__":
    main()
