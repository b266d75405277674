"""The two directions of a slab region."""

import dataclasses
from typing import Any

import numpy as np

from jax_norm._codegen.slab.spec import vector_axis
from jax_norm._ops.call_names import Kind, kind_of_group_norm
from jax_norm._ops.cost import fits_a_block
from jax_norm._ops.region.options import Type
from jax_norm._ops.region.passes import Description, Passes, Programs, types_of_call
from jax_norm._ops.region.slab.options import SlabOptions
from jax_norm._ops.region.slab.pool import Pool
from jax_norm._ops.region.slab.primitive import run_program
from jax_norm._ops.region.slab.split import run_split
from jax_norm._ops.sync import Sync
from jax_norm._primitive import debugging, varying
from jax_norm._primitive.kernel import Arrays, Names
from jax_norm._region import linear
from jax_norm._region.bits import BITS, keep_bits
from jax_norm._region.channels import by_channel
from jax_norm._region.program import POOLS, Node, Program, Span, needed_for

_FLOAT32 = np.dtype(np.float32)


def run_region(
    inputs: Arrays, description: Description, group: int | None, sync: Sync | None
) -> Arrays:
    """`group` is the channels that share statistics in each sample, or None for batch norm."""
    # A jit here would hide the psums from vmap until its axis name is no longer bound.
    run = _run_region if sync and sync.mapped_axes else _jitted_run_region
    return run(inputs, description, group, sync)


def _run_region(
    inputs: Arrays, description: Description, group: int | None, sync: Sync | None
) -> Arrays:
    # Outside the custom rule, so that JAX sums the gradients of what the devices share.
    inputs = varying.unify(inputs, also=sync.names if sync else ())
    return _SlabPasses(description, inputs, group, sync).call(
        inputs, sync.mapped_axes if sync else ()
    )


_jitted_run_region = debugging.jit_unless_checking(_run_region, static_argnums=(1, 2, 3))


