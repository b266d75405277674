"""Simplifications that rest on linearity. They change only the rounding."""

import collections
import functools
from typing import NamedTuple

from jax_norm._region.program import POOLS, REDUCTIONS, Builder, Node, Program, Span


@functools.lru_cache(maxsize=1024)
def without_operands(program: Program, absent: tuple[str, ...]) -> Program:
    """Sets those operands to 0. The program must be linear in them, as backward is in gradients."""
    builder = Builder()
    zero = builder.constant(0)
    new: list[int | None] = []  # None for a node that has become 0.
    for node in program.nodes:
        args = [new[arg] for arg in node.args]
        terms = args[node.op == "select_n" :]
        if node.op == "operand" and node.param in absent:
            new.append(None)
        elif None not in args:
            new.append(builder.copy(node, [arg for arg in args if arg is not None]))
        elif node.op not in ("add", "sub", "select_n", "join") or {*terms} <= {None, zero}:
            new.append(None)
        elif node.op in ("add", "sub"):
            (other,) = (arg for arg in args if arg is not None)
            new.append(
                builder.apply("neg", other) if node.op == "sub" and args[0] is None else other
            )
        else:
            new.append(builder.copy(node, [zero if arg is None else arg for arg in args]))
    results = {name: new[number] for name, number in program.results}
    return builder.finish(
        {n: zero if v is None else v for n, v in results.items()}, program.pairing
    )


class _Term(NamedTuple):
    """A value that is the same in the whole row, times one that is not. None stands for 1."""

    factor: int | None
    value: int | None


def _times(builder: Builder, a: int | None, b: int | None) -> int | None:
    return a if b is None else b if a is None else builder.apply("mul", a, b)


def _or_one(builder: Builder, node: int | None) -> int:
    return builder.constant(1) if node is None else node


def _total(builder: Builder, terms: list[_Term]) -> int:
    """It starts from the terms without a value, so that each further one is one multiply-add."""
    ordered = sorted(terms, key=lambda term: term.value is not None)
    products = [_or_one(builder, _times(builder, *term)) for term in ordered]
    return functools.reduce(
        functools.partial(builder.apply, "add"), products or [builder.constant(0)]
    )


def _negated(builder: Builder, terms: list[_Term]) -> list[_Term]:
    return [_Term(builder.apply("neg", _or_one(builder, f)), value) for f, value in terms]


def _over(builder: Builder, terms: list[_Term], divisor: int) -> list[_Term]:
    if builder.nodes[divisor].span <= Span.ROW:
        return [_Term(builder.apply("div", _or_one(builder, f), divisor), v) for f, v in terms]
    return [_Term(f, builder.apply("div", _or_one(builder, v), divisor)) for f, v in terms]


def _product(builder: Builder, left: list[_Term], right: list[_Term]) -> list[_Term]:
    return [
        _Term(_times(builder, a.factor, b.factor), _times(builder, a.value, b.value))
        for a in left
        for b in right
    ]


def _combined(builder: Builder, node: Node, args: list[list[_Term]], last: int) -> list[_Term]:
    """The terms of a linear node, from those of its arguments. `last` is its last argument."""
    match node.op:
        case "add":
            return args[0] + args[1]
        case "sub":
            return args[0] + _negated(builder, args[1])
        case "neg":
            return _negated(builder, args[0])
        case "mul":
            return _product(builder, *args)
        case "div":
            return _over(builder, args[0], last)
    return args[0]


def _single(builder: Builder, node: int) -> list[_Term]:
    return [_Term(node, None) if builder.nodes[node].span <= Span.ROW else _Term(None, node)]


def factor_sums(program: Program) -> Program:
    """Moves what is the same in the whole row out of a backward program's sums.

    Many sums then turn out equal. And no sum depends on another any more, because backward is
    linear in its sums, so one pass over the row makes all of them.
    """
    builder, nodes, new = Builder(), program.nodes, list[int]()
    waits = program.following(program.having(*REDUCTIONS, *POOLS))
    zero = builder.constant(0)

    @functools.cache
    def terms_of(number: int) -> list[_Term]:
        node = nodes[number]
        if node.span <= Span.ROW:
            return [] if new[number] == zero else _single(builder, new[number])
        if number not in waits and node.op not in ("mul", "div", "neg", "widen"):
            return _single(builder, new[number])
        if node.op != "select_n":
            return _combined(builder, node, [*map(terms_of, node.args)], new[node.args[-1]])
        selected = []
        for side, arg in enumerate(node.args[1:]):
            for factor, value in terms_of(arg):
                cases = [zero, zero]
                cases[side] = _or_one(builder, value)
                selected.append(_Term(factor, builder.apply("select_n", new[node.args[0]], *cases)))
        return selected

    def summed(term: _Term) -> _Term:
        if term.value is None:
            (own,) = _over(builder, [term], builder.apply("inverse_width"))
            return own
        return _Term(_times(builder, term.factor, builder.apply("row_sum", term.value)), None)

    for node in nodes:
        if node.op == "row_sum":
            # The deviations from a mean add up to 0.
            terms = terms_of(node.args[0])
            terms = [t for t in terms if t.value is None or builder.nodes[t.value].op != "center"]
            new.append(_total(builder, [*map(summed, terms)]))
        else:
            new.append(builder.copy(node, [new[arg] for arg in node.args]))
    return builder.finish({name: new[number] for name, number in program.results})


def fold(program: Program) -> Program:
    """Merges each chain of scales and shifts that are the same in the whole row into one of each.

    A slab kernel's thread has several channels, so each such value costs it that many registers.
    Scaling `a + shift` term by term could cancel, unless `a` is centered. So `center` is kept apart
    from `sub`, and only there does a scale merge with an earlier shift.
    """
    builder, nodes = Builder(), program.nodes
    uses = collections.Counter(
        [arg for n in nodes for arg in n.args] + [n for _, n in program.results]
    )
    new: list[int] = []
    chains: dict[int, list[_Term]] = {}

    def terms_of(number: int, is_scaled: bool) -> list[_Term]:
        terms = chains.get(number, []) if uses[number] == 1 else []
        values = [builder.nodes[term.value] for term in terms if term.value is not None]
        may_scale = len(terms) == 1 or [value.op for value in values] == ["center"]
        return terms if terms and (may_scale or not is_scaled) else _single(builder, new[number])

    for number, node in enumerate(nodes):
        spans = [nodes[arg].span for arg in node.args]
        is_scale = (node.op == "mul" and min(spans) <= Span.ROW) or (
            node.op == "div" and spans[1] <= Span.ROW
        )
        if node.span > Span.ROW and (is_scale or node.op in ("add", "sub", "neg", "widen")):
            args = [terms_of(arg, is_scale) for arg in node.args]
            chains[number] = _combined(builder, node, args, new[node.args[-1]])
            new.append(_total(builder, chains[number]))
        else:
            new.append(builder.copy(node, [new[arg] for arg in node.args]))
    return builder.finish({name: new[number] for name, number in program.results})
