"""Keeps one bit an element for backward, where that spares it a whole array.

The slope of `relu(norm(x) + residual)`, for one, needs only the sign of the sum.
"""

from collections.abc import Mapping

from jax_norm._region.backward import Saved
from jax_norm._region.program import Builder, Program, Span

BITS = "bits"


def keep_bits(
    forward: Program, backward: Program, saved: Saved, operand_bytes: Mapping[str, int]
) -> tuple[Program, Program]:
    """Forward gains the result `BITS`, and backward that operand, if they then move fewer bytes."""

    def cost(program: Program) -> int:
        return sum(operand_bytes.get(name, 0) for name in program.operands)

    def with_operand(number: int) -> Program:
        return backward.giving(dict(backward.results), {number: BITS})

    nodes = enumerate(backward.nodes)
    candidates = [n for n, node in nodes if node.is_bool and node.args and node.span > Span.ROW]
    best = min(candidates, key=lambda number: cost(with_operand(number)), default=None)
    if best is None or cost(with_operand(best)) >= cost(backward):
        return forward, backward

    builder = Builder()
    results = builder.inline(forward, {})
    known = {name: results[name] for name, _ in saved}
    results |= builder.inline(backward.giving({BITS: best}), known)
    return builder.finish(results), with_operand(best)
