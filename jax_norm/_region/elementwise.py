"""The element-wise primitives that a region can hold. To add one, add its row to `TABLE`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import lax


class Elementwise(NamedTuple):
    """One primitive, in JAX and in CUDA.

    Attributes:
      function: Computes it in JAX, which also gives its derivative.
      code: A CUDA expression in the arguments {0}, {1}, ... and {param}. Functions that CUDA lacks
        are in src/device/parts/elementwise.cuh.
      coarse_code: A faster expression that is exact enough for bfloat16.
      param: The equation's parameter that matters, an integer, which `function` takes last.
    """

    function: Callable[..., Any]
    code: str
    coarse_code: str | None = None
    param: str | None = None


def _round(x: Any, method: int) -> Any:
    return lax.round(x, lax.RoundingMethod(method))


def _with_gaussian_slope(function: Callable[..., Any], sign: int) -> Callable[..., Any]:
    """From jax 0.12 on, the derivative of erf works on a float's bits, which a region cannot."""
    own, factor = jax.custom_jvp(lambda x: function(x)), sign * 2 / math.sqrt(math.pi)
    own.defjvps(lambda tangent, _, x: factor * (tangent * lax.exp(-lax.square(x))))
    return own


TABLE = {
    "add": Elementwise(lax.add, "{0} + {1}"),
    "sub": Elementwise(lax.sub, "{0} - {1}"),
    "center": Elementwise(lax.sub, "{0} - {1}"),  # A value minus its mean. See linear.py.
    "mul": Elementwise(lax.mul, "{0} * {1}"),
    "div": Elementwise(lax.div, "divide({0}, {1})", "{0} * reciprocal({1})"),
    "neg": Elementwise(lax.neg, "-{0}"),
    "abs": Elementwise(lax.abs, "fabsf({0})"),
    "sign": Elementwise(lax.sign, "sign({0})"),
    "max": Elementwise(lax.max, "maximum({0}, {1})"),
    "min": Elementwise(lax.min, "minimum({0}, {1})"),
    "clamp": Elementwise(lax.clamp, "minimum(maximum({0}, {1}), {2})"),
    "floor": Elementwise(lax.floor, "floorf({0})"),
    "ceil": Elementwise(lax.ceil, "ceilf({0})"),
    "round": Elementwise(_round, "{param} ? rintf({0}) : roundf({0})", param="rounding_method"),
    "square": Elementwise(lax.square, "{0} * {0}"),
    "one_minus_square": Elementwise(lambda x: (1 + x) * (1 - x), "(1.0f + {0}) * (1.0f - {0})"),
    "integer_pow": Elementwise(lax.integer_pow, "power<{param}>({0})", param="y"),
    "pow": Elementwise(lax.pow, "powf({0}, {1})"),
    "sqrt": Elementwise(lax.sqrt, "square_root({0})"),
    "rsqrt": Elementwise(lax.rsqrt, "rsqrtf({0})"),
    "cbrt": Elementwise(lax.cbrt, "cbrtf({0})"),
    "exp": Elementwise(lax.exp, "expf({0})", "coarse_exp({0})"),
    "exp2": Elementwise(lax.exp2, "exp2f({0})"),
    "expm1": Elementwise(lax.expm1, "expm1f({0})"),
    "log": Elementwise(lax.log, "logf({0})", "__logf({0})"),
    "log1p": Elementwise(lax.log1p, "log1pf({0})"),
    "logistic": Elementwise(lax.logistic, "sigmoid({0})"),
    "tanh": Elementwise(lax.tanh, "tanhf({0})", "coarse_tanh({0})"),
    "erf": Elementwise(_with_gaussian_slope(lax.erf, 1), "erff({0})"),
    "erfc": Elementwise(_with_gaussian_slope(lax.erfc, -1), "erfcf({0})"),
    "sin": Elementwise(lax.sin, "sinf({0})"),
    "cos": Elementwise(lax.cos, "cosf({0})"),
    "tan": Elementwise(lax.tan, "tanf({0})"),
    "asin": Elementwise(lax.asin, "asinf({0})"),
    "acos": Elementwise(lax.acos, "acosf({0})"),
    "atan": Elementwise(lax.atan, "atanf({0})"),
    "atan2": Elementwise(lax.atan2, "atan2f({0}, {1})"),
    "sinh": Elementwise(lax.sinh, "sinhf({0})"),
    "cosh": Elementwise(lax.cosh, "coshf({0})"),
    "asinh": Elementwise(lax.asinh, "asinhf({0})"),
    "acosh": Elementwise(lax.acosh, "acoshf({0})"),
    "atanh": Elementwise(lax.atanh, "atanhf({0})"),
    "eq": Elementwise(lax.eq, "{0} == {1}"),
    "ne": Elementwise(lax.ne, "{0} != {1}"),
    "lt": Elementwise(lax.lt, "{0} < {1}"),
    "le": Elementwise(lax.le, "{0} <= {1}"),
    "gt": Elementwise(lax.gt, "{0} > {1}"),
    "ge": Elementwise(lax.ge, "{0} >= {1}"),
    "is_finite": Elementwise(lax.is_finite, "isfinite({0})"),
    "and": Elementwise(lax.bitwise_and, "{0} && {1}"),
    "or": Elementwise(lax.bitwise_or, "{0} || {1}"),
    "xor": Elementwise(lax.bitwise_xor, "{0} != {1}"),
    "not": Elementwise(lax.bitwise_not, "!{0}"),
    "select_n": Elementwise(lax.select_n, "{0} ? {2} : {1}"),
    "stop_gradient": Elementwise(lax.stop_gradient, "{0}"),
}
