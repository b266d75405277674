"""One mechanism that turns any kernel into a JAX primitive, with all of its rules."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jax_norm._primitive import debugging, lowering, taylor, upcoming, varying
from jax_norm._primitive.kernel import Arrays, Call, Kernel, Names, Options, run_reference

_by_target: dict[str, "Primitive"] = {}


def _bind_target(target: str, arrays: Arrays, call: Call) -> Arrays:
    return _by_target[target]._bind(arrays, call)


def kernel_of(eqn: jax.extend.core.JaxprEqn) -> Kernel | None:
    """The kernel that an equation calls, if it calls one."""
    primitive = _by_target.get(eqn.primitive.name)
    return None if primitive is None else primitive._kernel


def drop_unused(
    param: str, foresee: Callable[[Any, Any], None], used: Sequence[bool], *rest: Any
) -> tuple[list[bool], Any]:
    """The dead-code rule of a primitive whose one parameter, `param`, lists its `results`.

    `foresee` is told of each call that stays, and of its operands' types. See `upcoming`.
    """
    eqn = rest[-1]  # From jax 0.12 on, another argument comes before it.
    if not any(used):
        return [False] * len(eqn.invars), None
    call = eqn.params[param]
    kept = [i for i, is_used in enumerate(used) if is_used]
    call = dataclasses.replace(call, results=tuple(call.results[i] for i in kept))
    eqn = eqn.replace(outvars=[eqn.outvars[i] for i in kept], params={param: call})
    foresee(call, tuple(var.aval for var in eqn.invars))
    return [True] * len(eqn.invars), eqn


def jvp_of_moving(
    function: Callable[..., Any], arrays: Sequence[jax.Array], tangents: Sequence[Any]
) -> Any:
    """`jax.jvp`, with respect to only those arrays whose tangent is not a symbolic zero."""
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def run(moved: dict[int, jax.Array]) -> Any:
        return function(*(moved.get(i, array) for i, array in enumerate(arrays)))

    return jax.jvp(run, ({i: arrays[i] for i in moving},), (moving,))


class Primitive:
    """A kernel that composes with jit, vmap, and differentiation in both modes and to any order."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        primitive = self._primitive = jax.extend.core.Primitive(kernel.target)
        primitive.multiple_results = True
        self._jitted = jax.jit(primitive.bind, static_argnames="call")
        primitive.def_impl(self._evaluate)
        primitive.def_abstract_eval(self._result_types)
        batching.fancy_primitive_batchers[primitive] = self._batch
        ad.primitive_jvps[primitive] = self._jvp
        ad.primitive_transposes[primitive] = self._transpose
        taylor.define_as(primitive, lambda *arrays, call: run_reference(kernel, call, *arrays))
        pe.dce_rules[primitive] = functools.partial(drop_unused, "call", self._foresee)
        for platform in (None, "cuda"):
            rule = functools.partial(lowering.lower, kernel, _bind_target, platform == "cuda")
            mlir.register_lowering(primitive, rule, platform=platform)
        _by_target[kernel.target] = self

    def __call__(
        self,
        operands: Mapping[str, jax.Array],
        results: Names,
        options: Options,
        demands_kernel: bool,
        gradients: Mapping[str, jax.Array] | None = None,
        first: str = "x",
    ) -> Arrays:
        """Returns `results` by name. `gradients` are the operands that it is linear in."""
        gradients = gradients or {}
        arrays = {first: operands[first], **operands, **gradients}
        return self._bind(arrays, Call((), results, options, demands_kernel, tuple(gradients)))

    def _bind(self, arrays: Arrays, call: Call) -> Arrays:
        call = dataclasses.replace(call, operands=tuple(arrays))
        results = self._primitive.bind(*varying.unify(arrays).values(), call=call)
        return dict(zip(call.results, results, strict=True))

    def _foresee(self, call: Call, types: tuple[ShapedArray, ...]) -> None:
        if self._kernel.generate:
            upcoming.note(lowering.start_compiling, self._kernel, call, types)

    def _evaluate(self, *arrays: jax.Array, call: Call) -> list[jax.Array]:
        run = functools.partial(self._jitted, *arrays, call=call)
        with jax.disable_jit(False):
            return debugging.checked(run, self._kernel.title, call.results, arrays[0].shape)

    def _result_types(self, x: ShapedArray, *_: ShapedArray, call: Call) -> list[ShapedArray]:
        # This is checked for each call, not once for the norm, because vmap makes calls larger.
        if call.demands_kernel and (obstacle := self._kernel.obstacle(x.shape, call.options)):
            raise ValueError(f"implementation='cuda' has no kernel for {obstacle}")
        return [self._kernel.type_of(name, x, call.options) for name in call.results]

    def _batch(
        self, axis: Any, arrays: Sequence[jax.Array], dims: Sequence[int | None], *, call: Call
    ) -> tuple[list[jax.Array], list[int | None]]:
        if all(dim is None for dim in dims):
            return self._primitive.bind(*arrays, call=call), [None] * len(call.results)
        operands = dict(zip(call.operands, zip(arrays, dims, strict=True), strict=True))

        if self._kernel.with_axis:
            return self._batch_by_broadcasting(axis, operands, call)

        x = [size for i, size in enumerate(arrays[0].shape) if i != dims[0]]

        def at_front(name: str) -> jax.Array:
            array, dim = operands[name]
            is_compact = name in self._kernel.compact
            if is_compact and dim is None and math.prod(array.shape[: len(x) - 3]) == 1:
                return array[None]
            array = batching.bdim_at_front(array, dim, axis.size, axis.explicit_mesh_axis)
            if is_compact:
                array = jnp.broadcast_to(array, (axis.size, *x[:-3], *array.shape[len(x) - 2 :]))
            return array

        shared = self._kernel.shared
        own = [*call.results, *(name for name, (_, dim) in operands.items() if dim is not None)]
        options: Any = call.options
        is_shared = shared and len(x) == 3 + options.shared_axes and not set(own) & set(shared)
        if not is_shared:
            results = self._bind({name: at_front(name) for name in operands}, call)
            return list(results.values()), [0] * len(results)

        # The new axis shares the parameters. Copying them could move more bytes than x has.
        mapped = {
            n: array[None] if n in shared else at_front(n) for n, (array, _) in operands.items()
        }
        options = dataclasses.replace(options, shared_axes=options.shared_axes + 1)
        results = self._bind(mapped, dataclasses.replace(call, options=options))
        return list(results.values()), [0] * len(results)

    def _batch_by_broadcasting(
        self, axis: Any, operands: dict[str, tuple[jax.Array, int | None]], call: Call
    ) -> tuple[list[jax.Array], list[int | None]]:
        assert self._kernel.with_axis
        mapped = {
            call.operands[0],
            *(name for name, (_, dim) in operands.items() if dim is not None),
        }
        arrays = {
            name: batching.bdim_at_front(array, dim, axis.size, axis.explicit_mesh_axis)
            if name in mapped
            else array[None]
            for name, (array, dim) in operands.items()
        }
        options = self._kernel.with_axis(call.options, mapped | {*call.results})
        results = self._bind(arrays, dataclasses.replace(call, options=options))
        return list(results.values()), [0] * len(results)

    def _jvp(
        self, arrays: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call
    ) -> tuple[list[jax.Array], list[Any]]:
        """Only higher derivatives come here. `gradient.with_gradient` gives the first."""
        reference = functools.partial(run_reference, self._kernel, call)
        results, slopes = jvp_of_moving(reference, arrays, tangents)
        return results, [
            slope
            if jnp.issubdtype(result.dtype, jnp.floating)
            else ad.Zero(jax.typeof(result).to_tangent_aval())
            for result, slope in zip(results, slopes, strict=True)
        ]

    def _transpose(self, cotangents: Sequence[Any], *arrays: Any, call: Call) -> list[Any]:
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
        if call.transposed:
            x = jax.typeof(arrays[0])
            for name in self._kernel.gradients:
                if name not in given:
                    given[name] = ad.zeros_like_aval(self._kernel.type_of(name, x, call.options))
        flipped = dataclasses.replace(
            call, results=wanted, linear=tuple(given), transposed=not call.transposed
        )
        results = self._bind(fixed | given, flipped)
        return [results.get(name) for name in call.operands]
