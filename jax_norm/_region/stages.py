"""Runs a slab program in stages: its reductions, the arithmetic of each row, and then the rest.

A slab kernel's JAX path is made of these. So is a call whose statistics span more than one kernel
call sees, which has a kernel on either side of the pooling.
"""

from collections.abc import Callable, Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jax_norm._region.arrays import Arrays
from jax_norm._region.evaluate import evaluate
from jax_norm._region.moments import Moments
from jax_norm._region.pool import Pool
from jax_norm._region.program import POOLS, Program, numbered
from jax_norm._region.reductions import REDUCTIONS, Extent

MOMENT_OPS = ("mean", "variance", "count")  # They give the fields of `Moments`.

_Known = dict[int, jax.Array]  # The values of nodes.


def evaluate_in_stages(
    program: Program,
    operands: Arrays,
    extent: Extent,
    pool: Pool,
    reduce: Callable[[Program], Arrays],
    arithmetic: np.dtype,
) -> Arrays:
    """Returns the program's results. `reduce` runs a program whose results are all reductions."""
    reductions = _named(program.nodes_with_op(*REDUCTIONS))
    reduced = reduce(program.with_results(reductions)) if reductions else {}
    known = {number: reduced[name] for name, number in reductions.items()}
    known |= _pools(program, operands, extent, pool, known, arithmetic)
    return _evaluate_given(program, dict(program.results), operands, extent, known, arithmetic)


def _pools(
    program: Program,
    operands: Arrays,
    extent: Extent,
    pool: Pool,
    known: _Known,
    arithmetic: np.dtype,
) -> _Known:
    shape = tuple(1 if axis in extent.axes else size for axis, size in enumerate(extent.shape))
    share = dict.fromkeys(
        program.nodes_with_op("inverse_pool"), jnp.asarray(1 / pool.size(shape), arithmetic)
    )
    nodes = {number: program.nodes[number] for number in program.nodes_with_op(*POOLS)}
    if not nodes:
        return share

    def values(numbers: Iterable[int]) -> list[jax.Array]:
        results = _evaluate_given(
            program, numbered(numbers), operands, extent, known | share, arithmetic
        )
        return [jnp.broadcast_to(value, shape) for value in results.values()]

    first = next(iter(nodes.values()))
    if first.op == "pooled_sum":
        sums = pool.sums(values(node.args[0] for node in nodes.values()))
        return share | dict(zip(nodes, sums, strict=True))
    mean, variance, *count = values(first.args[:3])
    local = Moments(
        mean, variance, count[0] if count else jnp.asarray(float(extent.width), arithmetic)
    )
    pooled = dict(zip(POOLS, pool.moments(local, bool(count)), strict=False))
    return share | {number: pooled[node.op] for number, node in nodes.items()}


def _evaluate_given(
    program: Program,
    results: Mapping[str, int],
    operands: Arrays,
    extent: Extent,
    known: _Known,
    arithmetic: np.dtype,
) -> Arrays:
    names = {number: name for name, number in _named(known).items()}
    values = {names[number]: value for number, value in known.items()}
    return evaluate(program.with_results(results, names), operands | values, extent, arithmetic)


def _named(numbers: Iterable[int]) -> dict[str, int]:
    return {f"node{number}": number for number in numbers}
