"""Times each model as it is written: under XLA, and with `accelerate`."""

import argparse
import functools
import importlib.util
import os
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import jax_norm
from benchmarks import timing, workers
from benchmarks.models.moves import MOVE_MODELS
from benchmarks.models.published import PUBLISHED
from benchmarks.models.softmaxes import SOFTMAX_MODELS
from benchmarks.models.training import Trainer, Training, training_of
from benchmarks.models.zoo import ZOO

OWN = ZOO | SOFTMAX_MODELS | MOVE_MODELS
TABLES: dict[str, dict[str, Callable[[], Training]]] = {
    "zoo": {name: functools.partial(training_of, entry) for name, entry in OWN.items()},
    "published": PUBLISHED,
}
_RUNS, _STEPS = 5, 8


class Row(NamedTuple):
    """Each field has XLA's value, and then ours."""

    milliseconds: list[float]
    scratch_bytes: list[int]
    losses: list[float]
    kernels: list[list[tuple[str, float]]]

    @property
    def speedup(self) -> float:
        return self.milliseconds[0] / self.milliseconds[1]


def as_written(loss: Callable[..., Any]) -> Callable[..., Any]:
    return loss


def prepare(build: Callable[[], Training]) -> list[Trainer]:
    """XLA's step compiles first, so that ours reuses the algorithms that XLA has picked."""
    training = build()
    return [Trainer(training, wrap) for wrap in (as_written, jax_norm.accelerate)]


def measure(lists_kernels: bool, models: list[list[Trainer]]) -> list[Row]:
    rows = []
    for trainers in models:
        losses = [trainer.train(1) for trainer in trainers]
        # In turns, so that a drift in clocks touches both.
        runs = [[trainer.milliseconds(_STEPS) for trainer in trainers] for _ in range(_RUNS)]
        medians = [*map(statistics.median, zip(*runs, strict=True))]
        steps = (functools.partial(trainer.train, 1) for trainer in trainers if lists_kernels)
        kernels = [timing.totals_by_name(timing.record(step))[:30] for step in steps]
        rows.append(Row(medians, [t.scratch_bytes for t in trainers], losses, kernels))
    return rows


def report(rows: dict[str, Row]) -> None:
    timing.print_header("model", "XLA, ms", "speedup", "scratch / XLA's", "XLA's loss", "our loss")
    for name, row in rows.items():
        ratios = (
            f"{ratio:.3f}" for ratio in (row.speedup, row.scratch_bytes[1] / row.scratch_bytes[0])
        )
        timing.print_row(
            name, f"{row.milliseconds[0]:.2f}", *ratios, *(f"{x:.4f}" for x in row.losses)
        )
    if gains := [row.speedup for name, row in rows.items() if name not in OWN or OWN[name].train]:
        print(f"\n{len(gains)} training steps: {statistics.geometric_mean(gains):.3f}x XLA\n")
    for name, row in rows.items():
        for side, kernels in zip(("XLA", "accelerate"), row.kernels, strict=False):
            print(f"{name}, {side}: the slowest kernels, in microseconds a step")
            print(*(f"{time:8.0f}  {kernel[:120]}" for kernel, time in kernels), "", sep="\n")


def main(options: argparse.Namespace) -> None:
    # At the default level, XLA tunes a model with convolutions for minutes.
    os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=1 {os.getenv('XLA_FLAGS', '')}".strip()
    timing.require_gpu()
    tables = timing.chosen(TABLES, options.only)
    if not all(map(importlib.util.find_spec, ("transformers", "diffusers"))):
        print("The published models are left out. `make benchmark` installs their packages.")
        tables.pop("published", None)
    builders = {name: build for table in tables.values() for name, build in table.items()}
    measured = workers.in_turns(
        prepare, functools.partial(measure, options.kernels), [*builders.values()]
    )
    rows = dict(zip(builders, measured, strict=True))
    for table in tables.values():
        report({name: rows[name] for name in table})
