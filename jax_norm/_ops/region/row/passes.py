"""The two directions of a row region."""

import functools
from typing import Any

import numpy as np

from jax_norm._ops.region.options import Type
from jax_norm._ops.region.passes import Description, Passes, Programs, types_of_call
from jax_norm._ops.region.row.options import RowOptions
from jax_norm._ops.region.row.primitive import run_program
from jax_norm._primitive import debugging, varying
from jax_norm._primitive.kernel import Arrays, Names
from jax_norm._region.program import Program, Span


@functools.partial(debugging.jit_unless_checking, static_argnums=(1,))
def run_region(inputs: Arrays, description: Description) -> Arrays:
    # Outside the custom rule, so that JAX sums the gradients of what the devices share.
    return _RowPasses(description, inputs).call(varying.unify(inputs))


class _RowPasses(Passes):
    def programs(self, wanted: Names) -> Programs:
        description = self.description
        forward, backward, _ = self.differentiate(
            description.program, wanted, dict(description.inputs_of_norms)
        )
        dtypes: dict[Any, np.dtype] = dict(description.inputs_of_norms + description.results)
        leading = self.types["x"].varies[:-1]

        def type_of(name: str, number: int) -> Type:
            if forward.nodes[number].span == Span.ROW:
                return Type(np.dtype(np.float32), (*leading, False))
            return Type(dtypes[name] if name in dtypes else dtypes[number], (*leading, True))

        return Programs(forward, backward, {name: type_of(name, n) for name, n in forward.results})

    def run(
        self,
        program: Program,
        operands: Arrays,
        gradients: Arrays,
        types: dict[str, Type],
        wanted: Names,
    ) -> Arrays:
        first, x = next(iter(operands.items()))
        own_types = types_of_call(x, gradients, types)
        options = RowOptions(program, own_types, bool(gradients), self.description.has_mask)
        demands_kernel = self.description.demands_kernel
        return run_program(operands, tuple(types), options, demands_kernel, gradients, first)
