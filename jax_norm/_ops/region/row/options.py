"""The options of a generated row kernel, and that kernel in plain JAX. The row is the last axis."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_norm._ops.region.options import Options, sum_to
from jax_norm._primitive.kernel import Arrays
from jax_norm._region.evaluate import evaluate


@dataclasses.dataclass(frozen=True)
class RowOptions(Options):
    # Once the call is arranged for the kernel, the axes that share tables and sums, from the end.
    rows: range | None = None

    def attributes(self, shape: tuple[int, ...]) -> dict[str, Any]:
        assert self.rows is not None
        return {"rows_start": np.int32(self.rows.start), "rows_end": np.int32(self.rows.stop)}


def reference(options: Options, **operands: jax.Array) -> Arrays:
    shape = next(iter(operands.values())).shape
    values = evaluate(options.program_for(operands), operands, shape[-1])
    return {
        name: sum_to(
            jnp.broadcast_to(values[name], (*shape[:-1], own.shape(shape)[-1])), own, shape
        )
        for name, own in options.types
        if name in values
    }
