"""Recognises a pad with zeros, and writes one as a concatenation."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from jax_norm._region.arrays import Shape
from jax_norm._region.from_jaxpr import inner_jaxprs, inside_shard_map_of
from jax_norm._region.moves import Move
from jax_norm._rewrite import steps
from jax_norm._rewrite.inlined import instantiate
from jax_norm._rewrite.moves.chain import Chain

Edges = Sequence[Sequence[int]]  # For each axis: the elements before, after and between.


def edges_of_zeros(eqn: JaxprEqn) -> Edges | None:
    """Returns the edges of a pad that only adds zeros around an array. `jnp.pad` is one too."""
    pad = eqn
    if eqn.primitive.name == "jit" and len(eqn.invars) == 2:
        (jaxpr,) = inner_jaxprs(eqn)
        names = [inner.primitive.name for inner in jaxpr.eqns]
        if names[-1:] != ["pad"] or {*names[:-1]} - {"convert_element_type", "pvary"}:
            return None
        pad, made = jaxpr.eqns[-1], [jaxpr.invars[1], *(e.outvars[0] for e in jaxpr.eqns[:-1])]
        is_of_value = all(inner.invars[0] in made for inner in jaxpr.eqns[:-1])
        if not is_of_value or [*pad.invars] != [jaxpr.invars[0], made[-1]]:
            return None
        if [*jaxpr.outvars] != [*pad.outvars]:
            return None
    if pad.primitive.name != "pad" or not steps.is_constant(eqn.invars[1]):
        return None
    value, edges = steps.value_of_constant(eqn.invars[1]), pad.params["padding_config"]
    only_adds = all(min(before, after) >= 0 == between for before, after, between in edges)
    return edges if only_adds and value == 0 and not np.signbit(value.astype(float)) else None


def joined_with_zeros(pad: JaxprEqn, chain: Chain) -> Chain:
    """Returns the chain of the pad's result, given that of its input.

    The zeros at each edge become a part, so a kernel reads them as it reads any other.
    """
    for axis, (before, after, _) in enumerate(edges_of_zeros(pad) or ()):
        outer, inner = chain.move.shape[:axis], chain.move.shape[axis + 1 :]
        first = [_zeros(pad, (*outer, int(before), *inner))] if before else []
        last = [_zeros(pad, (*outer, int(after), *inner))] if after else []
        if first or last:
            chains = [*first, chain, *last]
            chain = Chain.through(pad, Move.joined([c.move for c in chains], axis), chains)
    return chain


def _zeros(pad: JaxprEqn, shape: Shape) -> Chain:
    """Returns the chain of a new array of zeros, with the type of the pad's input."""
    x = pad.invars[0]
    trace = jax.make_jaxpr(lambda like: jnp.zeros_like(like, shape=shape))
    jaxpr = inside_shard_map_of(x.aval, lambda: trace(x.aval).jaxpr)
    zeros = Var(jaxpr.outvars[0].aval)
    eqns = [eqn.replace(ctx=pad.ctx) for eqn in instantiate(jaxpr, [x], [zeros], pad)]
    return Chain.of(zeros)._replace(added=eqns)
