"""Times what a launch margin adds to forward and backward, with nothing running beside them."""

import argparse
import functools
import os
import statistics

from benchmarks import timing, workers
from benchmarks.layers import jax_peers
from benchmarks.layers.cases import SUITE, Case

MARGINS = (0, 4, 16, 32)
CASES = [case for case in SUITE if case.norm in ("batch", "group")]


def with_margin(case: Case, margin: int) -> timing.Workload:
    os.environ["JAX_NORM_LAUNCH_MARGIN"] = str(margin)
    return jax_peers.ours(case, backward=True)


def main(_: argparse.Namespace) -> None:
    timing.require_gpu()
    keys = [(case, margin) for case in CASES for margin in MARGINS]
    times = workers.time_workloads({key: functools.partial(with_margin, *key) for key in keys})
    ratios = {case: [times[case, m] / times[case, 0] for m in MARGINS[1:]] for case in CASES}
    timing.print_header("case", *(f"{margin} left free" for margin in MARGINS[1:]))
    for case in CASES:
        timing.print_row(case, *(f"{ratio - 1:.1%}" for ratio in ratios[case]))
    for norm in ("batch", "group"):
        columns = zip(*(own for case, own in ratios.items() if case.norm == norm), strict=True)
        means = map(statistics.geometric_mean, columns)
        timing.print_row(f"{norm} norm, geometric mean", *(f"{mean - 1:.1%}" for mean in means))
