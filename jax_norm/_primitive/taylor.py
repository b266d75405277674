"""Gives a primitive its rule for `jax.experimental.jet`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.extend.core
from jax.experimental import jet
from jax.interpreters import partial_eval as pe

_CALLS = ("jit", "custom_jvp_call")


def define_as(primitive: jax.extend.core.Primitive, function: Callable[..., Any]) -> None:
    """Makes its Taylor series that of `function`, which takes the same operands and parameters."""

    def rule(primals: Sequence[Any], series: Sequence[Any], **params: Any) -> Any:
        closed = jax.make_jaxpr(functools.partial(function, **params))(*primals)
        closed = jax.make_jaxpr(functools.partial(_inline, closed))(*primals)
        # What leads only to unused results, such as a mask of bits, may have no rule.
        jaxpr, _ = pe.dce_jaxpr(closed.jaxpr, True, instantiate=True)
        run = functools.partial(jax.core.eval_jaxpr, jaxpr, closed.consts)
        results, terms = jet.jet2(run, primals, series)
        return (results, terms) if primitive.multiple_results else (results[0], terms[0])

    cast(dict[jax.extend.core.Primitive, Callable[..., Any]], jet.jet_rules)[primitive] = rule


def _inline(closed: Any, *args: Any) -> list[Any]:
    """Evaluates a jaxpr with the bodies of its calls in their place: jet fails on `custom_jvp`."""
    jaxpr = closed.jaxpr
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*closed.consts, *args), strict=True))

    def read(var: Any) -> Any:
        return var.val if isinstance(var, jax.extend.core.Literal) else values[var]

    for eqn in jaxpr.eqns:
        inputs = map(read, eqn.invars)
        if eqn.primitive.name in _CALLS:
            results = _inline(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], *inputs)
        else:
            results = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
            results = results if eqn.primitive.multiple_results else [results]
        values.update(zip(eqn.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]
