"""The parameter of the primitive, and the primitive's value in plain JAX."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from jax_norm._backends.in_jax import run_task
from jax_norm._backends.task import Task
from jax_norm._region.arrays import Arrays, Names, Shape
from jax_norm._region.moves import (
    gather_all,
    is_rest,
    owner_of_rest,
    part_name,
    scatter_all,
    whole_name,
    whole_names,
)


@dataclasses.dataclass(frozen=True)
class Call:
    """One use of a task. Arrays go by name, so that any may be absent. The first has x's shape.

    An array with a move is given as its parts. Its whole then has x's shape. A linear operand
    may be a result's *rest*, which has that result's move, and is added to its one part.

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

    def without_moves(self) -> "Call":
        """Returns the same call of the wholes, with no rests."""
        operands, results, linear = (
            whole_names(name for name in names if not is_rest(name))
            for names in (self.operands, self.results, self.linear)
        )
        task = dataclasses.replace(self.task, moves=())
        return dataclasses.replace(
            self, task=task, operands=operands, results=results, linear=linear
        )

    def whole_types(self, parts: Names, types: Sequence[ShapedArray]) -> dict[str, ShapedArray]:
        """Returns the types of the wholes, given those of their parts."""
        moves, pairs = dict(self.task.moves), zip(map(whole_name, parts), types, strict=True)
        return {n: _with_shape(t, moves[n].shape) if n in moves else t for n, t in pairs}

    def type_of_x(self, operands: Sequence[ShapedArray]) -> ShapedArray:
        """Returns the type of the first operand, as a whole."""
        return next(iter(self.whole_types(self.operands[:1], operands[:1]).values()))

    def result_types(self, operands: Sequence[ShapedArray]) -> list[ShapedArray]:
        moves, x = dict(self.task.moves), self.type_of_x(operands)
        shapes = {part_name(n, i): s for n, m in moves.items() for i, s in enumerate(m.parts)}
        types = (
            (name, self.task.type_of(owner_of_rest(whole_name(name))).aval(x))
            for name in self.results
        )
        return [_with_shape(t, shapes[name]) if name in shapes else t for name, t in types]


def _with_shape(array: ShapedArray, shape: Shape) -> ShapedArray:
    """Returns the type with another shape. No Explicit axis ever splits a moved array."""
    spec = array.sharding.spec.update(partitions=[None] * len(shape))
    return array.update(shape=shape, sharding=array.sharding.update(spec=spec))


# Binds the primitive. It sets the call's `operands` itself.
Bind = Callable[[Call, Arrays], Arrays]


def run_on_wholes(run: Bind, call: Call, *arrays: jax.Array) -> list[jax.Array]:
    """Returns the call's results, with its moves made in plain JAX around `run`."""
    moves, (operands, rests) = dict(call.task.moves), without_rests(call, arrays)
    parts = scatter_all(moves, run(call.without_moves(), gather_all(moves, operands)))
    parts |= {name: parts[name] + rest for name, rest in rests.items() if name in parts}
    for name, wanted in zip(
        call.results, call.result_types([*map(jax.typeof, arrays)]), strict=True
    ):
        if is_rest(name):  # The call is transposed, so the rest gets its owner's gradient.
            zeros = jnp.zeros_like(arrays[0], wanted.dtype, wanted.shape)
            parts[name] = operands.get(owner_of_rest(name), zeros)
    return [parts[name] for name in call.results]


def without_rests(call: Call, arrays: Sequence[jax.Array]) -> tuple[Arrays, Arrays]:
    """Returns the other operands, and the rests by the names of their results."""
    named = dict(zip(call.operands, arrays, strict=True))
    rests = {owner_of_rest(name): named.pop(name) for name in call.operands if is_rest(name)}
    return named, rests


def run_in_jax(call: Call, *arrays: jax.Array, is_small: bool = False) -> list[jax.Array]:
    """Returns the call's results. `is_small` says that XLA's launches cost more than its work."""
    return run_on_wholes(functools.partial(_run_in_jax, is_small), call, *arrays)


def _run_in_jax(is_small: bool, call: Call, operands: Arrays) -> Arrays:
    task, x = call.task, jax.typeof(operands[call.operands[0]])
    if not call.transposed:
        return run_task(task, operands, call.results, is_small)

    gradients = {name: operands.pop(name) for name in call.linear}
    types = {name: task.type_of(name).aval(x) for name in call.results}
    transposed = jax.linear_transpose(
        lambda linear: run_task(task, operands | linear, call.linear), types
    )
    (results,) = transposed(gradients)
    return results
