"""What a norm says about one of its kernels. `primitive.Primitive` derives the rest."""

import dataclasses
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any, Protocol

import jax
import numpy as np
from jax.core import ShapedArray
from jax.flatten_util import ravel_pytree

from jax_norm._primitive.extension import Target

Arrays = dict[str, jax.Array]
Names = tuple[str, ...]
Types = dict[str, ShapedArray]


class Options(Hashable, Protocol):
    def attributes(self, shape: tuple[int, ...]) -> dict[str, Any]:
        """The custom call's attributes, for x of that shape."""


# Calls any kernel: (target, operands, results, options) -> results.
Run = Callable[[str, Arrays, Names, Any], Arrays]


@dataclasses.dataclass(frozen=True)
class Shard:
    """One device's part of a call that XLA has partitioned. Its arrays are that device's own.

    Attributes:
      axis_names: For each of x's axes, the mesh axes that split it.
      partial: For each result that is a sum over a split axis, the mesh axes to add it up over.
    """

    target: str
    results: Names
    options: Any
    run: Run
    axis_names: tuple[Names, ...]
    partial: dict[str, Names]

    def run_alone(self, operands: Arrays, options: Any = None) -> Arrays:
        """The same call as on one device. Its sums, which must be float32, are then added up."""
        results = self.run(self.target, operands, self.results, options or self.options)
        for axes in dict.fromkeys(self.partial.values()):
            results |= sum_together(
                {n: results[n] for n, a in self.partial.items() if a == axes}, axes
            )
        return results


def sum_together(arrays: Arrays, axis_names: Names) -> Arrays:
    """Adds arrays up over devices, in one collective."""
    flat, unravel = ravel_pytree(arrays)
    return unravel(jax.lax.psum(flat, axis_names))


@dataclasses.dataclass(frozen=True)
class Partition:
    """How a kernel runs in a program that XLA partitions.

    An array is split as x is, along each axis but its last that has x's size there.

    Attributes:
      takes: Given the call and the shapes of x and of its shard, whether the kernel can run on that
        shard. Otherwise XLA partitions the plain JAX.
      run: Computes a shard's results from its operands.
      flat: The arrays whose last axis is x's last three, flattened.
    """

    takes: Callable[["Call", tuple[int, ...], tuple[int, ...]], bool]
    run: Callable[[Shard, Arrays], Arrays] = Shard.run_alone
    flat: Names = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """A custom call and its equivalent in plain JAX.

    Arrays go by name, so that any may be absent. The first operand, called x here, gives the call
    its shape. All of them have the same leading batch axes, of which there may be any number.

    Attributes:
      target: The name of its primitive and its handler, and by default of its custom call.
      title: What error messages call it, such as "the forward pass of jax_norm's batch norm".
      reference: `reference(options, **operands)` gives every result by name.
      type_of: `type_of(name, x, options)` gives the type of an operand or a result.
      workspace_bytes: The size of its scratch buffer, given the extension, x's shape, the results
        and the options.
      exceeded_limit: Given x's shape and the options, names the kernel's size limit that they
        exceed, or gives None.
      written: The results that the kernel also writes when it is asked for these.
      gradients: For a backward kernel, the operands that it is linear in and cannot do without.
      shared: For a kernel whose rows do not affect each other: the arrays that serve all rows.
        Where none of them is mapped, vmap only adds to the `shared_axes` of the options.
      compact: The operands whose batch axes may instead all have size 1. vmap does not copy those.
      for_xla: Given a call and x's type, the call to run as plain JAX if XLA is faster, or None.
      is_cliff: Given the options and x's type, whether XLA is far faster, with a gradient too.
      is_written_last: Given the extension and the shapes of x and of a result, whether a launch
        that reads no operand writes that result. It may then lie anywhere, even over an operand.
      cooperative: Whether its blocks may wait for each other, so that it takes a launch margin.
      writes_output: Whether it can write the norm's output, rather than statistics or gradients.
      with_axis: For a kernel whose arrays all broadcast against x. Given the options and the names
        of the arrays that vary along a new first axis, it returns the new options. vmap then copies
        nothing.
      arrange: For a kernel that needs its arrays in other shapes. Given a `Run`, the call and its
        operands, it computes the results, or returns None to leave them to plain JAX.
      generate: For a kernel that is compiled on demand. Given the options, the types of operands
        and results by name, and the GPUs that the program is for, it starts compiling. It returns
        a function that waits for the further attributes.
      name_of_call: Given the options, the custom call's name, or None for `target`.
      is_exported: Given the options, whether `jax.export` gets the kernel without demanding it.
    """

    target: str
    title: str
    reference: Callable[..., Arrays]
    type_of: Callable[[str, ShapedArray, Any], ShapedArray]
    workspace_bytes: Callable[[ModuleType, tuple[int, ...], Names, Any], int]
    partition: Partition
    exceeded_limit: Callable[[tuple[int, ...], Any], str | None]
    written: Callable[[Names], Names] = lambda results: ()
    gradients: Names = ()
    shared: Names = ()
    compact: Names = ()
    for_xla: Callable[["Call", ShapedArray], "Call | None"] = lambda call, x: None
    is_cliff: Callable[[Any, ShapedArray], bool] = lambda options, x: False
    is_written_last: Callable[[ModuleType, tuple[int, ...], tuple[int, ...]], bool] = lambda *_: (
        False
    )
    cooperative: bool = False
    writes_output: bool = False
    with_axis: Callable[[Any, set[str]], Any] | None = None
    arrange: Callable[[Run, "Call", Arrays], Arrays | None] | None = None
    generate: Callable[[Any, Types, Types, Target], Callable[[], dict[str, Any]]] | None = None
    name_of_call: Callable[[Any], str | None] = lambda options: None
    is_exported: Callable[[Any], bool] = lambda options: True

    def obstacle(self, shape: tuple[int, ...], options: Options) -> str | None:
        """Why the custom call cannot take an x of that shape, or None if it can."""
        if is_symbolic(shape):
            return "x of a symbolic shape"
        return None if 0 in shape else self.exceeded_limit(shape, options)