class _SlabPasses(Passes):
    def __init__(
        self, description: Description, inputs: Arrays, group: int | None, sync: Sync | None
    ) -> None:
        super().__init__(description, inputs)
        self.group, self.sync = group, sync

    def programs(self, wanted: Names) -> Programs:
        pool, options = self._pool(wanted), self._options(wanted)
        per_channel = frozenset(name for name in self.types if self._is_per_channel(name, options))
        dtype = next((own for _, own in self.description.inputs_of_norms), _FLOAT32)
        is_pooled = pool != Pool(1, False, None)
        program = by_channel(self.description.program, per_channel, is_pooled, dtype)

        inputs = (program.nodes[number].args[0] for number in program.having("mean"))
        candidates = {
            n: np.dtype(str(node.param)) if node.op == "narrow" else _FLOAT32
            for n in inputs
            if (node := program.nodes[n]).args
        }
        forward, backward, saved = self.differentiate(program, wanted, candidates)
        variances = program.having("pooled_variance" if is_pooled else "variance")
        variance = next((name for name, number in saved if number in variances), None)
        backward = linear.factor_sums(backward, variance, is_pooled)
        dtypes = {name: candidates.get(number, _FLOAT32) for name, number in saved}
        dtypes |= dict(self.description.results)

        def type_of(name: str, node: Node) -> Type:
            shape = options.channels_shape(self.shape) if node.span == Span.ROW else self.shape
            if pool.across_samples and node.op in POOLS:
                shape = (*shape[:-4], 1, *shape[-3:])
            return Type.having(dtypes[name], shape, self.shape)

        types = {name: type_of(name, forward.nodes[number]) for name, number in forward.results}
        if bits := self._type_of_bits(self.types | types, wanted, options):
            sizes = self.bytes_of(self.types | types)
            forward, backward = keep_bits(forward, backward, saved, sizes)
            types[BITS] = bits
        types = {n: own for n, own in types.items() if n in backward.operands or n in self.given}
        return Programs(forward.only(types), backward, types)

    def _type_of_bits(
        self, types: dict[str, Type], wanted: Names, options: SlabOptions
    ) -> Type | None:
        """Both directions need the same whole vectors. Float32 arrays leave those four elements."""
        streamed = {n: own for n, own in types.items() if options.width(own.shape(self.shape)) > 1}
        # A smaller operand's gradient is written for each element, in float32.
        has_floats = any(
            own.dtype == _FLOAT32 or (n in wanted and not all(own.varies))
            for n, own in streamed.items()
        )
        packed = 4 if has_floats else 8
        fits = streamed and self.shape[vector_axis(self.shape)] % packed == 0
        return Type(np.dtype(np.uint8), self.types["x"].varies, packed) if fits else None

    def run(
        self,
        program: Program,
        operands: Arrays,
        gradients: Arrays,
        types: dict[str, Type],
        wanted: Names,
    ) -> Arrays:
        pool, x = self._pool(wanted), next(iter(operands.values()))
        options = dataclasses.replace(
            self._options(wanted),
            program=program,
            types=types_of_call(x, gradients, types),
            is_backward=bool(gradients),
        )

        def call(fixed: Arrays, moving: Arrays, results: Names, own: SlabOptions) -> Arrays:
            return run_program(
                fixed, results, own, self.description.demands_kernel, moving, next(iter(fixed))
            )

        if self._pools_in_kernel(pool):
            return call(operands, gradients, tuple(types), options)
        shares = {
            name: self._share(name, array, x, program, pool) for name, array in gradients.items()
        }
        return run_split(call, options, operands | shares, tuple(gradients), pool)

    def _share(self, name: str, gradient: Any, x: Any, program: Program, pool: Pool) -> Any:
        """A pooled moment's gradient is that of the whole pool, and each row will add it in."""
        if name not in program.operands or program.nodes[program.operands[name]].span > Span.ROW:
            return gradient
        # Where shard_map knows that the moments are equal on all devices, JAX has summed it.
        is_summed = pool.sync and varying.axes_of(gradient) != varying.axes_of(x)
        return gradient / dataclasses.replace(pool, sync=pool.sync if is_summed else None).size(
            self.shape
        )

    def _pool(self, wanted: Names) -> Pool:
        """In batch norm, each sample has rows of its own if it needs sums of its own."""
        shapes = [self.types[name].shape(self.shape)[-4:] for name in wanted]
        has_positions = self.shape[-3] * self.shape[-1] > 1
        has_samples = any(batch > 1 == outer == inner for batch, outer, _, inner in shapes)
        has_statistics = bool(self.description.program.having("mean"))
        is_split = self.group is None and has_positions and has_samples
        return Pool(self.group or 1, is_split, self.sync if has_statistics else None)

    def _options(self, wanted: Names) -> SlabOptions:
        own, pool = self.description, self._pool(wanted)
        outer_axes = 2 if self.group is None and not pool.across_samples else 1
        return SlabOptions(own.program, (), False, own.has_mask, outer_axes, pool.group, self._kind)

    @property
    def _kind(self) -> Kind:
        if self.group:
            return kind_of_group_norm(self.group, self.shape[-1])
        if not self.description.program.having("mean"):
            return "batch_inference"
        return "split" if self.sync else "batch"

    def _is_per_channel(self, name: str, options: SlabOptions) -> bool:
        own = self.types[name]
        return not all(own.varies) and options.width(own.shape(self.shape)) == 1

    def _pools_in_kernel(self, pool: Pool) -> bool:
        """The kernel gives each channel of a group the same weight."""
        program = self.description.program
        masks = needed_for(
            program.nodes, (program.nodes[n].args[1] for n in program.having("count"))
        )
        counts_differ = any(
            self.types[name].varies[-2] for name, n in program.operands.items() if n in masks
        )
        fits = pool.group == 1 or (fits_a_block(pool.group, self.shape[-1]) and not counts_differ)
        return fits and not (pool.across_samples or pool.sync)
