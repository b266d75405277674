"""Derives a program's backward pass."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jax_norm._region import evaluate, from_jaxpr, softmax
from jax_norm._region.program import (
    Builder,
    Node,
    Program,
    Span,
    numbered,
)

# The names under which backward gets nodes that forward has written.
Saved = tuple[tuple[str, int], ...]

_FIXED = ("stop_gradient", "count", "pooled_count")  # They pass no gradient on.


def gradient_name(name: str) -> str:
    return f"d{name}"


@functools.lru_cache(maxsize=1024)
def backward(
    program: Program,
    given: tuple[str, ...],
    wanted: tuple[str, ...],
    saved: Saved,
    watched: tuple[tuple[str, int], ...] = (),
) -> Program:
    """Returns the program from the `given` results' gradients to the `wanted` operands'.

    It recomputes what it needs of forward, from forward's operands and the `saved` nodes. The
    gradients of the `watched` nodes are further results, under those names.
    """
    builder = Builder()
    names = {number: name for name, number in saved}
    new: list[int] = []  # Each forward node's value, as a node of the backward program.
    for number, node in enumerate(program.nodes):
        if number in names:
            new.append(builder.operand(names[number], node.span))
        else:
            new.append(builder.copy(node, [new[arg] for arg in node.args]))

    moving = {number for name, number in program.operands.items() if name in wanted}
    for number, node in enumerate(program.nodes):
        if not node.is_bool and node.op not in _FIXED and moving.intersection(node.args):
            moving.add(number)

    gradients = _Gradients(builder, program.nodes, new, moving)
    for name, number in program.results:
        if name in given:
            span = Span.ROW if program.nodes[number].span == Span.ROW else Span.ELEMENT
            gradients.add(number, builder.operand(gradient_name(name), span), span)
    for number in sorted(moving, reverse=True):
        node = program.nodes[number]
        if not node.args or (gradient := gradients.total(number)) is None:
            continue
        if (exponent := softmax.exponent_of_weights(program.nodes, number)) is not None:
            _through_weights(gradients, number, exponent, gradient, number in names)
        else:
            _DERIVATIVES.get(node.op, _through_elementwise)(gradients, node, gradient)

    nodes = {gradient_name(name): program.operands[name] for name in wanted} | dict(watched)
    totals = {name: gradients.total(number) for name, number in nodes.items()}
    results = {name: builder.constant(0) if t is None else t for name, t in totals.items()}
    return builder.finish(results, program.pairing)


@functools.lru_cache(maxsize=1024)
def has_backward(program: Program) -> bool:
    """Returns whether a region can hold the derivatives of an element-wise program."""
    wanted = tuple(name for name, n in program.operands.items() if not program.nodes[n].is_bool)
    try:
        backward(program, tuple(dict(program.results)), wanted, ())
    except Exception:  # A user's rule may have no transpose, which forward mode does not need.
        return False
    return True


class _Gradients:
    """The terms of each forward node's gradient, as nodes of the backward program.

    Attributes:
      nodes: Those of forward.
      values: For each of them, its value as a node of backward.
      moving: Those of them that depend on a wanted operand.
    """

    def __init__(
        self, builder: Builder, nodes: Sequence[Node], values: Sequence[int], moving: set[int]
    ) -> None:
        self.builder, self.nodes, self.values, self.moving = builder, nodes, values, moving
        # By forward node, and then by where in the row the terms lie.
        self._terms: dict[int, dict[Span | str, int]] = collections.defaultdict(dict)

    def add(self, number: int, term: int, place: Span | str) -> None:
        """Adds a term. `place` is the span of the node's user, or "first" or "second" of a pair."""
        terms = self._terms[number]
        terms[place] = self.builder.apply("add", terms[place], term) if place in terms else term

    def total(self, number: int) -> int | None:
        builder, terms, span = self.builder, dict(self._terms[number]), self.nodes[number].span
        if span == Span.ROW and Span.PAIR in terms:
            pairs = terms.pop(Span.PAIR)
            terms["first"] = (
                builder.apply("add", terms["first"], pairs) if "first" in terms else pairs
            )
        if "first" in terms or "second" in terms:
            sides = (terms.pop(side, builder.constant(0)) for side in ("first", "second"))
            joined = builder.apply("whole", *sides, builder.constant(0))
            has_more = Span.ELEMENT in terms
            terms[Span.ELEMENT] = (
                builder.apply("add", terms[Span.ELEMENT], joined) if has_more else joined
            )
        if span == Span.ROW and Span.ELEMENT in terms:
            terms[Span.ELEMENT] = builder.apply("row_sum", terms[Span.ELEMENT])
        if not terms:
            return None
        return functools.reduce(functools.partial(builder.apply, "add"), terms.values())


def _through_elementwise(gradients: _Gradients, node: Node, gradient: int) -> None:
    builder, args = gradients.builder, [gradients.values[arg] for arg in node.args]
    are_bool = tuple(builder.nodes[arg].is_bool for arg in args)
    which = tuple(i for i, arg in enumerate(node.args) if arg in gradients.moving)
    local = _local_rule(Node(node.op, param=node.param), are_bool, which)
    terms = builder.inline(local, numbered([*args, gradient]), node.coarse)
    for i, term in zip(which, terms.values(), strict=True):
        gradients.add(node.args[i], term, node.span)


def _through_narrow(gradients: _Gradients, node: Node, gradient: int) -> None:
    """Passes the gradient on unrounded, except through FP8, where JAX's rounding is the point."""
    if np.dtype(str(node.param)).itemsize > 1:
        gradients.add(node.args[0], gradient, node.span)
    else:
        _through_elementwise(gradients, node, gradient)


