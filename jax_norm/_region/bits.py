"""Keeps one bit an element for backward, where that spares it a whole array.

The slope of `relu(norm(x) + residual)`, for one, needs only the sign of the sum.
"""

from collections.abc import Mapping

from jax_norm._region.backward import Saved
from jax_norm._region.program import Builder, Program, Span

BITS = "bits"


def predicates(backward: Program) -> list[int]:
    """Returns the nodes of backward that compute a bool for each element."""
    nodes = enumerate(backward.nodes)
    return [n for n, node in nodes if node.is_bool and node.args and node.span > Span.ROW]


def best_predicate(backward: Program, operand_bytes: Mapping[str, int]) -> int | None:
    """Returns the predicate whose bits spare backward the most bytes, or None if none does."""

    def bytes_read(program: Program) -> int:
        return sum(operand_bytes.get(name, 0) for name in program.operands)

    costs = {number: bytes_read(_with_operand(backward, number)) for number in predicates(backward)}
    best = min(costs, key=costs.__getitem__, default=None)
    return best if best is not None and costs[best] < bytes_read(backward) else None


def keep_bits(
    forward: Program, backward: Program, saved: Saved, predicate: int
) -> tuple[Program, Program]:
    """Returns forward with the predicate as its result `BITS`, and backward with that operand."""
    builder = Builder()
    results = builder.inline(forward, {})
    known = {name: results[name] for name, _ in saved}
    results |= builder.inline(backward.with_results({BITS: predicate}), known)
    return builder.finish(results), _with_operand(backward, predicate)


def _with_operand(backward: Program, predicate: int) -> Program:
    return backward.with_results(dict(backward.results), {predicate: BITS})
