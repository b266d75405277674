"""What a norm says about one of its kernels. `primitive.Primitive` derives the rest."""

import dataclasses
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any, Protocol

import jax
import numpy as np
from jax.core import ShapedArray

Arrays = dict[str, jax.Array]
Names = tuple[str, ...]


class Options(Hashable, Protocol):
    def attributes(self) -> dict[str, Any]:
        """The custom call's attributes."""


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """A custom call and its equivalent in plain JAX.

    Arrays go by name, so that any may be absent. The first operand is `x`. All of them have the
    same leading batch axes, of which there may be any number.

    Attributes:
      target: The name of the custom call, and of its primitive.
      reference: `reference(options, **operands)` gives every result by name.
      describe: `describe(name, x, options)` gives the type of an operand or a result.
      workspace_bytes: Given the extension, x's type and the results.
      written: The results that the kernel also writes when it is asked for these.
      gradients: For a backward kernel, the operands that it is linear in and cannot do without.
      shared: For a kernel whose rows, on the third axis from the end, do not affect each other:
        the arrays that serve all rows. Where none of them is mapped, vmap only adds rows.
      compact: The operands whose batch axes may instead all have size 1. vmap does not copy those.
    """

    target: str
    reference: Callable[..., Arrays]
    describe: Callable[[str, ShapedArray, Any], ShapedArray]
    workspace_bytes: Callable[[ModuleType, ShapedArray, Names], int]
    written: Callable[[Names], Names] = lambda results: ()
    gradients: Names = ()
    shared: Names = ()
    compact: Names = ()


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


def resized(x: ShapedArray, own_shape: tuple[int, ...], dtype: Any) -> ShapedArray:
    """x's type, with other axes after the batch axes in the place of its last three."""
    spec = x.sharding.spec
    partitions = (*tuple(spec)[:-3], *[None] * len(own_shape))
    return x.update(
        shape=(*x.shape[:-3], *own_shape),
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

    x = jax.typeof(operands["x"])
    names = call.results + kernel.gradients
    types = {name: kernel.describe(name, x, call.options) for name in names}
    (results,) = jax.linear_transpose(linear_map, types)(gradients)
    return [results[name] for name in call.results]
