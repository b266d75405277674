"""Looks at the regions in a function's jaxpr."""

import jax

from jax_norm._backends.choose import assign
from jax_norm._primitive import marker
from jax_norm._rewrite.graph import all_eqns


def is_generated(function, *args):
    """Whether any marker or kernel call in the function has a generated back end."""
    for eqn in all_eqns(jax.make_jaxpr(function)(*args).jaxpr):
        if (region := marker.region_of(eqn)) and not region.reason:
            if assign(region, tuple(var.aval.dtype for var in eqn.invars)).backend.is_generated:
                return True
        elif "call" in eqn.params and eqn.params["call"].task.backend.is_generated:
            return True
    return False
