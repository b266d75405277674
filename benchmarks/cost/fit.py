"""Measures this GPU on random calls, and writes the cost model's profile for it."""

import argparse
import contextlib
import itertools
import pathlib
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
import scipy.optimize
import scipy.special

from benchmarks import timing, workers
from benchmarks.cost import run
from benchmarks.cost.calls import CLIFFS, Call, draw_calls, draw_layers
from jax_norm._cost import decision, profile
from jax_norm._cost.estimates import Terms, on_kernels, on_xla
from jax_norm._cost.profile import Gpu, Profile
from jax_norm._cost.work import Work

_SEEDS, _LAYERS_A_SEED = (0, 1, 2, 3), 50

# XLA is often several times slower than is usual for a size, and is never much faster. So its
# estimate aims at this quantile of its times.
_XLA_QUANTILE = 0.3

# To take the kernels where they lose costs as much as to miss so many calls where they do not.
_WRONG_CHOICE = 3

# The weight of the estimates' errors beside that of the choices, and how soft a choice's edge is.
_ERRORS, _SOFTNESS = 2.0, 0.05


class Sample(NamedTuple):
    """A call's work, and its measured microseconds.

    Attributes:
      is_whole: Whether the region is all of the call. If not, only the choice can be fitted.
    """

    work: Work
    is_whole: bool
    kernels: float
    xla: float


@contextlib.contextmanager
def on_the_kernels(call: Call) -> Iterator[list[Work]]:
    """Lets the kernels win every choice, and notes what was weighed.

    Of the group norms that the row kernels could run, they get two in three.
    """
    weighed, prefers_rows = [], zlib.crc32(str(call).encode()) % 3 > 0

    def xla_is_faster(work: Work, occasion: decision.Occasion) -> bool:
        weighed.extend([work] * (occasion != decision.Occasion.LOWERING))
        return False

    def estimate(work: Work) -> decision.Estimate:
        return decision.Estimate(kernels=work.as_rows != prefers_rows, xla=1)

    with (
        mock.patch.object(decision, "_xla_is_faster", xla_is_faster),
        mock.patch.object(decision.Estimate, "of", estimate),
    ):
        yield weighed


def lower(call: Call) -> tuple[Work | None, list[jax.stages.Lowered]]:
    """Returns the work of the call's region if it has one, and its step on each path."""
    with on_the_kernels(call) as weighed:
        steps = (jax.jit(run.step_of(call.function(i))) for i in (None, "xla"))
        programs = [step.lower(*run.step_types(call)) for step in steps]
    return weighed[-1] if weighed else None, programs


def is_whole(call: Call, work: Work) -> bool:
    """Returns whether its region has all of its steps, or counts the copies for the others."""
    pools = "pool" in call.neighbours or "mean" in call.neighbours
    return bool(work.taps) or not pools


def prepare(call: Call) -> tuple[Call, Work | None, list[timing.Workload]]:
    work, programs = lower(call)
    has_kernel = work and "@jax_norm_" in programs[0].as_text()
    return call, work, run.workloads(call, programs if has_kernel else [])


def measure(prepared: list[tuple[Call, Work, list[timing.Workload]]]) -> list[Sample | None]:
    times = workers.time_all([workloads for *_, workloads in prepared])
    return [
        Sample(work, is_whole(call, work), *own) if own else None
        for (call, work, _), own in zip(prepared, times, strict=True)
    ]


def fit(name: str, gpu: Gpu, samples: Sequence[Sample]) -> Profile:
    """First fits the estimates to the times, and then also the choices to the faster path."""
    terms = [side(sample.work, gpu) for side in (on_kernels, on_xla) for sample in samples]
    names = sorted({(t.path, term) for t in terms for kind in _kinds(t) for term in kind})
    amounts = np.array(
        [
            [[kind.get(term, 0) * (path == t.path) for path, term in names] for kind in _kinds(t)]
            for t in terms
        ]
    )
    is_whole, kernels, xla = np.array([sample[1:] for sample in samples]).T
    # In these units, a coefficient of 1 would be all of the time where its term matters most.
    units = 1 / np.maximum((amounts.sum(1) / np.r_[kernels, xla][:, None]).max(0), 1e-9)
    scaled = (amounts * units).swapaxes(0, 1)
    loses = run.is_slower(kernels, xla)

    def loss(coefficients: np.ndarray, weighs_choices: bool) -> float:
        delays, memory, arithmetic = scaled @ coefficients
        ours, theirs = (delays + np.hypot(memory, arithmetic) + 1e-6).reshape(2, -1)
        errors = _pinball(kernels / ours, 0.5) + 0.5 * _pinball(xla / theirs, _XLA_QUANTILE)
        lead = np.log((theirs + decision.TIE_MICROSECONDS) / (decision.MARGIN * ours)) / _SOFTNESS
        choices = np.where(loses, _WRONG_CHOICE * np.logaddexp(0, lead), -scipy.special.expit(lead))
        return float(_ERRORS * is_whole @ errors + weighs_choices * choices.sum())

    found = np.full(len(names), 0.2)
    for weighs_choices in (False, True):
        bounds, options = [(0, None)] * len(names), {"maxfun": 10**5}
        found = scipy.optimize.minimize(
            loss, found, (weighs_choices,), "L-BFGS-B", bounds=bounds, options=options
        ).x
    coefficients: dict[str, dict[str, float]] = {}
    for (path, term), value in zip(names, found * units, strict=True):
        coefficients.setdefault(path, {})[term] = float(f"{value:.3g}")
    return Profile(name, gpu, coefficients)


def _kinds(terms: Terms) -> list[dict[str, float]]:
    return [dict(amounts) for amounts in (terms.delays, terms.memory, terms.arithmetic)]


def _pinball(ratios: np.ndarray, quantile: float) -> np.ndarray:
    """Returns a smooth loss that is least where that share of the ratios is under 1."""
    errors = np.log(ratios)
    return np.hypot(errors, _SOFTNESS) + (2 * quantile - 1) * errors


def calls_for(seeds: Sequence[int]) -> list[Call]:
    calls = [*CLIFFS]
    for seed in seeds:
        calls += itertools.islice(draw_calls(seed), run.CALLS_A_SEED)
        calls += itertools.islice(draw_layers(seed), _LAYERS_A_SEED)
    return calls


def main(options: argparse.Namespace) -> None:
    timing.require_gpu()
    name, gpu = jax.devices()[0].device_kind, profile.local_gpu()
    assert gpu is not None
    samples = workers.in_turns(prepare, measure, calls_for(options.seeds or _SEEDS))
    path = pathlib.Path(str(profile.FOLDER)) / (re.sub(r"\W+", "_", name.lower()) + ".json")
    path.write_text(fit(name, gpu, [*filter(None, samples)]).to_json())
    print(f"Wrote {path}. `python -m benchmarks choices` checks it on other calls.")
