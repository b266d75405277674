"""A case as a Flax layer: ours, and the stock one under XLA. Both update running statistics."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jax_norm.linen
from benchmarks.cases import Case
from benchmarks.timing import Workload, count_sets


def ours(case: Case, backward: bool) -> Workload:
    layer = jax_norm.linen.BatchNorm(
        False,
        axis=case.axis,
        dtype=case.dtype,
        activation="relu" if case.relu else None,
        implementation="cuda",
    )

    def apply(variables: Any, x: jax.Array, residual: jax.Array | None = None) -> Any:
        return layer.apply(variables, x, residual=residual, mutable=["batch_stats"])

    return _workload(case, apply, backward)


def flax(case: Case, backward: bool) -> Workload:
    layer = nn.BatchNorm(False, axis=case.axis, dtype=case.dtype)

    def apply(variables: Any, x: jax.Array, residual: jax.Array | None = None) -> Any:
        y, state = layer.apply(variables, x, mutable=["batch_stats"])
        y = y if residual is None else y + residual
        return nn.relu(y) if case.relu else y, state

    return _workload(case, apply, backward)


def copy(nbytes: int) -> Workload:
    sets = [[jax.random.bits(jax.random.key(seed), (nbytes // 4,))] for seed in range(2)]
    return Workload(jax.jit(jnp.invert), sets, jax.block_until_ready)


def _workload(case: Case, apply: Callable[..., Any], backward: bool) -> Workload:
    rng = np.random.default_rng(0)
    scale, bias, mean, var = jax.device_put(
        [*rng.uniform(0.5, 1.5, (4, case.shape[case.axis])).astype("f4")]
    )
    params, stats = {"scale": scale, "bias": bias - 1}, {"mean": mean, "var": var}

    def forward(stats: Any, params: Any, *arrays: jax.Array) -> Any:
        return apply({"params": params, "batch_stats": stats}, *arrays)

    def both(stats: Any, params: Any, dy: jax.Array, *arrays: jax.Array) -> Any:
        y, pull_back, state = jax.vjp(
            functools.partial(forward, stats), params, *arrays, has_aux=True
        )
        # In a model, other layers lie between the two directions.
        y, dy = jax.lax.optimization_barrier((y, dy))
        return y, state, pull_back(dy)

    count = 1 + case.add + backward
    sets = [
        [stats, params, *(_normal(index * count + i, case) for i in range(count))]
        for index in range(count_sets(count * case.nbytes))
    ]
    return Workload(jax.jit(both if backward else forward), sets, jax.block_until_ready)


@functools.partial(jax.jit, static_argnums=1)
def _normal(seed: int, case: Case) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), case.shape).astype(case.dtype)
