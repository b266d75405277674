"""A warning that waits until the program is lowered, so that only a program for CUDA gives it."""

from typing import Any

import jax
import jax.extend.core
from jax.interpreters import ad, batching, mlir

from jax_norm._primitive import taylor
from jax_norm._runtime import extension


def warn_on_cuda(array: jax.Array, message: str) -> jax.Array:
    """Returns the array."""
    return _identity.bind(array, message=message)


def _warn(ctx: mlir.LoweringRuleContext, value: Any, *, message: str) -> list[Any]:
    extension.warn_once(extension.Unavailable(message))
    return [value]


def _evaluate(array: jax.Array, *, message: str) -> jax.Array:
    if extension.has_gpu():
        extension.warn_once(extension.Unavailable(message))
    return array


_identity = jax.extend.core.Primitive("jax_norm_warning")
_identity.def_impl(_evaluate)
_identity.def_abstract_eval(lambda aval, message: aval)
ad.defjvp(_identity, lambda tangent, array, message: tangent)
taylor.define_as(_identity, lambda array, message: array)
batching.defvectorized(_identity)
mlir.register_lowering(_identity, lambda ctx, value, message: [value])
mlir.register_lowering(_identity, _warn, platform="cuda")
