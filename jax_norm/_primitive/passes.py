"""Makes a differentiable call of a computation on any back end, with its arrays collapsed."""

import dataclasses
import functools
from collections.abc import Hashable

import jax

from jax_norm._backends.backend import Backend, Directions, Request, RunTask
from jax_norm._backends.task import ArrayType, RowSkeleton, SlabSkeleton, Task
from jax_norm._cost.estimates import fits_a_block
from jax_norm._primitive import primitive, sharding
from jax_norm._primitive.call import Call
from jax_norm._primitive.gradient import with_gradient
from jax_norm._primitive.origins import Origins
from jax_norm._primitive.split import run_split
from jax_norm._region import varying
from jax_norm._region.arrays import Arrays, Names
from jax_norm._region.backward import gradient_name
from jax_norm._region.moves import Moves, owner_of_rest, whole_names
from jax_norm._region.pool import Pool
from jax_norm._region.program import Program, Span, needed_for
from jax_norm._region.region import Computation
from jax_norm._region.sync import Sync


class Passes:
    """The two directions of a region. As it stands, it serves the row skeleton.

    It is made for whole `inputs`. Where those or its results have `moves`, it is called with their
    parts, and gives and keeps parts. `rests` names the results that pass such a part on.
    """

    def __init__(
        self,
        backend: Backend,
        computation: Computation,
        inputs: Arrays,
        moves: Moves,
        rests: Names,
        demands_kernel: bool,
    ) -> None:
        self.backend, self.computation, self.demands_kernel = backend, computation, demands_kernel
        self.shape = inputs["x"].shape
        self.devices = sharding.count_devices(jax.typeof(inputs["x"]))
        self.types = self._types_of(inputs)
        self.moves = {**moves, **{gradient_name(name): move for name, move in moves.items()}}
        self.rests = {rest: owner_of_rest(rest) for rest in rests}
        self.sync: Sync | None = None

    def __call__(self, inputs: Arrays) -> Arrays:
        def forward(inputs: Arrays, wanted: Names) -> tuple[Arrays, Arrays]:
            origins = Origins(self.moves)
            results, kept = self._forward(origins, origins.gather(inputs), whole_names(wanted))
            passed_on = {rest: inputs[name] for rest, name in self.rests.items()}
            return origins.scatter(results) | passed_on, origins.scatter(kept)

        def backward(kept: Arrays, gradients: Arrays, wanted: Names) -> Arrays:
            rests = {gradient_name(name): gradients[rest] for rest, name in self.rests.items()}
            given = {name: array for name, array in gradients.items() if name not in self.rests}
            origins = Origins(self.moves, rests)
            wholes = self._backward(
                origins, origins.gather(kept), origins.gather(given), whole_names(wanted)
            )
            parts = origins.scatter({gradient_name(name): whole for name, whole in wholes.items()})
            return {name: parts[gradient_name(name)] for name in wanted}

        return with_gradient(forward, backward, self.sync.mapped_axes if self.sync else ())(inputs)

    def _skeleton(self, wanted: Names) -> tuple[RowSkeleton | SlabSkeleton, Pool]:
        return RowSkeleton(), Pool()

    def _run(
        self,
        bind: RunTask,
        pool: Pool,
        task: Task,
        operands: Arrays,
        gradients: Arrays,
        results: Names,
    ) -> Arrays:
        return bind(task, operands, gradients, results)

    def _runner(self, origins: Origins, pool: Pool) -> RunTask:
        def bind(task: Task, operands: Arrays, gradients: Arrays, results: Names) -> Arrays:
            call = Call(task, (), results, self.demands_kernel, linear=tuple(gradients))
            return origins.bind(primitive.bind, call, operands | gradients)

        return functools.partial(self._run, bind, pool)

    def _types_of(self, arrays: Arrays) -> dict[str, ArrayType]:
        return {name: ArrayType.of(a.dtype, a.shape, self.shape) for name, a in arrays.items()}

    def _directions(self, wanted: Names) -> tuple[Request, Directions]:
        skeleton, pool = self._skeleton(wanted)
        request = Request(
            self.computation, self.shape, self.types, wanted, skeleton, pool, self.devices
        )
        return request, self.backend.directions(request)

    def _task(
        self, request: Request, program: Program, types: dict[str, ArrayType], is_backward: bool
    ) -> Task:
        parts = self.backend, request.skeleton, program, tuple(types.items()), is_backward
        return Task(*parts, arithmetic=self.computation.arithmetic)

    def _forward(self, origins: Origins, inputs: Arrays, wanted: Names) -> tuple[Arrays, Arrays]:
        request, (program, _, types, needed) = self._directions(wanted)
        task = self._task(request, program, types, is_backward=False)
        run = self._runner(origins, request.pool)
        results = self.backend.call(task, {"x": inputs["x"]} | inputs, {}, tuple(types), run)
        kept = {name: array for name, array in (inputs | results).items() if name in needed}
        unpacked = (a for name, a in kept.items() if not task.packing_of(name))
        if wanted and not any(array.shape == self.shape for array in unpacked):
            kept["x"] = inputs["x"]  # It only gives backward its shape.
        return {name: results[name] for name, _ in self.computation.dtypes}, kept

    def _backward(self, origins: Origins, kept: Arrays, gradients: Arrays, wanted: Names) -> Arrays:
        request, (_, program, forward_types, _) = self._directions(wanted)
        given = {gradient_name(name): gradients[name] for name in request.given}
        types, nodes = self._types_of(given), dict(program.results)
        types |= {
            gradient_name(n): forward_types[n] for n in request.given if forward_types[n].packing
        }

        # A gradient that equals one that is given, or another that is wanted, is not written.
        def key(name: str, node: int | None, its_type: ArrayType) -> Hashable:
            return node, its_type, self.moves.get(name)

        sources = {key(n, program.operands.get(n), t): n for n, t in types.items() if all(t.varies)}
        names = {
            name: sources.setdefault(key(name, nodes[gradient], self.types[name]), gradient)
            for name, gradient in zip(wanted, map(gradient_name, wanted), strict=True)
        }
        written = {
            source: self.types[name] for name, source in names.items() if source not in given
        }
        results = dict(given)
        if written:
            packed = {name: t for name, t in forward_types.items() if t.packing and name in kept}
            types |= packed | written
            task = self._task(request, program, types, is_backward=True)
            # The first operand gives the call its shape.
            whole = [
                n for n, array in kept.items() if array.shape == self.shape and n not in packed
            ]
            first = "x" if "x" in whole else whole[0]
            run = self._runner(origins, request.pool)
            results |= self.backend.call(
                task, {first: kept[first]} | kept, given, tuple(written), run
            )
        return {name: results[source] for name, source in names.items()}


