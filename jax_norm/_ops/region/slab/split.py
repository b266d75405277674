"""Runs a slab program as two kernels, for statistics that span more than one kernel call sees.

Those are the statistics of several devices, of samples with operands of their own, or of a group of
channels that is wider than a block.
"""

import dataclasses
from collections.abc import Callable, Collection

import numpy as np

from jax_norm._ops.region.options import Type
from jax_norm._ops.region.slab import stages
from jax_norm._ops.region.slab.options import SlabOptions
from jax_norm._ops.region.slab.pool import Pool
from jax_norm._primitive.kernel import Arrays, Names
from jax_norm._region.program import Program

# Calls the kernel: (operands, those that it is linear in, results, options) -> results.
Run = Callable[[Arrays, Arrays, Names, SlabOptions], Arrays]


def run_split(
    run: Run,
    options: SlabOptions,
    operands: Arrays,
    gradients: Collection[str],
    pool: Pool,
    merge: Callable[[Program, Arrays], Arrays] = lambda program, results: results,
    parts: int = 1,
) -> Arrays:
    """Returns all of the program's results.

    Args:
      gradients: The operands that the program is linear in.
      merge: Turns the results of a program of reductions into those of whole rows.
      parts: The number of devices that each have such a part of each row.
    """
    program, (first, x) = options.program_for(operands), next(iter(operands.items()))
    linear = program.following(n for name, n in program.operands.items() if name in gradients)
    linear_names = {*gradients, *stages.named(linear)}
    shape, width = options.channels_shape(x.shape), options.width(x.shape) * parts

    def call(own: Program, arrays: Arrays, types: dict[str, Type]) -> Arrays:
        moving = {name: arrays[name] for name in own.operands if name in linear_names}
        fixed = {name: arrays[name] for name in (first, *own.operands) if name not in moving}
        given = {name: Type.of(array, x) for name, array in moving.items()}
        changes = dataclasses.replace(
            options, program=own, types=tuple((given | types).items()), group=1
        )
        return run(fixed, moving, tuple(types), changes)

    def reduce(reductions: Program) -> Arrays:
        """Sums that no gradient enters get a call of their own, so that JAX can tell them apart."""
        results: Arrays = {}
        each = Type.having(np.float32, shape, x.shape)
        for is_linear in (True, False):
            if names := [n for n, _ in reductions.results if (n in linear_names) == is_linear]:
                results |= call(reductions.only(names), operands, dict.fromkeys(names, each))
        return merge(reductions, results)

    known = stages.statistics(program, operands, reduce, pool, shape, width)
    wide = {n: node for n, node in program.results if not options.is_per_channel(n, x.shape)}
    small = {name: node for name, node in program.results if name not in wide}
    frontier = stages.named(stages.frontier(program, wide.values()))
    values = stages.evaluate_given(program, small | frontier, operands, known, width)
    results = {name: options.finish(name, values[name], x.shape) for name in small}
    if wide:
        rest = program.giving(wide, {number: name for name, number in frontier.items()})
        types = {name: own for name, own in options.types if name in wide}
        results |= call(rest, operands | values, types)
    return results
