"""Simplifications that rest on backward being linear in its gradients."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_norm._region.arrays import FLOAT32
from jax_norm._region.program import POOLS, Builder, Node, Program, Span, needed_for
from jax_norm._region.reductions import REDUCTIONS

_FACTORS, _SHIFTS = ("mul", "div", "neg", "widen"), ("add", "sub")
_Peeled = tuple[Any, ...]  # An op, and any further argument of it.

# A sum of products. It maps each total, or None for 1, to the node that it multiplies.
_Terms = dict[int | None, int]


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
        elif node.op not in ("add", "sub", "select_n", "whole") or {*terms} <= {None, zero}:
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


def factor_sums(
    program: Program, variance: str | None, is_pooled: bool, arithmetic: np.dtype = FLOAT32
) -> Program:
    """Rewrites a slab's backward program so that one pass over a row makes all of its sums.

    Some sums run over values that need the totals of others. But backward is linear in those
    totals. So such a value is a sum of *terms*, each a total's multiple that is known at once, and
    the total moves out of the sum. A node has one term for each total, however long the program is.

    Args:
      variance: The operand that holds the norm's variance, if backward has it.
      is_pooled: Whether several rows share their statistics.
    """
    builder, nodes, new = Builder(), program.nodes, list[int]()
    waiting = program.following(program.nodes_with_op(*REDUCTIONS, *POOLS))
    summed = needed_for(
        nodes, (nodes[number].args[0] for number in program.nodes_with_op("row_sum"))
    )
    terms: dict[int, _Terms] = {}

    def terms_of(number: int) -> _Terms:
        if number in terms:
            return terms[number]
        if number in waiting:
            return {new[number]: builder.constant(1)}
        return {} if new[number] == builder.constant(0) else {None: new[number]}

    for number, node in enumerate(nodes):
        args = [new[arg] for arg in node.args]
        if node.op == "row_sum":
            new.append(_sum_of_terms(builder, terms_of(node.args[0]), is_pooled))
            continue
        new.append(builder.copy(node, args))
        if number in waiting and number in summed and node.span > Span.ROW:
            is_sum = node.op in ("add", "sub", "select_n")
            linear = {
                i: terms_of(arg)
                for i, arg in enumerate(node.args)
                if arg in waiting or (is_sum and not nodes[arg].is_bool)
            }
            terms[number] = _apply_to_terms(builder, node, args, linear)
            if variance:
                terms[number] = _standardize(builder, terms[number], variance, arithmetic)
    return builder.finish({name: new[number] for name, number in program.results})


def _apply_to_terms(
    builder: Builder, node: Node, args: list[int], linear: dict[int, _Terms]
) -> _Terms:
    """Returns a node's terms. `linear` has those of each argument that it is linear in."""
    zero, one, result = builder.constant(0), builder.constant(1), _Terms()
    for total in dict.fromkeys(total for terms in linear.values() for total in terms):
        its_args = [
            linear[i].get(total, zero) if i in linear else arg for i, arg in enumerate(args)
        ]
        neutral = {"add": zero, "mul": one}.get(node.op)
        if neutral in its_args:
            result[total] = its_args[its_args[0] == neutral]
        else:
            result[total] = builder.copy(node, its_args)
    return result


def _standardize(builder: Builder, terms: _Terms, variance: str, arithmetic: np.dtype) -> _Terms:
    """Moves the norm's spread from each term that is x's deviation to that term's total.

    The total is about 1 / variance. Without it, the deviation's product with x could overflow.
    """
    apply, result = builder.apply, _Terms()
    for total, value in terms.items():
        if total is not None and builder.nodes[value].op == "center":
            square = apply("add", builder.operand(variance, Span.ROW), builder.constant(1))
            spread = apply("sqrt", apply("min", square, builder.constant(np.finfo(arithmetic).max)))
            total, value = apply("mul", total, spread), apply("mul", value, apply("rsqrt", square))
        result[total] = value
    return result


def _sum_of_terms(builder: Builder, terms: _Terms, is_pooled: bool) -> int:
    apply, zero, sums = builder.apply, builder.constant(0), []
    for total, value in terms.items():
        if total is None:
            sums.append(_row_sum(builder, value, shares_sums=True))
        # The deviations from a row's own mean add up to 0.
        elif is_pooled or builder.nodes[_peel(builder.nodes, value, _FACTORS)[0]].op != "center":
            summed = _row_sum(builder, value, shares_sums=False)
            # A `select` may have discarded every element, and with them a total that is NaN.
            is_empty = apply("eq", summed, zero, is_bool=True)
            sums.append(apply("select_n", is_empty, apply("mul", summed, total), zero))
    return functools.reduce(functools.partial(apply, "add"), sums or [zero])


def _row_sum(builder: Builder, value: int, shares_sums: bool) -> int:
    """Adds the sum of a node over the row, and returns it.

    Factors that are the same in the whole row are applied to the sum instead, one by one, in their
    order. They stay inside a `select`, which may discard a NaN, and inside a product of arrays,
    whose range they may be there to limit.

    Args:
      shares_sums: Whether they, and shifts, do leave a product with x's deviation. Most sums then
        turn out to be one of two: that of a gradient, or of its product with the deviation.
    """
    apply, nodes = builder.apply, builder.nodes
    value, steps = _peel(nodes, value, _FACTORS)
    if nodes[value].span <= Span.ROW:
        return _scale(builder, apply("div", value, apply("inverse_width")), steps)
    if shares_sums and nodes[value].op == "mul":
        for one, other in itertools.permutations(nodes[value].args):
            deviation, factors = _peel(nodes, one, _FACTORS + _SHIFTS)
            if nodes[deviation].op == "center":
                other, more = _peel(nodes, other, _FACTORS)
                total = apply("row_sum", apply("mul", deviation, other))
                return _scale(builder, total, factors + more + steps, apply("row_sum", other))
    return _scale(builder, apply("row_sum", value), steps)


def _scale(builder: Builder, total: int, steps: list[_Peeled], weight: int | None = None) -> int:
    """Applies steps to a sum instead of to its terms. A shift counts `weight` times."""
    for op, *factor in steps:
        if op in _SHIFTS:
            assert weight is not None
            total = builder.apply(op, total, builder.apply("mul", weight, *factor))
        else:
            total = builder.apply(op, total, *factor)
    return total


def _peel(nodes: Sequence[Node], value: int, ops: tuple[str, ...]) -> tuple[int, list[_Peeled]]:
    """Returns a node before its last steps, of those ops, that are the same in the whole row."""
    steps: list[_Peeled] = []
    while nodes[value].span > Span.ROW and nodes[value].op in ops:
        inner, *factor = nodes[value].args
        if nodes[value].op in ("mul", "add") and nodes[inner].span <= Span.ROW:
            inner, factor = factor[0], [inner]
        if any(nodes[number].span > Span.ROW for number in factor):
            break
        steps.insert(0, (nodes[value].op, *factor))
        value = inner
    return value, steps