class SlabPasses(Passes):
    """The passes on the slab skeleton. It splits a task whose statistics one kernel cannot pool."""

    def __init__(
        self,
        backend: Backend,
        computation: Computation,
        inputs: Arrays,
        moves: Moves,
        rests: Names,
        demands_kernel: bool,
        group: int | None,
        sync: Sync | None,
    ) -> None:
        super().__init__(backend, computation, inputs, moves, rests, demands_kernel)
        self.group, self.sync = group, sync

    def _skeleton(self, wanted: Names) -> tuple[SlabSkeleton, Pool]:
        """Returns the skeleton. Batch norm keeps samples apart if a wanted gradient needs that."""
        shapes = [self.types[name].shape(self.shape)[-4:] for name in wanted]
        has_positions = self.shape[-3] * self.shape[-1] > 1
        has_samples = any(batch > 1 == outer == inner for batch, outer, _, inner in shapes)
        pool = Pool(
            self.group or 1, self.group is None and has_positions and has_samples, self.sync
        )
        outer_axes = 2 if self.group is None and not pool.across_samples else 1
        measures = bool(self.computation.program.nodes_with_op("mean"))
        return SlabSkeleton(outer_axes, pool.group, measures), pool

    def _run(
        self,
        bind: RunTask,
        pool: Pool,
        task: Task,
        operands: Arrays,
        gradients: Arrays,
        results: Names,
    ) -> Arrays:
        if self._pools_in_kernel(pool):
            return bind(task, operands, gradients, results)
        x = next(iter(operands.values()))
        shares = {name: self._share(pool, task, name, a, x) for name, a in gradients.items()}
        return run_split(bind, pool, task, operands, shares, results)

    def _share(
        self, pool: Pool, task: Task, name: str, gradient: jax.Array, x: jax.Array
    ) -> jax.Array:
        """Divides a pooled moment's gradient among the pool's rows, which each add it in."""
        program = task.program
        if name not in program.operands or program.nodes[program.operands[name]].span > Span.ROW:
            return gradient
        # Where shard_map knows that the moments are equal on all devices, JAX has summed it.
        is_summed = pool.sync and varying.axes_of(gradient) != varying.axes_of(x)
        sharers = pool if is_summed else dataclasses.replace(pool, sync=None)
        return gradient / sharers.size(self.shape)

    def _pools_in_kernel(self, pool: Pool) -> bool:
        """Returns whether the kernel can pool. It gives each channel of a group the same weight."""
        program = self.computation.program
        counts = program.nodes_with_op("count")
        masks = needed_for(program.nodes, (program.nodes[number].args[1] for number in counts))
        counts_differ = any(
            self.types[name].varies[-2] for name, n in program.operands.items() if n in masks
        )
        is_narrow = fits_a_block(pool.group, self.shape[-1], self.computation.arithmetic.itemsize)
        fits = pool.group == 1 or (is_narrow and not counts_differ)
        return fits and not (pool.across_samples or pool.sync)
