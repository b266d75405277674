"""Runs a slab task as two kernels, for statistics that span more than one kernel call sees.

Those are the statistics of several devices, of samples with operands of their own, or of a group of
channels that is wider than a block. The first kernel reduces, plain JAX pools and computes what
each channel needs, and the second kernel applies that.
"""

import dataclasses
from collections.abc import Callable

from jax_norm._backends.backend import RunTask
from jax_norm._backends.in_jax import as_result
from jax_norm._backends.task import ArrayType, Stage, Task, shape_of_x
from jax_norm._region.arrays import Arrays, Names
from jax_norm._region.pool import Pool
from jax_norm._region.program import Program
from jax_norm._region.stages import evaluate_in_stages


def run_split(
    run: RunTask,
    pool: Pool,
    task: Task,
    operands: Arrays,
    gradients: Arrays,
    results: Names,
    merge: Callable[[Program, Arrays], Arrays] = lambda program, results: results,
    parts: int = 1,
) -> Arrays:
    """Returns those results of the task, which is linear in its `gradients`.

    Args:
      merge: Turns the results of a program of reductions into those of whole channels.
      parts: The number of devices that each have such a part of each channel.
    """
    shape, program = shape_of_x(operands), task.program_for(operands | gradients)
    nodes = dict(program.results)
    small = {name: nodes[name] for name in results if task.is_per_row(name, shape)}
    wide = {name: nodes[name] for name in results if name not in small}
    handed = task.backend.handed_to_apply(program, wide) if wide else {}

    def stage(
        which: Stage, part: Program, fixed: Arrays, linear: Arrays, types: dict[str, ArrayType]
    ) -> Arrays:
        skeleton = dataclasses.replace(task.slabs, group=1, stage=which)
        linear = {name: array for name, array in linear.items() if name in part.operands}
        given = {
            n: ArrayType.of(a.dtype, a.shape, shape)
            for n, a in linear.items()
            if not task.packing_of(n)
        }
        staged = dataclasses.replace(task, skeleton=skeleton, program=part)
        return run(staged.with_types(given | types), fixed, linear, tuple(types))

    def reduce(reductions: Program) -> Arrays:
        """Makes a separate call for sums that no gradient enters, so JAX can tell them apart."""
        each = ArrayType.of(task.arithmetic, task.slabs.channels_shape(shape), shape)
        linear, values = _linear_nodes(reductions, gradients), Arrays()
        for is_linear in (True, False):
            if names := [name for name, n in reductions.results if (n in linear) == is_linear]:
                types = dict.fromkeys(names, each)
                values |= stage(Stage.REDUCE, reductions.only(names), operands, gradients, types)
        return merge(reductions, values)

    extent = dataclasses.replace(task.slabs.extent(shape), parts=parts)
    per_channel = program.with_results(small | handed)
    values = evaluate_in_stages(
        per_channel, operands | gradients, extent, pool, reduce, task.arithmetic
    )
    outputs = {name: as_result(task, name, values, shape) for name in small}
    if not wide:
        return outputs
    linear = _linear_nodes(program, gradients)
    fixed = operands | {name: values[name] for name, n in handed.items() if n not in linear}
    moving = gradients | {name: values[name] for name, n in handed.items() if n in linear}
    rest = program.with_results(wide, {number: name for name, number in handed.items()})
    return outputs | stage(Stage.APPLY, rest, fixed, moving, {n: task.type_of(n) for n in wide})


def _linear_nodes(program: Program, gradients: Arrays) -> set[int]:
    return program.following(n for name, n in program.operands.items() if name in gradients)
