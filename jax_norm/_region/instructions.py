"""Estimates the instructions that a kernel spends on each element."""

from collections.abc import Iterable, Sequence

from jax_norm._region.elementwise import TABLE
from jax_norm._region.program import Node, Span, needed_for

_FREE = ("widen", "part", "whole", "stop_gradient")


def instructions_for(nodes: Sequence[Node], goals: Iterable[int], known: Iterable[int] = ()) -> int:
    """Returns a rough count for computing the `goals` from the nodes that are `known`."""
    known = set(known)
    return sum(_instructions(nodes[number]) for number in needed_for(nodes, goals, known) - known)


def _instructions(node: Node) -> int:
    if node.span <= Span.ROW or node.op in _FREE:
        return 0
    if node.op == "is_kept":
        return 16
    is_function = node.op in TABLE and "(" in TABLE[node.op].code
    return 4 if is_function and node.op not in ("abs", "max", "min") else 1
