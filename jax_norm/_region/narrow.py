"""Rounds to a narrower dtype on the JAX path, in a way that XLA does not optimize away."""

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax.experimental import jet
from jax.interpreters import ad, batching, mlir


def round_to(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Rounds x to that dtype's precision, and keeps its own dtype."""
    if dtype.itemsize == 1:
        return x.astype(dtype).astype(x.dtype)
    return x if dtype.itemsize >= x.dtype.itemsize else round_p.bind(x, dtype=dtype)


def _round(x: jax.Array, *, dtype: np.dtype) -> jax.Array:
    if dtype == jnp.bfloat16:  # This takes fewer instructions, which matters to small calls.
        word = jax.lax.bitcast_convert_type(x.astype(dtype), jnp.uint16).astype(jnp.uint32) << 16
        return jax.lax.bitcast_convert_type(word, jnp.float32).astype(x.dtype)
    wide, narrow = jnp.finfo(x.dtype), jnp.finfo(dtype)
    rounded = jax.lax.reduce_precision(x, wide.nexp, narrow.nmant)
    # Below the normal range the spacing is constant, and adding a large number rounds to it.
    large = x.dtype.type(1.5 * float(narrow.smallest_subnormal) / float(wide.eps))
    subnormal = jax.lax.reduce_precision(x + large, wide.nexp - 1, wide.nmant) - large
    rounded = jnp.where(abs(x) < float(narrow.tiny), jnp.copysign(subnormal, x), rounded)
    return jnp.where(abs(rounded) > float(narrow.max), rounded * jnp.inf, rounded)


# A cast there and back that XLA does not remove. Gradients pass unrounded.
round_p = jax.extend.core.Primitive("jax_norm_round")
round_p.def_impl(_round)
round_p.def_abstract_eval(lambda x, dtype: x)
ad.defjvp(round_p, lambda tangent, x, dtype: tangent)
batching.defvectorized(round_p)
mlir.register_lowering(round_p, mlir.lower_fun(_round, multiple_results=False))
jet.deflinear(round_p)
