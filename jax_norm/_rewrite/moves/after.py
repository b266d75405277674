"""Follows a result through the moves that alone read it."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Var

from jax_norm._region.moves import Move
from jax_norm._rewrite.annotations import AnnotatedGraph
from jax_norm._rewrite.graph import Graph
from jax_norm._rewrite.moves.chain import Chain, may_pass
from jax_norm._rewrite.moves.pads import edges_of_zeros
from jax_norm._rewrite.steps import is_reshape, shape

_CONVOLUTION = "conv_general_dilated"


def chain_after(graph: AnnotatedGraph, norm: JaxprEqn, var: Any, depth: int) -> Chain:
    """Returns the chain that starts with the variable, with at most so many steps in a row."""
    if not depth or not graph.has_one_use(var):
        return Chain.of(var)
    (eqn,) = graph.users(var)
    if eqn.invars[0] is not var or not may_pass(graph, norm, eqn, var):
        return Chain.of(var)
    if eqn.primitive.name == _CONVOLUTION:
        return _padding_of(eqn) or Chain.of(var)
    name = "pad" if edges_of_zeros(eqn) else eqn.primitive.name
    name = "reshape" if is_reshape(graph, eqn) else name
    if name not in _STEPS or _is_free_for_xla(graph, eqn):
        return Chain.of(var)
    results = [chain_after(graph, norm, result, depth - 1) for result in eqn.outvars]
    move = _STEPS[name](eqn, [result.move for result in results])
    return Chain.through(eqn, move, results) if move else Chain.of(var)


def _is_free_for_xla(graph: Graph, eqn: JaxprEqn) -> bool:
    """Returns whether what reads the equation's result can take that step itself.

    A product takes its operands' axes in any order, but needs a copy to bring its batch axes to the
    front. A window pads by itself, but cuDNN's only by the same amount at both ends.
    """
    result, edges = eqn.outvars[0], edges_of_zeros(eqn)
    for user in graph.users(result):
        name = user.primitive.name
        if name == "dot_general" and eqn.primitive.name == "transpose":
            if _takes_any_order(user, user.invars.index(result), eqn.params["permutation"]):
                return True
        elif edges and name == _CONVOLUTION:
            return all(before == after for before, after, _ in edges)
        elif edges and name.startswith("reduce_window"):
            return True
    return False


def _takes_any_order(product: JaxprEqn, operand: int, order: Sequence[int]) -> bool:
    """Returns whether a product could as well read its operand before that transpose."""
    contracted, batch = (axes[operand] for axes in product.params["dimension_numbers"])
    if order[-1] == len(order) - 1:
        return not batch or sorted(batch) != [*range(len(batch))]
    # It needs its batch axes first, and its contracted axes before or after all the others.
    kinds = ["b" if i in batch else "c" if i in contracted else "f" for i in np.argsort(order)]
    return re.fullmatch("b*(c*f*|f*c*)", "".join(kinds)) is not None


def _padding_of(convolution: JaxprEqn) -> Chain | None:
    """Returns the pad that XLA would add before a convolution whose padding differs at its ends.

    A strided one with SAME padding is such. The convolution keeps the part that is even.
    """
    params, (image, weights) = convolution.params, convolution.invars
    even = [min(pair) for pair in params["padding"]]
    if any(size < 0 for size in even) or any(step != 1 for step in params["lhs_dilation"]):
        return None
    start, sizes = [0] * len(shape(image)), [*shape(image)]
    axes = params["dimension_numbers"].lhs_spec[2:]
    for axis, (before, after), kept in zip(axes, params["padding"], even, strict=True):
        start[axis] = before - kept
        sizes[axis] += int(before + after - 2 * kept)
    if tuple(sizes) == shape(image):
        return None
    padded = Var(image.aval.update(shape=tuple(sizes)))
    reader = convolution.replace(
        invars=[padded, weights], params=params | {"padding": tuple((n, n) for n in even)}
    )
    return Chain(Move(shape(padded)).sliced(start, shape(image)), [padded], [convolution], [reader])


def _of_pad(eqn: JaxprEqn, results: list[Move]) -> Move | None:
    edges = edges_of_zeros(eqn)
    return results[0].sliced([edge[0] for edge in edges], shape(eqn.invars[0])) if edges else None


# Each takes an equation and the moves of its results, and gives that of its input.
_STEPS: dict[str, Callable[[JaxprEqn, list[Move]], Move | None]] = {
    "reshape": lambda eqn, moves: moves[0].reshaped(shape(eqn.invars[0])),
    "transpose": lambda eqn, moves: moves[0].transposed(np.argsort(eqn.params["permutation"])),
    "pad": _of_pad,
    "split": lambda eqn, moves: Move.joined(moves, eqn.params["axis"]),
    "unstack": lambda eqn, moves: Move.stacked(moves, eqn.params["axis"]),
}