def _through_larger(gradients: _Gradients, node: Node, gradient: int) -> None:
    """Serves `max` and `min`. It halves a tie, as JAX's rule does, but needs no division."""
    builder, apply = gradients.builder, gradients.builder.apply
    for arg, other in (node.args, node.args[::-1]):
        if arg in gradients.moving:
            pair = gradients.values[arg], gradients.values[other]
            is_tie, wins = (
                apply(op, *pair, is_bool=True) for op in ("eq", "gt" if node.op == "max" else "lt")
            )
            otherwise = apply("select_n", is_tie, builder.constant(0), builder.constant(0.5))
            slope = apply("select_n", wins, otherwise, builder.constant(1))
            gradients.add(arg, apply("mul", gradient, slope), node.span)


def _through_part(gradients: _Gradients, node: Node, gradient: int) -> None:
    gradients.add(node.args[0], gradient, "second" if node.param else "first")


def _through_whole(gradients: _Gradients, node: Node, gradient: int) -> None:
    apply, zero = gradients.builder.apply, gradients.builder.constant(0)
    for side, arg in enumerate(node.args[:2]):
        gradients.add(arg, apply("part", gradient, param=side), Span.PAIR)
    gradients.add(node.args[2], apply("whole", zero, zero, gradient), Span.ELEMENT)


def _through_sum(gradients: _Gradients, node: Node, gradient: int) -> None:
    gradients.add(node.args[0], gradient, Span.ELEMENT)


def _through_max(gradients: _Gradients, node: Node, gradient: int) -> None:
    """Shares the gradient among the largest elements, as JAX does."""
    builder, value = gradients.builder, gradients.values[node.args[0]]
    largest = gradients.values[gradients.nodes.index(node)]
    is_largest = builder.as_number(builder.apply("eq", value, largest, is_bool=True))
    share = _per_value(builder, gradient, builder.apply("row_sum", is_largest))
    gradients.add(node.args[0], builder.apply("mul", is_largest, share), Span.ELEMENT)


def _through_weights(
    gradients: _Gradients, number: int, exponent: int, gradient: int, is_saved: bool
) -> None:
    """Gives a softmax's gradient straight to its exponent."""
    apply, weights = gradients.builder.apply, gradients.values[number]
    mean = apply("row_sum", apply("mul", weights, gradient))
    if is_saved:  # Rounded weights miss a sum of 1, by more than a confident row's gradient is.
        mean = apply("div", mean, apply("row_sum", weights))
    gradients.add(exponent, apply("mul", weights, apply("sub", gradient, mean)), Span.ELEMENT)


def _through_moment(gradients: _Gradients, node: Node, total: int) -> None:
    builder, values = gradients.builder, gradients.values
    apply, (value, *mask_and_count) = builder.apply, (values[arg] for arg in node.args)
    if mask_and_count:
        gradient = _per_value(builder, total, mask_and_count[1])
    else:
        gradient = apply("mul", total, apply("inverse_width"))
    if node.op == "variance":
        # Forward may center on a pooled mean. Its deviations serve here too, which saves registers.
        mean = gradients.nodes.index(node._replace(op="mean"))
        centers = (n for n in gradients.nodes if n.op == "center" and n.args[0] == node.args[0])
        origin = next((center.args[1] for center in centers), mean)
        if origin != mean:
            offset = apply("sub", values[origin], values[mean])
            gradients.add(mean, apply("mul", offset, apply("add", total, total)), Span.ROW)
        deviation = apply("center", value, values[origin])
        gradient = apply("mul", deviation, apply("add", gradient, gradient))
    if mask_and_count:
        gradient = apply("select_n", mask_and_count[0], builder.constant(0), gradient)
    gradients.add(node.args[0], gradient, Span.ELEMENT)


def _through_pool(gradients: _Gradients, node: Node, gradient: int) -> None:
    """Gives each row its share of the whole pool's gradient."""
    builder, values, (mean, variance, *counts) = gradients.builder, gradients.values, node.args
    apply = builder.apply
    share = _per_value(builder, *(values[c] for c in counts)) if counts else apply("inverse_pool")
    gradient = apply("mul", apply("pooled_sum", gradient), share)
    if node.op == "pooled_variance":
        gradients.add(variance, gradient, Span.ROW)
        pooled = gradients.nodes.index(node._replace(op="pooled_mean"))
        excess = apply("sub", values[mean], values[pooled])
        gradient = apply("mul", excess, apply("add", gradient, gradient))
    gradients.add(mean, gradient, Span.ROW)


# Each adds the terms that a node's gradient gives to its arguments'. Other nodes are element-wise.
_DERIVATIVES: dict[str, Callable[[_Gradients, Node, int], None]] = {
    "narrow": _through_narrow,
    "max": _through_larger,
    "min": _through_larger,
    "part": _through_part,
    "whole": _through_whole,
    "row_sum": _through_sum,
    "row_max": _through_max,
    "mean": _through_moment,
    "variance": _through_moment,
    "pooled_mean": _through_pool,
    "pooled_variance": _through_pool,
}


def _per_value(builder: Builder, total: int, count: int) -> int:
    return builder.apply("div", total, builder.apply("max", count, builder.constant(1)))


@functools.lru_cache(maxsize=1024)
def _local_rule(node: Node, are_bool: tuple[bool, ...], which: tuple[int, ...]) -> Program:
    """Returns JAX's derivative of an element-wise node, with respect to the arguments `which`."""

    def pull_back(*args_and_gradient: Any) -> Any:
        *args, gradient = args_and_gradient

        def function(*moved: Any) -> Any:
            changed = dict(zip(which, moved, strict=True))
            return evaluate.apply(node, *(changed.get(i, arg) for i, arg in enumerate(args)))

        return jax.vjp(function, *(args[i] for i in which))[1](gradient)

    return from_jaxpr.trace(pull_back, [*are_bool, False])
