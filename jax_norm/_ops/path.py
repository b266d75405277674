"""The choice between a norm's kernels and plain JAX."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_norm._ops import cost
from jax_norm._ops.checks import Implementation
from jax_norm._primitive import sharding
from jax_norm._primitive.kernel import is_symbolic

XLA_IS_FASTER = "XLA is faster for this shape"


class Choice(NamedTuple):
    """`reason` says why a norm takes plain JAX, and is None for the kernels."""

    reason: str | None
    as_rows: bool = False  # Whether a group or instance norm runs on the row kernels.


class _Scope(NamedTuple):
    choices: list[Choice] | None = None
    weighs: bool = True
    outside: int = 1
    may_fuse: bool = False


_scope = contextvars.ContextVar("scope", default=_Scope())  # noqa: B039


@contextlib.contextmanager
def recording(weighs: bool, outside: int = 1) -> Iterator[list[Choice]]:
    """Lists the choices that are made meanwhile, for the rewriter.

    Args:
      weighs: Whether a norm that XLA runs faster is left to it.
      outside: The size of the vmaps around the calls that their arrays do not show.
    """
    choices: list[Choice] = []
    token = _scope.set(_Scope(choices, weighs, outside, may_fuse=True))
    try:
        yield choices
    finally:
        _scope.reset(token)


def choose(
    implementation: Implementation,
    x: jax.Array,
    wide: np.dtype,
    own_obstacles: Mapping[str, bool],
    describe: Callable[[], cost.Slabs | cost.Rows | None],
    may_be_rows: bool = False,
) -> Choice:
    """Raises if "cuda" demands what no kernel does.

    Args:
      wide: The dtype of the arithmetic.
      describe: Gives the call for the cost model, or None if it is always best on the kernels.
    """
    obstacles = {
        "float64": wide == jnp.float64,
        "x of a symbolic shape": is_symbolic(x.shape),
        **own_obstacles,
        "a shard_map that leaves Explicit axes": sharding.is_partly_explicit(),
    }
    obstacle = next((name for name, is_present in obstacles.items() if is_present), None)
    if obstacle and implementation == "cuda":
        raise ValueError(f"implementation='cuda' has no kernel for {obstacle}")
    scope, choice = _scope.get(), Choice(None)
    if implementation == "xla":
        choice = Choice("implementation='xla'")
    elif obstacle:
        choice = Choice(f"no kernel for {obstacle}")
    elif x.size and (norm := describe()):
        norm = norm.repeated(scope.outside * cost.count_mapped(x))
        rows = norm.as_rows() if may_be_rows and isinstance(norm, cost.Slabs) else None
        as_rows = rows is not None and cost.prefers_rows(norm, rows)
        is_slower = (
            scope.weighs
            and not implementation
            and cost.prefers_xla(norm, rows if as_rows else None, scope.may_fuse)
        )
        choice = Choice(XLA_IS_FASTER if is_slower else None, as_rows)
    if scope.choices is not None:
        scope.choices.append(choice)
    return choice
