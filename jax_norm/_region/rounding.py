"""Decides which of the roundings in the user's code a region keeps.

Code in bfloat16 or float16 rounds after every step. Its region computes in float32, and skips those
roundings unless one can decide something. So `from_jaxpr` marks each with a `may_round` node, and
`settle` keeps the marks on all that leads to:

- a cast, or a primitive whose `Edge` is a jump: a comparison, `floor`, `log` and their kin;
- a kink, such as a maximum, where the user's data can tie. After a norm, ties arise only by chance
  and change only a slope. There a kink counts only in float16, where it may guard an overflow.
"""

import functools
from collections.abc import Sequence

from jax_norm._region.elementwise import TABLE, Edge
from jax_norm._region.program import (
    Builder,
    Custom,
    Node,
    Program,
    needed_for,
    value_of,
)
from jax_norm._region.reductions import REDUCTIONS

_OF_SIGNS = ("sign", "abs")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "max", "min")


@functools.lru_cache(maxsize=1024)
def settle(
    nodes: tuple[Node, ...], users_nodes: frozenset[int]
) -> tuple[tuple[Node, ...], tuple[int, ...]]:
    """Returns the same nodes with each mark kept or dropped, and their new numbers.

    Args:
      users_nodes: Those that come from the user's code. A norm's own nodes decide nothing.
    """
    after_a_norm: set[int] = set()
    deciding: list[int] = []
    for number, node in enumerate(nodes):
        if node.op in REDUCTIONS or node.op == "center" or after_a_norm.intersection(node.args):
            after_a_norm.add(number)
        edge = _edge_of(node) if number in users_nodes else Edge.NONE
        if edge == Edge.KINK and node.coarse and number in after_a_norm:
            continue
        if edge != Edge.NONE:
            deciding += _deciding_arguments(nodes, node)

    exact = needed_for(nodes, deciding)
    builder, new = Builder(), list[int]()
    for number, node in enumerate(nodes):
        args = [new[arg] for arg in node.args]
        if node.op != "may_round":
            # An approximation could fall on the other side of a rounding.
            new.append(
                builder.copy(node._replace(coarse=node.coarse and number not in exact), args)
            )
        elif number in exact:
            new.append(builder.apply("narrow", *args, param=node.param))
        else:
            new.append(args[0])
    return tuple(builder.nodes), tuple(new)


def settled(program: Program, decides: bool = True) -> Program:
    """Returns a program of the user's nodes without its marks. Unless it `decides`, all go."""
    nodes, new = settle(program.nodes, frozenset(range(len(program.nodes)) if decides else ()))
    return Program(nodes, ()).with_results({name: new[number] for name, number in program.results})


def _edge_of(node: Node) -> Edge:
    if isinstance(node.param, Custom):
        programs = node.param.value, node.param.rule
        value, rule = (max(map(_edge_of, p.nodes)) if p else Edge.NONE for p in programs)
        return max(value, min(rule, Edge.KINK))
    if node.op in ("narrow", "widen"):
        return Edge.JUMP
    return TABLE[node.op].edge if node.op in TABLE else Edge.NONE


def _deciding_arguments(nodes: Sequence[Node], node: Node) -> list[int]:
    """Returns the node's arguments. If only their signs matter, it skips a rounding to bfloat16.

    That has float32's range, so it changes no sign.
    """
    args = [nodes[arg] for arg in node.args]
    if node.op == "log1p" and _is_exponential(nodes, args[0]):  # It is far from the edge at -1.
        return []
    has_zero = any(arg.op == "constant" and value_of(arg) == 0 for arg in args)
    is_of_signs = node.op in _OF_SIGNS or (node.op in _COMPARISONS and has_zero)
    return [
        arg.args[0] if is_of_signs and (arg.op, arg.param) == ("may_round", "bfloat16") else number
        for number, arg in zip(node.args, args, strict=True)
    ]


def _is_exponential(nodes: Sequence[Node], node: Node) -> bool:
    return (nodes[node.args[0]] if node.op == "may_round" else node).op == "exp"


def marked(builder: Builder, number: int, dtype: str) -> int:
    """Returns a node that its author computed in that dtype, with a mark if that is narrow."""
    is_narrow = dtype in ("bfloat16", "float16")
    return builder.apply("may_round", number, param=dtype) if is_narrow else number
