"""`lax.rsqrt`, with a derivative that stays finite for a tiny variance and epsilon.

JAX's own first forms the slope, which overflows below 1e-26, and only then meets a gradient of 0.
This is a primitive because `jax.experimental.jet` fails on a `custom_jvp`.
"""

import jax
import jax.extend.core
from jax.experimental import jet
from jax.interpreters import ad, batching, mlir

rsqrt_p = jax.extend.core.Primitive("jax_norm_rsqrt")
rsqrt_p.def_impl(jax.lax.rsqrt)
rsqrt_p.def_abstract_eval(lambda x: x)
ad.defjvp2(rsqrt_p, lambda tangent, y, x: tangent * y * y * (-0.5 * y))
batching.defvectorized(rsqrt_p)
mlir.register_lowering(rsqrt_p, mlir.lower_fun(jax.lax.rsqrt, multiple_results=False))
jet.def_comp(rsqrt_p, jax.lax.rsqrt)
