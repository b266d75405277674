"""Follows an operand back through the moves that made it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jax_norm._region.moves import Move
from jax_norm._rewrite.annotations import AnnotatedGraph
from jax_norm._rewrite.moves.chain import Chain, may_pass
from jax_norm._rewrite.moves.pads import edges_of_zeros, joined_with_zeros
from jax_norm._rewrite.steps import is_reshape, shape


class _Below(NamedTuple):
    """What lies between a variable and the region.

    Attributes:
      is_private: Whether nothing but the region reads the variable, through those steps.
      has_slice: Whether one of them is a slice.
    """

    is_private: bool = True
    has_slice: bool = False


def chain_before(graph: AnnotatedGraph, norm: JaxprEqn, var: Any, depth: int) -> Chain:
    """Returns the chain that ends in the variable, with at most so many steps in a row."""

    def follow(var: Any, depth: int, below: _Below) -> Chain:
        eqn = graph.producer(var)
        if eqn is None or not depth or not may_pass(graph, norm, eqn, var):
            return Chain.of(var)
        name = "reshape" if is_reshape(graph, eqn) else eqn.primitive.name
        below = below._replace(is_private=below.is_private and graph.has_one_use(var))
        if below.is_private and edges_of_zeros(eqn):
            return joined_with_zeros(eqn, follow(eqn.invars[0], depth - 1, below))
        # XLA would write a shared value anyway, unless it is a transpose that only gets sliced, or
        # a concatenation that it fuses into matrix products.
        is_free = name == "reshape" or (name == "transpose" and below.has_slice)
        is_free |= name == "concatenate" and _others_are_products(graph, var)
        if name not in _STEPS or not (below.is_private or is_free) or _is_strided(eqn):
            return Chain.of(var)
        if name == "transpose" and _swaps_a_product(graph, eqn):
            return Chain.of(var)
        if name in SLICES:  # The array that it cuts has other parts, which others may read.
            below = _Below(is_private=False, has_slice=True)
        sources = [follow(source, depth - 1, below) for source in eqn.invars]
        move = _STEPS[name](eqn, eqn.outvars.index(var), [source.move for source in sources])
        return Chain.through(eqn, move, sources)

    return follow(var, depth, _Below())


def _is_strided(eqn: JaxprEqn) -> bool:
    return any(stride != 1 for stride in eqn.params.get("strides") or ())


def _others_are_products(graph: AnnotatedGraph, var: Any) -> bool:
    others = [user for user in graph.users(var) if user.primitive.name != "dot_general"]
    return len(others) == 1 and not graph.is_used_outside(var, graph.users(var))


def _swaps_a_product(graph: AnnotatedGraph, transpose: JaxprEqn) -> bool:
    """Returns whether it only swaps a product's rows with its columns, which XLA does for free."""
    product = graph.producer(transpose.invars[0])
    if product is None or product.primitive.name != "dot_general":
        return False
    (contracted, _), (batch, _) = product.params["dimension_numbers"]
    axes, columns = (
        range(len(shape(product.outvars[0]))),
        len(shape(product.invars[0])) - len(contracted),
    )
    swapped = [*axes[: len(batch)], *axes[columns:], *axes[len(batch) : columns]]
    return [*transpose.params["permutation"]] == swapped


def _piece(eqn: JaxprEqn, source: Move, start: int, size: int) -> Move:
    """Returns those elements along the equation's axis."""
    axis, rank = eqn.params["axis"], len(source.shape)
    sizes = (*source.shape[:axis], size, *source.shape[axis + 1 :])
    return source.sliced([start * (i == axis) for i in range(rank)], sizes)


def _of_split(eqn: JaxprEqn, index: int, sources: list[Move]) -> Move:
    sizes = eqn.params["sizes"]
    return _piece(eqn, sources[0], sum(sizes[:index]), int(sizes[index]))


SLICES = ("slice", "split", "unstack")

# Each takes an equation, the number of one of its results, and the moves of its inputs.
_STEPS: dict[str, Callable[[JaxprEqn, int, list[Move]], Move]] = {
    "reshape": lambda eqn, _, moves: moves[0].reshaped(shape(eqn.outvars[0])),
    "transpose": lambda eqn, _, moves: moves[0].transposed(eqn.params["permutation"]),
    "slice": lambda eqn, _, moves: moves[0].sliced(
        eqn.params["start_indices"], shape(eqn.outvars[0])
    ),
    "split": _of_split,
    "unstack": lambda eqn, i, moves: _piece(eqn, moves[0], i, 1).reshaped(shape(eqn.outvars[i])),
    "concatenate": lambda eqn, _, moves: Move.joined(moves, eqn.params["dimension"]),
    "stack": lambda eqn, _, moves: Move.stacked(moves, eqn.params["axis"]),
}
