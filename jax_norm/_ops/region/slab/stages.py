"""Runs a slab program in stages: its reductions, the arithmetic of each row, and then the rest.

The JAX path is made of these. So is a call whose statistics span more than one kernel call sees,
which has a kernel on either side of the pooling.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_norm._ops.moments import Moments
from jax_norm._ops.region.slab.pool import Pool
from jax_norm._primitive.kernel import Arrays
from jax_norm._region.evaluate import evaluate
from jax_norm._region.program import POOLS, REDUCTIONS, Program, Span, needed_for

MOMENTS = ("mean", "variance", "count")  # The ops that give the fields of `Moments`.

Known = dict[int, Any]  # The values of nodes.


def name_of(number: int) -> str:
    return f"node{number}"


def named(numbers: Iterable[int]) -> dict[str, int]:
    return {name_of(number): number for number in numbers}


def evaluate_given(
    program: Program, results: Mapping[str, int], operands: Arrays, known: Known, width: int
) -> Arrays:
    own = program.giving(results, {number: name_of(number) for number in known})
    return evaluate(own, operands | {name_of(n): value for n, value in known.items()}, width)


def statistics(
    program: Program,
    operands: Arrays,
    reduce: Callable[[Program], Arrays],
    pool: Pool,
    shape: tuple[int, ...],
    width: int,
) -> Known:
    """The values of the program's reductions and pools.

    Args:
      reduce: Runs a program whose results are reductions.
      shape: That of an array with a value for each row.
      width: The positions of a row.
    """
    reductions, pools = named(program.having(*REDUCTIONS)), program.having(*POOLS)
    reduced = reduce(program.giving(reductions)) if reductions else {}
    known: Known = {number: reduced[name] for name, number in reductions.items()}
    known |= dict.fromkeys(program.having("inverse_pool"), jnp.float32(1 / pool.size(shape)))
    if not pools:
        return known

    def values(numbers: Iterable[int]) -> list[jax.Array]:
        results = {str(i): number for i, number in enumerate(numbers)}
        own = evaluate_given(program, results, operands, known, width)
        return [jnp.broadcast_to(value, shape) for value in own.values()]

    nodes = [program.nodes[number] for number in pools]
    if nodes[0].op == "pooled_sum":
        return known | dict(zip(pools, pool.sums(values(n.args[0] for n in nodes)), strict=True))
    mean, variance, *count = values(nodes[0].args[:3])
    own = Moments(mean, variance, count[0] if count else jnp.float32(width))
    pooled = dict(zip(POOLS, pool.moments(own, bool(count)), strict=False))
    return known | {number: pooled[node.op] for number, node in zip(pools, nodes, strict=True)}


def frontier(program: Program, results: Iterable[int]) -> list[int]:
    """The values of rows, other than operands, from which a kernel can compute those results."""
    nodes = program.nodes
    rows = [number for number, node in enumerate(nodes) if node.span == Span.ROW]
    return sorted(n for n in needed_for(nodes, results, rows) if n in rows and nodes[n].args)
