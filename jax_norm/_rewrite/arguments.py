"""An `activation` that is any element-wise function, which puts a norm's call under `fuse`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr

from jax_norm._norms import checks
from jax_norm._primitive import marker
from jax_norm._region.elementwise import TABLE
from jax_norm._region.from_jaxpr import inner_jaxprs
from jax_norm._rewrite.api import fuse
from jax_norm._rewrite.graph import variables

_Wrapped = TypeVar("_Wrapped", bound=Callable[..., Any])

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")

# The element-wise primitives that are not in the table. They end a region, and XLA runs them.
_OTHERS = frozenset(
    [
        "add_any",
        "bessel_i0e",
        "bessel_i1e",
        "bitcast_convert_type",
        "broadcast_in_dim",
        "clz",
        "complex",
        "conj",
        "convert_element_type",
        "copy",
        "digamma",
        "erf_inv",
        "igamma",
        "igammac",
        "imag",
        "lgamma",
        "name",
        "nextafter",
        "optimization_barrier",
        "polygamma",
        "population_count",
        "pvary",
        "real",
        "reduce_precision",
        "regularized_incomplete_beta",
        "rem",
        "reshard",
        "sharding_constraint",
        "shift_left",
        "shift_right_arithmetic",
        "shift_right_logical",
        "zeta",
    ]
)


def with_any_activation(norm: _Wrapped) -> _Wrapped:
    """Wraps a public norm, whose result is y or starts with y."""

    @functools.wraps(norm)
    def public(*args: Any, **kwargs: Any) -> Any:
        function = kwargs.get("activation")
        if not callable(function):
            return norm(*args, **kwargs)
        x = checks.float_array("x", args[0] if args else kwargs.get("x"))
        dtype = kwargs.get("dtype")
        dtype = x.dtype if dtype is None else checks.float_dtype("dtype", dtype)
        wide = checks.promote(x.dtype, dtype, jnp.float32)

        def activate(y: jax.Array) -> jax.Array:
            check(function, y)
            return function(y).astype(dtype)

        def run() -> Any:
            result = norm(*args, **kwargs | {"activation": None, "dtype": wide})
            if isinstance(result, tuple):
                return (jax.tree.map(activate, result[0]), *result[1:])
            return activate(result)

        return run() if marker.marking_for.value else fuse(run)()

    public.__module__ = "jax_norm"  # Pickle finds a function by this.
    return cast(_Wrapped, public)


def check(function: Callable[..., Any], y: jax.Array) -> None:
    expected = "activation must be an element-wise function of one array"
    try:
        closed, result = jax.make_jaxpr(function, return_shape=True)(y)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{expected}, and calling it on {jax.typeof(y)} failed: {error}"
        ) from error
    if getattr(result, "shape", None) != y.shape:
        raise ValueError(f"{expected}, but it turns {jax.typeof(y)} into {result}")
    if culprit := _first_not_elementwise(closed.jaxpr, [True]):
        raise ValueError(f"{expected}, but it uses {culprit}")


def _first_not_elementwise(jaxpr: Jaxpr, follows: list[bool]) -> str | None:
    """Names the first other primitive on the way from the inputs that `follows` marks, if any."""
    derived = {var for var, is_marked in zip(jaxpr.invars, follows, strict=True) if is_marked}
    for eqn in jaxpr.eqns:
        inputs = derived.intersection(variables(eqn))
        if not inputs:
            continue
        name = eqn.primitive.name
        if name in _CALLS:
            marks = [any(var is other for other in inputs) for var in eqn.invars]
            if culprit := _first_not_elementwise(inner_jaxprs(eqn)[0], marks):
                return culprit
        elif name not in TABLE and name not in _OTHERS:
            return name
        derived.update(eqn.outvars)
    return None
