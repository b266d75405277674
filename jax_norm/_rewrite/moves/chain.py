"""A chain: equations that only move the elements of one of a region's arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Var

from jax_norm._primitive import sharding
from jax_norm._region import from_jaxpr
from jax_norm._region.moves import Move
from jax_norm._rewrite import steps
from jax_norm._rewrite.annotations import AnnotatedGraph


class Chain(NamedTuple):
    """A move, and what it stands for.

    Attributes:
      parts: The variable of each of the move's parts.
      eqns: The equations between those and the whole.
      added: New equations. Before a region they make parts, and after one they read parts.
    """

    move: Move
    parts: list[Any]
    eqns: list[JaxprEqn]
    added: list[JaxprEqn]

    @classmethod
    def of(cls, var: Any) -> "Chain":
        """Returns the chain with no steps."""
        return cls(Move(steps.shape(var)), [var], [], [])

    @classmethod
    def through(cls, eqn: JaxprEqn, move: Move, chains: Sequence["Chain"]) -> "Chain":
        """Returns the chain that joins those by the equation."""
        return cls(
            move,
            [var for chain in chains for var in chain.parts],
            [eqn, *(other for chain in chains for other in chain.eqns)],
            [new for chain in chains for new in chain.added],
        )


def is_on_one_device(var: Any) -> bool:
    """Returns whether its sizes are known, and its type shows no mesh that could split them."""
    return not steps.is_unsized(var) and sharding.count_devices(var.aval) == 1


def may_pass(graph: AnnotatedGraph, norm: JaxprEqn, eqn: JaxprEqn, var: Any) -> bool:
    """Returns whether a chain may have the equation, where `var` would then no longer exist."""
    arrays = [v for v in (*eqn.invars, *eqn.outvars) if getattr(v.aval, "shape", ())]
    is_plain = all(isinstance(v, Var) and is_on_one_device(v) for v in arrays)
    return is_plain and not graph.is_annotated(var) and from_jaxpr.have_one_context(eqn, norm)
