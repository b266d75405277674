"""Batch norm's primitives in a program that XLA partitions.

`outer` is cut into one piece for each device. The split stages run on the pieces, and plain JAX
merges their results, which makes XLA add an all-reduce.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jax_norm._batch import reference, tiles
from jax_norm._core import moments
from jax_norm._core.kernel import Arrays, Shards

_LIKE_X = ("x", "y", "residual", "dx", "dy", "dresidual")
MOMENTS = ("mean", "var")
SUMS = ("dscale", "dbias")


def spread(stage: str, shards: Shards, operands: Arrays) -> Arrays | None:
    x, pieces = operands["x"], shards.devices
    has_gate = "gate" in operands or "gate" in shards.results
    if x.shape[-3] % pieces or (has_gate and math.prod(x.shape[-3:]) % (8 * pieces)):
        return None
    options, batch = shards.options, x.shape[:-3]
    if options.tiled_gate and x.shape[-3] % (tiles.ROWS * pieces):
        return None
    applied = tuple(name for name in shards.results if name not in MOMENTS + SUMS)

    def cut(name: str, array: jax.Array) -> jax.Array:
        if name in _LIKE_X or name == "gate":
            return array.reshape(*batch, pieces, -1, *array.shape[len(batch) + 1 :])
        return jnp.broadcast_to(array[..., None, :], (*batch, pieces, x.shape[-2]))

    def run(
        stage: str, arrays: Arrays, results: tuple[str, ...], options: reference.Options
    ) -> Arrays:
        cuts = {name: cut(name, array) for name, array in arrays.items()}
        outputs = shards.run(f"jax_norm_batch_{stage}", cuts, results, options) if results else {}
        joined = {n: jax.lax.collapse(a, len(batch), len(batch) + 2) for n, a in outputs.items()}
        return outputs | {name: joined[name] for name in applied if name in joined}

    def over_pieces(*arrays: jax.Array) -> list[jax.Array]:
        """Sums, in one collective."""
        return list(jnp.unstack(jnp.stack(arrays).sum(-2, keepdims=True)))

    def merged_sums(local: Arrays) -> Arrays:
        sums = over_pieces(*(local[name] for name in SUMS))
        return local | {name: total.squeeze(-2) for name, total in zip(SUMS, sums, strict=True)}

    if stage in ("apply", "backward_apply"):
        return run(stage, operands, applied, options)
    if stage in ("stats", "forward"):
        local = run("stats", {"x": x}, MOMENTS, options)
        mean, var = moments.pool(
            local["mean"], local["var"], lambda *arrays: [a / pieces for a in over_pieces(*arrays)]
        )
        whole = {"mean": mean.squeeze(-2), "var": var.squeeze(-2)}
        return whole | run("apply", operands | whole, applied, options)
    if options.frozen:
        return merged_sums(run(stage, operands, applied + SUMS, options))

    saved = {name: array for name, array in operands.items() if name not in ("dmean", "dvar")}
    sums = merged_sums(run("backward_reduce", saved, SUMS, options))
    through_y = reference.through_output(options, saved, sums)
    totals = {name: array + operands.get(name, 0) for name, array in through_y.items()}
    counted = dataclasses.replace(options, count=reference.positions(x))
    return sums | run("backward_apply", saved | totals, applied, counted)
