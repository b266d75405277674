"""The one primitive, which runs any task of any back end.

It composes with jit, vmap, and differentiation in both modes and to any order.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jax_norm._primitive import debugging, lowering, taylor, upcoming
from jax_norm._primitive.call import Call, run_in_jax, run_on_wholes
from jax_norm._region import varying
from jax_norm._region.arrays import Arrays


def bind(call: Call, arrays: Arrays) -> Arrays:
    """Returns the call's results for these operands."""
    call = dataclasses.replace(call, operands=tuple(arrays))
    results = primitive.bind(*varying.unify(arrays).values(), call=call)
    return dict(zip(call.results, results, strict=True))


def drop_unused(
    param: str, note: Callable[[Any, Any], None], used: Sequence[bool], *rest: Any
) -> tuple[list[bool], Any]:
    """Removes dead code from an equation whose one parameter, `param`, lists its `results`.

    `note` is told of each call that stays, and of its operands' types. See `upcoming`.
    """
    eqn = rest[-1]  # From jax 0.12 on, another argument comes before it.
    if not any(used):
        return [False] * len(eqn.invars), None
    call = eqn.params[param]
    kept = [i for i, is_used in enumerate(used) if is_used]
    call = dataclasses.replace(call, results=tuple(call.results[i] for i in kept))
    eqn = eqn.replace(outvars=[eqn.outvars[i] for i in kept], params={param: call})
    note(call, tuple(var.aval for var in eqn.invars))
    return [True] * len(eqn.invars), eqn


def jvp_of_moving(
    function: Callable[..., Any], arrays: Sequence[jax.Array], tangents: Sequence[Any]
) -> Any:
    """Returns `jax.jvp` with respect to only the arrays whose tangent is not a symbolic zero."""
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def run(moved: dict[int, jax.Array]) -> Any:
        return function(*(moved.get(i, array) for i, array in enumerate(arrays)))

    return jax.jvp(run, ({i: arrays[i] for i in moving},), (moving,))


def _drop_unused(used: Sequence[bool], *rest: Any) -> tuple[list[bool], Any]:
    """Leaves an arranged call whole: its kernel writes every result, and every part of each."""
    if any(used) and rest[-1].params["call"].is_arranged:
        return [True] * len(rest[-1].invars), rest[-1]
    return drop_unused("call", _queue_for_compilation, used, *rest)


def _queue_for_compilation(call: Call, types: tuple[ShapedArray, ...]) -> None:
    if call.task.backend.is_generated:
        upcoming.note(lowering.start_compiling, call, types)


def _evaluate(*arrays: jax.Array, call: Call) -> list[jax.Array]:
    run = functools.partial(_jitted, *arrays, call=call)
    with jax.disable_jit(False):
        return debugging.checked(run, call.task.title, call.results, arrays[0].shape)


def _result_types(*types: ShapedArray, call: Call) -> list[ShapedArray]:
    # This is checked for each call, not once for the norm, because vmap makes calls larger.
    if call.demands_kernel and (limit := lowering.exceeded_limit(call, types)):
        raise ValueError(f"implementation='cuda' has no kernel for {limit}")
    return call.result_types(types)


def _batch(
    axis: Any, arrays: Sequence[jax.Array], dims: Sequence[int | None], *, call: Call
) -> tuple[list[jax.Array], list[int | None]]:
    """Gives every array a first axis. Of those that are not mapped, it copies only x and bits."""
    if all(dim is None for dim in dims):
        return primitive.bind(*arrays, call=call), [None] * len(call.results)
    if call.task.moves:
        run = functools.partial(run_on_wholes, bind, call)
        return jax.vmap(run, tuple(dims))(*arrays), [0] * len(call.results)
    operands, varying_names = {}, {*call.results}
    for name, array, dim in zip(call.operands, arrays, dims, strict=True):
        if dim is None and name != call.operands[0] and not call.task.packing_of(name):
            operands[name] = array[None]
        else:
            operands[name] = batching.bdim_at_front(array, dim, axis.size, axis.explicit_mesh_axis)
            varying_names.add(name)
    results = bind(dataclasses.replace(call, task=call.task.with_axis(varying_names)), operands)
    return [*results.values()], [0] * len(results)


def _jvp(
    arrays: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call
) -> tuple[list[jax.Array], list[Any]]:
    """Differentiates the plain JAX. Only higher derivatives come here: see gradient.py."""
    results, slopes = jvp_of_moving(functools.partial(run_in_jax, call), arrays, tangents)
    return results, [
        slope
        if jnp.issubdtype(result.dtype, jnp.floating)
        else ad.Zero(jax.typeof(result).to_tangent_aval())
        for result, slope in zip(results, slopes, strict=True)
    ]


def _transpose(cotangents: Sequence[Any], *arrays: Any, call: Call) -> list[Any]:
    operands = dict(zip(call.operands, arrays, strict=True))
    wanted = tuple(name for name in call.linear if ad.is_undefined_primal(operands[name]))
    fixed = {name: array for name, array in operands.items() if name not in call.linear}
    given = {
        name: cotangent
        for name, cotangent in zip(call.results, cotangents, strict=True)
        if not isinstance(cotangent, ad.Zero)
    }
    if not given:
        return [None] * len(arrays)
    flipped = dataclasses.replace(
        call, results=wanted, linear=tuple(given), transposed=not call.transposed
    )
    results = bind(flipped, fixed | given)
    return [results.get(name) for name in call.operands]


primitive = jax.extend.core.Primitive("jax_norm_kernel")
primitive.multiple_results = True
_jitted = jax.jit(primitive.bind, static_argnames="call")
primitive.def_impl(_evaluate)
primitive.def_abstract_eval(_result_types)
batching.fancy_primitive_batchers[primitive] = _batch
ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose
taylor.define_as(primitive, lambda *arrays, call: run_in_jax(call, *arrays))
pe.dce_rules[primitive] = _drop_unused
mlir.register_lowering(primitive, functools.partial(lowering.lower, bind, False))
mlir.register_lowering(primitive, functools.partial(lowering.lower, bind, True), platform="cuda")