@dataclasses.dataclass(frozen=True)
class Call:
    """The static part of one use of a kernel.

    A transposed call maps gradients of the kernel's results to gradients of its linear operands.
    Forward-mode differentiation is made of these. They have no kernel, but reverse mode transposes
    them back into calls that do.
    """

    operands: Names
    results: Names
    options: Options
    demands_kernel: bool
    linear: Names = ()  # The operands that are gradients. An absent one counts as zero.
    transposed: bool = False
    is_arranged: bool = False  # Whether it comes from its kernel's `arrange`.


def is_symbolic(shape: tuple[int, ...]) -> bool:
    """Whether a size is one of `jax.export`'s variables, which are unknown while lowering."""
    return any(map(jax.export.is_symbolic_dim, shape))


def resized(
    x: ShapedArray, own_shape: tuple[int, ...], dtype: Any, replaced: int = 3
) -> ShapedArray:
    """x's type, with other axes in the place of its last ones."""
    spec = x.sharding.spec
    partitions = (*tuple(spec)[:-replaced], *[None] * len(own_shape))
    return x.update(
        shape=(*x.shape[:-replaced], *own_shape),
        dtype=np.dtype(dtype),
        sharding=x.sharding.update(spec=spec.update(partitions=partitions)),
        weak_type=False,
    )


def run_reference(kernel: Kernel, call: Call, *arrays: jax.Array) -> list[jax.Array]:
    """The call in plain JAX."""
    operands = dict(zip(call.operands, arrays, strict=True))
    if not call.transposed:
        results = kernel.reference(call.options, **operands)
        return [results[name] for name in call.results]

    gradients = {name: operands.pop(name) for name in call.linear}

    def linear_map(linear: Arrays) -> Arrays:
        results = kernel.reference(call.options, **operands, **linear)
        return {name: results[name] for name in gradients}

    x = jax.typeof(arrays[0])
    names = call.results + kernel.gradients
    types = {name: kernel.type_of(name, x, call.options) for name in names}
    (results,) = jax.linear_transpose(linear_map, types)(gradients)
    return [results[name] for name in call.results]
