"""Times jax_norm's own choice of path against XLA, forward and backward, on random calls."""

import argparse
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import timing, workers
from benchmarks.cost.calls import CLIFFS, MOST_ELEMENTS, Call, draw_calls

CALLS_A_SEED = 300

_MOST_SETS = 20  # Of inputs. An x under a megabyte may then start in L2, on both paths.


class Row(NamedTuple):
    call: Call
    is_kernel: bool
    ours: float
    xla: float


def step_of(function: Callable[..., Any]) -> Callable[..., Any]:
    def step(x: jax.Array, others: Any, given: Any) -> Any:
        y, pull_back = jax.vjp(function, x, others)
        # In a model, other layers lie between the two directions.
        y, given = jax.lax.optimization_barrier((y, given))
        return y, pull_back(given)

    return step


def step_types(call: Call) -> Any:
    return *call.types(), jax.eval_shape(call.function("xla"), *call.types())


@functools.cache
def _noise(dtype: Any) -> np.ndarray:
    values = np.random.default_rng(0).standard_normal(2**20 + 1, np.float32)
    return np.resize(values.astype(jnp.dtype(dtype)), 2 * MOST_ELEMENTS)


def workloads(call: Call, programs: Sequence[Any]) -> list[timing.Workload]:
    """Compiles the lowered steps. All sets of inputs have the same values, in their own buffers."""
    types = step_types(call)
    first = jax.tree.map(lambda t: _noise(t.dtype)[: math.prod(t.shape)].reshape(t.shape), types)
    sets = min(timing.count_sets(2 * first[0].nbytes), _MOST_SETS)
    copies: list[Any] = []

    def draw(index: int) -> Any:
        """Only the first set comes from the host. It is dropped after the last."""
        copies[:] = copies if index else [jax.device_put(first)]
        inputs = jax.device_put(copies[0], may_alias=False)
        copies[:] = copies if index + 1 < sets else []
        return inputs

    compiled = [timing.Workload(program.compile(), draw, sets).compiled() for program in programs]
    copies.clear()
    return compiled


def prepare(call: Call) -> tuple[bool, list[timing.Workload]]:
    """Returns whether it has a kernel, and its workloads. Without one, both sides are the same."""
    ours, xla = (jax.jit(step_of(call.function(i))).lower(*step_types(call)) for i in (None, "xla"))
    programs = [] if ours.as_text() == xla.as_text() else [ours, xla]
    return "@jax_norm_" in ours.as_text(), workloads(call, programs)


def measure(prepared: list[tuple[bool, list[timing.Workload]]]) -> list[tuple[bool, list[float]]]:
    times = workers.time_all([own for _, own in prepared])
    return [(is_kernel, own) for (is_kernel, _), own in zip(prepared, times, strict=True)]


def is_slower(ours: Any, xla: Any) -> Any:
    return ours > 1.05 * xla + 1


def report(rows: Sequence[Row], count: int) -> None:
    """`rows` has those of the `count` calls that differ from XLA's own program."""
    timing.print_header("call", "path", "jax_norm", "XLA", "XLA / jax_norm")
    for call, is_kernel, ours, xla in sorted(rows, key=lambda r: (1.05 * r.xla + 1) / r.ours)[:10]:
        path = "kernel" if is_kernel else "JAX"
        timing.print_row(call, path, f"{ours:.1f}", f"{xla:.1f}", f"{xla / ours:.2f}")
    speedups = [xla / ours for *_, ours, xla in rows] + [1] * (count - len(rows))
    slower = sum(is_slower(ours, xla) for *_, ours, xla in rows)
    print(
        f"\n{count} calls, {sum(row.is_kernel for row in rows)} on the kernels: "
        f"{statistics.geometric_mean(speedups):.2f}x XLA in geometric mean. "
        f"{slower} take over 1.05 times XLA's time plus a microsecond.\n"
    )


def main(options: argparse.Namespace) -> None:
    timing.require_gpu()
    tables = {"Many tiny samples, or few values a channel": CLIFFS} | {
        f"Seed {seed}": [*itertools.islice(draw_calls(seed), CALLS_A_SEED)]
        for seed in options.seeds or (8, 9)
    }
    calls = [call for own in tables.values() for call in own]
    results = zip(calls, workers.in_turns(prepare, measure, calls), strict=True)
    rows = {call: Row(call, is_kernel, *times) for call, (is_kernel, times) in results if times}
    for title, own in tables.items():
        print(f"{title}: the worst calls, in microseconds.\n")
        report([rows[call] for call in own if call in rows], len(own))
