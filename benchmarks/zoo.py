"""Times each model of the zoo as it is written: under XLA, and with `accelerate`."""

import argparse
import functools
import statistics

import jax_norm
from benchmarks import timing
from benchmarks.models import Trainer, draw_batch, prepare_all, step_of
from benchmarks.softmax_models import SOFTMAX_MODELS
from benchmarks.zoo_models import ZOO, Norms

MODELS = ZOO | SOFTMAX_MODELS
XLA, OURS = "XLA", "accelerate"
RUNS, STEPS = 5, 8


def prepare(name: str, label: str) -> Trainer:
    entry = MODELS[name]
    model = entry.model(Norms(entry.train))
    apply = jax_norm.accelerate(model.apply) if label == OURS else model.apply
    return Trainer(model, step_of(apply, entry.train), *draw_batch(entry.shape, entry.dtype))


def report(name: str, trainers: dict[str, Trainer]) -> float:
    """Prints a model's row, and returns its speedup."""
    losses = [f"{trainer.train(1):.4f}" for trainer in trainers.values()]
    for _ in range(RUNS):  # In turns, so that a drift in clocks touches both.
        for trainer in trainers.values():
            trainer.time(STEPS)
    xla, ours = (statistics.median(trainer.milliseconds) for trainer in trainers.values())
    scratch = trainers[OURS].scratch_bytes / trainers[XLA].scratch_bytes
    timing.print_row(name, f"{xla:.2f}", f"{xla / ours:.3f}", f"{scratch:.3f}", *losses)
    return xla / ours


def profile(name: str, trainers: dict[str, Trainer]) -> None:
    for label in (XLA, OURS):
        print(f"\n{name}, {label}: the slowest kernels, in microseconds a step")
        events = timing.record(functools.partial(trainers[label].train, 1))
        for kernel, microseconds in timing.totals_by_name(events)[:30]:
            print(f"{microseconds:8.0f}  {kernel[:120]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--profile", action="store_true", help="also list the slowest kernels")
    arguments = parser.parse_args()
    timing.require_gpu()
    header = "model", "XLA, ms", OURS, "scratch / XLA's", "XLA's loss", "our loss"
    timing.print_row(*header)
    timing.print_row(*["---"] * len(header))
    models = prepare_all(prepare, arguments.only, [XLA, OURS])
    speedups = {name: report(name, trainers) for name, trainers in models.items()}
    if training := [gain for name, gain in speedups.items() if name in ZOO and ZOO[name].train]:
        print(f"\n{len(training)} training steps: {statistics.geometric_mean(training):.3f}x XLA")
    for name, trainers in models.items() if arguments.profile else ():
        profile(name, trainers)


if __name__ == "__main__":
    main()
