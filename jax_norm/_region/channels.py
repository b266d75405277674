"""Rewrites a batch, group or instance norm's program in terms of single channels.

At first its `mean`, `variance` and `count` are those of the whole norm. A slab kernel instead
reduces each channel on its own, and then pools the channels that share statistics.
"""

import functools

import numpy as np

from jax_norm._region.program import Builder, Program, Span, needed_for


@functools.lru_cache(maxsize=1024)
def by_channel(
    program: Program, per_channel: frozenset[str], is_pooled: bool, dtype: np.dtype
) -> Program:
    """Returns the program with statistics of single channels, and pools after them.

    Args:
      per_channel: The operands that are the same at all of a channel's positions.
      is_pooled: Whether several channels, samples or devices share statistics.
      dtype: That of the norm's input.
    """
    builder, new = Builder(), list[int]()
    statistics: dict[int, dict[str, int]] = {}  # By the node that a norm normalizes.
    means = program.nodes_with_op("mean")
    for node in program.nodes:
        args = [new[arg] for arg in node.args]
        if node.op == "operand":
            span = Span.ROW if node.param in per_channel else Span.ELEMENT
            new.append(builder.add(node._replace(span=span)))
        elif node.op in ("count", "mean", "variance"):
            if (total := node.args[0]) not in statistics:
                statistics[total] = _statistics(
                    builder, *args[:2], is_pooled=is_pooled, dtype=dtype
                )
            new.append(statistics[total][node.op])
        elif node.op == "center" and node.args[1] in means:
            new.append(statistics[node.args[0]]["center"])
        else:
            new.append(builder.copy(node, args))
    return builder.finish({name: new[number] for name, number in program.results})


def _statistics(
    builder: Builder, total: int, mask: int | None = None, *, is_pooled: bool, dtype: np.dtype
) -> dict[str, int]:
    """Returns the norm's mean, variance, any count, and its input minus the mean, by their ops."""
    apply = builder.apply
    # A channel whose mask selects nothing has the mean 0, whatever its shift is.
    value, shift = _without_shift(builder, total) if mask is None else (total, None)
    sources = (builder.nodes[number] for number in needed_for(builder.nodes, [value]))
    if sum(n.op == "operand" and n.span > Span.ROW for n in sources) > 1 and dtype.itemsize < 4:
        # Backward may then keep the value in the place of its sources.
        value = apply("narrow", value, param=dtype.name)

    counts = [] if mask is None else [apply("count", value, mask)]
    args = [value] if mask is None else [value, mask, *counts]
    mean, variance = apply("mean", *args), apply("variance", *args)
    origin = mean  # What the value is centered on.
    if shift is not None:
        mean = apply("add", mean, shift)
    if is_pooled:
        counts += [apply("pooled_count", mean, variance, count) for count in counts]
        args = [mean, variance, *counts]
        mean, variance = apply("pooled_mean", *args), apply("pooled_variance", *args)
        origin = mean if shift is None else apply("sub", mean, shift)
    elif shift is not None:  # It cancels, unless it is not finite.
        variance = apply("add", variance, apply("sub", shift, shift))
    centered = apply("center", value, origin)
    return {"mean": mean, "variance": variance, "center": centered} | dict(
        zip(["count"], counts[-1:], strict=False)
    )


def _without_shift(builder: Builder, number: int) -> tuple[int, int | None]:
    """Returns a node as a value, plus a shift that is the same at all of a channel's positions.

    Such a shift acts on the mean alone, and costs nothing for each element. A scale stays in the
    value, whose squares could otherwise overflow where the user's do not.
    """
    node, apply = builder.nodes[number], builder.apply
    if node.op == "widen":
        return _without_shift(builder, node.args[0])
    if node.op not in ("add", "sub"):
        return number, None
    inner, other = node.args
    if node.op == "add" and builder.nodes[inner].span <= Span.ROW:
        inner, other = other, inner
    if builder.nodes[other].span > Span.ROW:
        return number, None

    value, shift = _without_shift(builder, inner)
    other = apply("neg", other) if node.op == "sub" else other
    return value, other if shift is None else apply("add", shift, other)
