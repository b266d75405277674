"""Rewrites a batch, group or instance norm's program in terms of single channels.

At first its `mean`, `variance` and `count` are those of the whole norm. A slab kernel instead
reduces each channel on its own, and then pools the channels that share statistics.
"""

import functools
from typing import NamedTuple

import numpy as np

from jax_norm._region import linear
from jax_norm._region.program import Builder, Program, Span, needed_for


class _Peeled(NamedTuple):
    """`value * scale + shift`, where the last two are the same at all of a channel's positions."""

    value: int
    scale: int | None = None
    shift: int | None = None


@functools.lru_cache(maxsize=1024)
def by_channel(
    program: Program, per_channel: frozenset[str], is_pooled: bool, dtype: np.dtype
) -> Program:
    """Returns the new program.

    Args:
      per_channel: The operands that are the same at all of a channel's positions.
      is_pooled: Whether several channels, samples or devices share statistics.
      dtype: That of the norm's input.
    """
    builder, new = Builder(), list[int]()
    statistics: dict[str, int] = {}
    means = program.having("mean")
    for node in program.nodes:
        args = [new[arg] for arg in node.args]
        if node.op == "operand":
            span = Span.ROW if node.param in per_channel else Span.ELEMENT
            new.append(builder.add(node._replace(span=span)))
        elif node.op in ("count", "mean", "variance"):
            statistics = statistics or _statistics(
                builder, *args[:2], is_pooled=is_pooled, dtype=dtype
            )
            new.append(statistics[node.op])
        elif node.op == "center" and node.args[1] in means:
            new.append(statistics["center"])
        else:
            new.append(builder.copy(node, args))
    return linear.fold(builder.finish({name: new[number] for name, number in program.results}))


def _statistics(
    builder: Builder, total: int, mask: int | None = None, *, is_pooled: bool, dtype: np.dtype
) -> dict[str, int]:
    """The norm's mean, variance, any count, and its input minus the mean, by their ops."""
    apply = builder.apply
    # A channel whose mask selects nothing has the mean 0, whatever its shift is.
    value, scale, shift = _peel(builder, total) if mask is None else _Peeled(total)
    sources = (builder.nodes[number] for number in needed_for(builder.nodes, [value]))
    if sum(n.op == "operand" and n.span > Span.ROW for n in sources) > 1 and dtype != np.float32:
        value = apply(
            "narrow", value, param=dtype.name
        )  # Backward may then keep it in their place.

    counts = [] if mask is None else [apply("count", value, mask)]
    args = [value] if mask is None else [value, mask, *counts]
    mean, variance = apply("mean", *args), apply("variance", *args)
    centered = apply("center", value, mean)
    if scale is not None:
        mean, centered = apply("mul", mean, scale), apply("mul", centered, scale)
        variance = apply("mul", variance, apply("square", scale))
    if shift is not None:
        mean = apply("add", mean, shift)
    if is_pooled:
        counts += [apply("pooled_count", mean, variance, count) for count in counts]
        args = [mean, variance, *counts]
        mean, variance = apply("pooled_mean", *args), apply("pooled_variance", *args)
        centered = apply("add", centered, apply("sub", args[0], mean))
    elif shift is not None:  # It cancels, unless it is not finite.
        centered = apply("add", centered, apply("sub", shift, shift))
    return {"mean": mean, "variance": variance, "center": centered} | dict(
        zip(["count"], counts[-1:], strict=False)
    )


def _peel(builder: Builder, number: int) -> _Peeled:
    """Such a scale and shift act on the statistics alone, and cost nothing for each element."""
    node, apply = builder.nodes[number], builder.apply
    if node.op == "widen":
        return _peel(builder, node.args[0])
    if node.op not in ("add", "sub", "mul"):
        return _Peeled(number)
    inner, other = node.args
    if node.op != "sub" and builder.nodes[inner].span <= Span.ROW:
        inner, other = other, inner
    if builder.nodes[other].span > Span.ROW:
        return _Peeled(number)

    value, scale, shift = _peel(builder, inner)
    if node.op == "mul":
        scale = other if scale is None else apply("mul", scale, other)
        return _Peeled(value, scale, None if shift is None else apply("mul", shift, other))
    other = apply("neg", other) if node.op == "sub" else other
    return _Peeled(value, scale, other if shift is None else apply("add", shift, other))
