"""Patterns over a program's nodes, which may match in several ways."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence

from jax_norm._region.program import Node, Program

Bindings = dict[str, Hashable]

# Given the nodes, one's number and the bindings so far, it yields them extended, once for each way.
Pattern = Callable[[Sequence[Node], int, Bindings], Iterator[Bindings]]


def without_widening(nodes: Sequence[Node], number: int) -> int:
    """Returns the node before any casts that lose nothing. Patterns look through those."""
    while nodes[number].op == "widen":
        (number,) = nodes[number].args
    return number


def bind(found: Bindings, name: str, value: Hashable) -> Iterator[Bindings]:
    """Yields the bindings with this one, unless the name already has another value."""
    if found.get(name, value) == value:
        yield found | {name: value}


def any_node(name: str) -> Pattern:
    """Matches any node, and binds its number."""
    return lambda nodes, number, found: bind(found, name, without_widening(nodes, number))


def noting(name: str, value: Hashable, pattern: Pattern) -> Pattern:
    """Matches as the pattern does, and also binds the name to that value."""
    return lambda nodes, number, found: (
        more for noted in bind(found, name, value) for more in pattern(nodes, number, noted)
    )


def both(first: Pattern, second: Pattern) -> Pattern:
    return lambda nodes, number, found: (
        more for way in first(nodes, number, found) for more in second(nodes, number, way)
    )


def either(*patterns: Pattern) -> Pattern:
    return lambda *args: itertools.chain.from_iterable(pattern(*args) for pattern in patterns)


def step(op: str, *args: Pattern, param: Hashable = None, bind_param: str | None = None) -> Pattern:
    """Matches a node with that op and those arguments, in any order for a sum or a product."""

    def match(nodes: Sequence[Node], number: int, found: Bindings) -> Iterator[Bindings]:
        node = nodes[without_widening(nodes, number)]
        if node.op != op or len(node.args) != len(args) or not (bind_param or node.param == param):
            return
        for order in itertools.permutations(node.args) if op in ("add", "mul") else [node.args]:
            ways = [*bind(found, bind_param, node.param)] if bind_param else [found]
            for pattern, arg in zip(args, order, strict=True):
                ways = [more for way in ways for more in pattern(nodes, arg, way)]
            yield from ways

    return match


def optional(op: str, pattern: Pattern, *others: Pattern, param: Hashable = None) -> Pattern:
    """Matches the pattern, or one more step on it."""
    return either(step(op, *others, pattern, param=param), pattern)


def like(program: Program, operand: Pattern) -> Pattern:
    """Matches the nodes of a program with one result. `operand` must admit only one node."""
    patterns: list[Pattern] = []
    for node in program.nodes:
        args = (patterns[arg] for arg in node.args)
        patterns.append(operand if node.op == "operand" else step(node.op, *args, param=node.param))
    return patterns[program.results[0][1]]
