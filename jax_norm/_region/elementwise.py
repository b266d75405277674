"""The element-wise primitives that a region can hold. To add one, add its row to `TABLE`."""

import enum
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import lax

from jax_norm._region.inverse_root import rsqrt_p


class Edge(enum.IntEnum):
    """What an argument's last bit can decide in a primitive. rounding.py explains the use."""

    NONE = 0
    KINK = 1  # The slope, as in a maximum.
    JUMP = 2  # The value, as in a comparison. Or whether there is one, as in a logarithm.


class Elementwise(NamedTuple):
    """One primitive, in JAX and in CUDA.

    Attributes:
      function: Computes it in JAX, which also gives its derivative.
      code: A CUDA expression in the arguments {0}, {1}, ... and {param}. Functions that CUDA lacks
        are in src/device/parts/elementwise.cuh.
      coarse_code: A faster expression that is exact enough for bfloat16.
      param: The equation's parameter that matters, an integer, which `function` takes last.
      is_exact: Whether the result needs no rounding in its arguments' dtype.
    """

    function: Callable[..., Any]
    code: str
    coarse_code: str | None = None
    param: str | None = None
    edge: Edge = Edge.NONE
    is_exact: bool = False


def _round(x: Any, method: int) -> Any:
    return lax.round(x, lax.RoundingMethod(method))


def _with_gaussian_slope(function: Callable[..., Any], sign: int) -> Callable[..., Any]:
    """Gives erf or erfc a plain derivative. From jax 0.12 on, JAX's works on a float's bits."""
    with_rule, factor = jax.custom_jvp(lambda x: function(x)), sign * 2 / math.sqrt(math.pi)
    with_rule.defjvps(lambda tangent, _, x: factor * (tangent * lax.exp(-lax.square(x))))
    return with_rule


_Bounded = functools.partial(Elementwise, edge=Edge.JUMP)  # Its domain has an edge.
_Jump = functools.partial(Elementwise, edge=Edge.JUMP, is_exact=True)
_Kink = functools.partial(Elementwise, edge=Edge.KINK, is_exact=True)
_Exact = functools.partial(Elementwise, is_exact=True)

TABLE = {
    "add": Elementwise(lax.add, "{0} + {1}"),
    "sub": Elementwise(lax.sub, "{0} - {1}"),
    "center": Elementwise(lax.sub, "{0} - {1}"),  # A value minus its mean. See linear.py.
    "mul": Elementwise(lax.mul, "{0} * {1}"),
    "div": Elementwise(lax.div, "divide({0}, {1})"),
    "neg": _Exact(lax.neg, "-{0}"),
    "abs": _Kink(lax.abs, "fabs({0})"),
    "sign": _Jump(lax.sign, "sign({0})"),
    "max": _Kink(lax.max, "maximum({0}, {1})"),
    "min": _Kink(lax.min, "minimum({0}, {1})"),
    "clamp": _Kink(lax.clamp, "minimum(maximum({0}, {1}), {2})"),
    "floor": _Jump(lax.floor, "floor({0})"),
    "ceil": _Jump(lax.ceil, "ceil({0})"),
    "round": _Jump(_round, "{param} ? rint({0}) : round({0})", param="rounding_method"),
    "square": Elementwise(lax.square, "{0} * {0}"),
    "one_minus_square": Elementwise(lambda x: (1 + x) * (1 - x), "(1.0f + {0}) * (1.0f - {0})"),
    "integer_pow": Elementwise(lax.integer_pow, "power<{param}>({0})", param="y"),
    "pow": _Bounded(lax.pow, "pow({0}, {1})"),
    "sqrt": _Bounded(lax.sqrt, "square_root({0})"),
    "rsqrt": _Bounded(rsqrt_p.bind, "rsqrt({0})"),
    "cbrt": Elementwise(lax.cbrt, "cbrt({0})"),
    "exp": Elementwise(lax.exp, "exp({0})", "coarse_exp({0})"),
    "exp2": Elementwise(lax.exp2, "exp2({0})"),
    "expm1": Elementwise(lax.expm1, "expm1({0})", "coarse_expm1({0})"),
    "log": _Bounded(lax.log, "log({0})", "__logf({0})"),
    "log1p": _Bounded(lax.log1p, "log1p({0})", "coarse_log1p({0})"),
    "logistic": Elementwise(lax.logistic, "sigmoid({0})"),
    "tanh": Elementwise(lax.tanh, "tanh({0})", "coarse_tanh({0})"),
    "erf": Elementwise(_with_gaussian_slope(lax.erf, 1), "erf({0})", "coarse_erf({0})"),
    "erfc": Elementwise(_with_gaussian_slope(lax.erfc, -1), "erfc({0})", "coarse_erfc({0})"),
    "sin": Elementwise(lax.sin, "sin({0})"),
    "cos": Elementwise(lax.cos, "cos({0})"),
    "tan": Elementwise(lax.tan, "tan({0})"),
    "asin": _Bounded(lax.asin, "asin({0})"),
    "acos": _Bounded(lax.acos, "acos({0})"),
    "atan": Elementwise(lax.atan, "atan({0})"),
    "atan2": Elementwise(lax.atan2, "atan2({0}, {1})"),
    "sinh": Elementwise(lax.sinh, "sinh({0})"),
    "cosh": Elementwise(lax.cosh, "cosh({0})"),
    "asinh": Elementwise(lax.asinh, "asinh({0})"),
    "acosh": _Bounded(lax.acosh, "acosh({0})"),
    "atanh": _Bounded(lax.atanh, "atanh({0})"),
    "eq": _Jump(lax.eq, "{0} == {1}"),
    "ne": _Jump(lax.ne, "{0} != {1}"),
    "lt": _Jump(lax.lt, "{0} < {1}"),
    "le": _Jump(lax.le, "{0} <= {1}"),
    "gt": _Jump(lax.gt, "{0} > {1}"),
    "ge": _Jump(lax.ge, "{0} >= {1}"),
    "is_finite": _Jump(lax.is_finite, "isfinite({0})"),
    "and": _Exact(lax.bitwise_and, "{0} && {1}"),
    "or": _Exact(lax.bitwise_or, "{0} || {1}"),
    "xor": _Exact(lax.bitwise_xor, "{0} != {1}"),
    "not": _Exact(lax.bitwise_not, "!{0}"),
    "select_n": _Exact(lax.select_n, "{0} ? {2} : {1}"),
    "stop_gradient": _Exact(lax.stop_gradient, "{0}"),
}
