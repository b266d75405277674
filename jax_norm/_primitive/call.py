"""The parameter of the primitive, and the primitive's value in plain JAX."""

import dataclasses
from collections.abc import Callable

import jax

from jax_norm._backends.in_jax import run_task
from jax_norm._backends.task import Task
from jax_norm._region.arrays import Arrays, Names


@dataclasses.dataclass(frozen=True)
class Call:
    """One use of a task. Arrays go by name, so that any may be absent. The first has x's shape.

    Attributes:
      linear: The operands that are gradients. An absent one counts as zero.
      transposed: Whether it maps gradients of the task's results to those of its linear operands.
        Forward-mode differentiation is made of such calls. They have no kernel, but reverse mode
        transposes them back into calls that do.
      is_arranged: Whether it comes from its back end's `arrange`.
    """

    task: Task
    operands: Names
    results: Names
    demands_kernel: bool
    linear: Names = ()
    transposed: bool = False
    is_arranged: bool = False

    def __repr__(self) -> str:
        """Returns a summary for jaxprs, without the program."""
        direction = "backward" if self.task.is_backward else "forward"
        name = f"{type(self.task.backend).__name__} {direction}{' transposed' * self.transposed}"
        return f"Call({name}: {' '.join(self.operands)} -> {' '.join(self.results)})"


# Binds the primitive. It sets the call's `operands` itself.
Bind = Callable[[Call, Arrays], Arrays]


def run_in_jax(call: Call, *arrays: jax.Array, is_small: bool = False) -> list[jax.Array]:
    """Returns the call's results. `is_small` says that XLA's launches cost more than its work."""
    task, operands = call.task, dict(zip(call.operands, arrays, strict=True))
    if not call.transposed:
        return [*run_task(task, operands, call.results, is_small).values()]

    gradients = {name: operands.pop(name) for name in call.linear}
    types = {name: task.type_of(name).aval(jax.typeof(arrays[0])) for name in call.results}
    transposed = jax.linear_transpose(
        lambda linear: run_task(task, operands | linear, call.linear), types
    )
    (results,) = transposed(gradients)
    return [results[name] for name in call.results]
