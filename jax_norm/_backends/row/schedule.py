"""Orders a kernel's work into *phases*: loops over a thread's elements, with reductions between.

A thread has registers for only a few values of all its 16 elements. So each phase keeps the most
valuable of them for later phases, which compute the others again from shared memory.
"""

import dataclasses
import enum
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from jax_norm._region.instructions import instructions_for
from jax_norm._region.program import Node, Program, Span, needed_for
from jax_norm._region.reductions import REDUCTIONS

_KEPT = 2


class ExchangeKind(enum.IntEnum):
    """What an exchange reduces. src/host/row/layout.h has the same numbers."""

    SUMS = 0  # One or two.
    MOMENTS = 1
    MAX = 2


# The exchange that makes each reduction. process.py has the code for each kind.
_EXCHANGES = {
    "row_sum": ExchangeKind.SUMS,
    "mean": ExchangeKind.MOMENTS,
    "variance": ExchangeKind.MOMENTS,
    "row_max": ExchangeKind.MAX,
}


class Exchange(NamedTuple):
    """One reduction across a row's threads, which gives one or two nodes."""

    kind: ExchangeKind
    nodes: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Phase:
    results: tuple[str, ...]  # Those that it can write.
    exchanges: tuple[Exchange, ...]  # They follow the loop, which prepares their arguments.
    nodes: tuple[int, ...]  # What it has to compute, in order.
    kept: frozenset[int]  # The values that later phases find in registers.


def schedule(program: Program) -> list[Phase]:
    nodes = program.nodes
    ready: list[int] = []  # The first phase that can use each node.
    for node in nodes:
        ready.append(max((ready[arg] for arg in node.args), default=0) + (node.op in REDUCTIONS))
    reductions = [number for number, node in enumerate(nodes) if node.op in REDUCTIONS]
    goals = [number for _, number in program.results] + [nodes[n].args[0] for n in reductions]

    phases: list[Phase] = []
    kept: set[int] = set()
    once: set[int] = set(reductions)  # A value that is the same for the whole row is never dropped.
    for phase in range(max(ready) + 1):
        now = needed_for(nodes, (n for n in goals if ready[n] == phase), kept | once) - kept - once
        once |= {number for number in now if nodes[number].span <= Span.ROW}
        later = [number for number in goals if ready[number] > phase]
        kept = _choose_kept(nodes, later, once, kept | now)
        phases.append(
            Phase(
                tuple(name for name, number in program.results if ready[number] == phase),
                _exchanges(nodes, [number for number in reductions if ready[number] == phase + 1]),
                tuple(sorted(now)),
                frozenset(kept),
            )
        )
    return phases


def _exchanges(nodes: tuple[Node, ...], numbers: list[int]) -> tuple[Exchange, ...]:
    """Groups those reductions. An exchange makes two sums, one value's moments, or one node."""
    exchanges: list[Exchange] = []
    for kind in ExchangeKind:
        groups: dict[Hashable, list[int]] = {}
        for i, number in enumerate(n for n in numbers if _EXCHANGES[nodes[n].op] == kind):
            keys = {ExchangeKind.SUMS: i // 2, ExchangeKind.MOMENTS: nodes[number].args}
            groups.setdefault(keys.get(kind, i), []).append(number)
        exchanges += (Exchange(kind, tuple(group)) for group in groups.values())
    return tuple(exchanges)


def _choose_kept(
    nodes: tuple[Node, ...], goals: list[int], once: set[int], available: set[int]
) -> set[int]:
    """Picks, greedily, the values that save later phases the most instructions."""

    def cost(kept: Iterable[int]) -> int:
        return instructions_for(nodes, goals, once.union(kept))

    kept: set[int] = set()
    candidates = sorted(n for n in available if nodes[n].span == Span.ELEMENT)
    while candidates and len(kept) < _KEPT:
        best = min(reversed(candidates), key=lambda number: cost([*kept, number]))
        if cost([*kept, best]) >= cost(kept):
            break
        kept.add(best)
    return kept & needed_for(nodes, goals, once | kept)
