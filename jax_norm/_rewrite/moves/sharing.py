"""Lets the regions that read slices of one array write their gradients into one array too.

A marker *passes on* that array to the readers of its other slices. Backward then gets their
gradient, the *rest*, which is zero in the marker's own slice, and fills that slice in place.
"""

from jax.extend.core import JaxprEqn

from jax_norm._rewrite.graph import Graph
from jax_norm._rewrite.moves.before import SLICES
from jax_norm._rewrite.moves.chain import Chain


def other_readers(graph: Graph, chain: Chain) -> list[JaxprEqn]:
    """Returns the other equations that read the chain's part, if none reads the chain's slice."""
    cuts = [eqn for eqn in chain.eqns if eqn.primitive.name in SLICES]
    if len(chain.parts) > 1 or len(cuts) != 1:
        return []
    (cut,), shared = cuts, chain.eqns[chain.eqns.index(cuts[0]) + 1 :]
    others = [user for user in graph.users(cut.invars[0]) if user is not cut]
    if graph.is_used_outside(cut.invars[0], [cut, *others]):
        return []
    if not all(graph.has_one_use(eqn.invars[0]) for eqn in shared):
        return []
    if sum(graph.is_used_outside(var, ()) for var in cut.outvars) > 1:
        readers = [] if others else [cut]
    else:
        readers = others if all(_are_apart(cut, other) for other in others) else []
    return shared[-1:] if readers and shared else readers


def _are_apart(a: JaxprEqn, b: JaxprEqn) -> bool:
    if not a.primitive.name == b.primitive.name == "slice":
        return False
    edges = (eqn.params[key] for eqn in (a, b) for key in ("start_indices", "limit_indices"))
    return any(
        a_end <= b_start or b_end <= a_start
        for a_start, a_end, b_start, b_end in zip(*edges, strict=True)
    )
