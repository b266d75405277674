"""Chooses what forward keeps for backward."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from jax_norm._region import softmax
from jax_norm._region.backward import Saved, backward
from jax_norm._region.program import POOLS, Program
from jax_norm._region.reductions import REDUCTIONS

_MAX_WEIGHTS = 2  # Every subset of the candidates is tried.


def differentiate(
    program: Program,
    given: tuple[str, ...],
    wanted: tuple[str, ...],
    array_bytes: Mapping[str, float],
    candidates: Mapping[int, np.dtype],
) -> tuple[Program, Program, Saved]:
    """Returns forward, backward, and what the one writes for the other. See `_choose_saved`."""
    sizes = {number: dtype.itemsize for number, dtype in candidates.items()}
    saved = _choose_saved(program, given, wanted, array_bytes, sizes)
    results = dict(program.results)
    forward = program.with_results(results | {name: results.get(name, n) for name, n in saved})
    return forward, backward(program, given, wanted, saved), saved


def _choose_saved(
    program: Program,
    given: tuple[str, ...],
    wanted: tuple[str, ...],
    array_bytes: Mapping[str, float],
    candidate_bytes: Mapping[int, float],
) -> Saved:
    """Returns the nodes that forward should keep, so that both directions move the fewest bytes.

    The statistics are always kept. The bytes are those for each element of x, so 0 for a smaller
    operand. A candidate is a node that has been rounded, and can therefore be written exactly.

    A softmax's result can stand in for its weights. That wins a tie, because the product that
    usually follows keeps the same array.
    """
    weights = dict([*softmax.written_weights(program).items()][:_MAX_WEIGHTS])
    results = {number: name for name, number in program.results} | weights
    candidate_bytes = {
        **candidate_bytes,
        **{n: array_bytes[name] - 0.5 for n, name in weights.items()},
    }
    statistics = program.nodes_with_op(*REDUCTIONS, *POOLS)

    def named(numbers: Iterable[int]) -> Saved:
        return tuple((results.get(number, f"saved{number}"), number) for number in numbers)

    def used(numbers: Sequence[int]) -> tuple[Saved, dict[str, int]]:
        saved = named([*statistics, *numbers])
        operands = backward(program, given, wanted, saved).operands
        return tuple(pair for pair in saved if pair[0] in operands), operands

    def cost(numbers: Sequence[int]) -> tuple[float, float]:
        saved, operands = used(numbers)
        sizes = {**array_bytes, **{name: candidate_bytes.get(n, 0) for name, n in saved}}
        kept = sum(sizes.get(name, 0) for name in operands)
        written = sum(sizes[name] for name, number in saved if number not in results)
        return kept + written, kept

    counts = range(len(candidate_bytes) + 1)
    choices = (c for count in counts for c in itertools.combinations(candidate_bytes, count))
    return used(min(choices, key=cost))[0]
