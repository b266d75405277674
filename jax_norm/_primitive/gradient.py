"""Gives a norm its backward pass, for reverse and forward mode alike."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.extend.core
from jax.custom_derivatives import SymbolicZero

from jax_norm._primitive import upcoming
from jax_norm._region.arrays import Arrays, Names


def with_gradient(
    forward: Callable[[Arrays, Names], tuple[Arrays, Arrays]],
    backward: Callable[[Arrays, Arrays, Names], Arrays],
    mapped_axes: Sequence[tuple[Hashable, int]] = (),
) -> Callable[[Arrays], Arrays]:
    """Makes a differentiable function of named arrays.

    `custom_vjp` alone refuses forward mode. So the JVP is defined as the transpose of the VJP,
    which reverse mode transposes back, leaving out whatever gradient is zero or unused.

    Args:
      forward: Maps inputs, and the names of those that need a gradient, to (outputs, what backward
        needs).
      backward: Maps that, the outputs' gradients and the same names to those inputs' gradients. It
        is linear in the outputs'.
      mapped_axes: The name and size of each vmap axis over which the two run collectives.
    """

    def primal(inputs: Arrays) -> Arrays:
        return forward(inputs, ())[0]

    def jvp(primals: tuple[Arrays], tangents: tuple[Arrays]) -> tuple[Arrays, Arrays]:
        (inputs,) = primals
        moving = {
            name: tangent
            for name, tangent in tangents[0].items()
            if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
        }
        wanted = tuple(moving)
        reversible = jax.custom_vjp(lambda moved, fixed: primal(moved | fixed))
        reversible.defvjp(
            lambda moved, fixed: forward(moved | fixed, wanted),
            lambda saved, gradients: (backward(saved, gradients, wanted), None),
        )
        fixed = {name: array for name, array in inputs.items() if name not in moving}
        outputs, pull_back = jax.vjp(
            lambda moved: reversible(moved, fixed), {name: inputs[name] for name in moving}
        )
        with upcoming.ignoring():  # This backward call still takes every output's gradient.
            (slopes,) = jax.linear_transpose(pull_back, outputs)((moving,))
        return outputs, slopes

    differentiable = jax.custom_jvp(primal)
    differentiable.defjvp(_with_axes(mapped_axes, jvp), symbolic_zeros=True)
    return differentiable


def _with_axes(
    axes: Sequence[tuple[Hashable, int]], rule: Callable[..., Any]
) -> Callable[..., Any]:
    """Binds axis names around a rule: JAX may trace it long after their vmap has returned."""

    def bound(*arguments: Any) -> Any:
        results = []
        with jax.extend.core.take_current_trace() as trace:

            def run() -> None:
                with jax.extend.core.set_current_trace(trace):
                    results.append(rule(*arguments))

            # The only public way to bind a name. Nothing is recorded in this jaxpr.
            jax.make_jaxpr(run, axis_env=axes)()
        return results[0]

    return bound if axes else rule
