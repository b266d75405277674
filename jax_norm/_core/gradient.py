"""Gives a norm its backward pass, for reverse and forward mode alike."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.extend.core
from jax.custom_derivatives import SymbolicZero

from jax_norm._core.kernel import Arrays


def with_gradient(
    forward: Callable[[Arrays], tuple[Arrays, Arrays]],
    backward: Callable[[Arrays, Arrays], Arrays],
    mapped_axes: Sequence[tuple[Hashable, int]] = (),
) -> Callable[[Arrays], Arrays]:
    """Makes a differentiable function of named arrays.

    `custom_vjp` alone refuses forward mode. So the JVP is defined as the transpose of the VJP,
    which reverse mode transposes back, leaving out whatever gradient is zero or unused.

    Args:
      forward: Maps inputs to (outputs, what backward needs).
      backward: Maps that, and the outputs' gradients, to the inputs'. It is linear in those.
      mapped_axes: The name and size of each vmap axis over which the two run collectives.
    """

    def primal(inputs: Arrays) -> Arrays:
        return forward(inputs)[0]

    reversible = jax.custom_vjp(primal)
    reversible.defvjp(forward, lambda saved, gradients: (backward(saved, gradients),))

    def jvp(primals: tuple[Arrays], tangents: tuple[Arrays]) -> tuple[Arrays, Arrays]:
        (inputs,) = primals
        moving = {name: t for name, t in tangents[0].items() if not isinstance(t, SymbolicZero)}
        outputs, pull_back = jax.vjp(
            lambda moved: reversible(inputs | moved), {name: inputs[name] for name in moving}
        )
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
