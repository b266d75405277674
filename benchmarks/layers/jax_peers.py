"""A case in JAX: on our kernels, and on Flax's layers under XLA."""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jax_norm
import jax_norm.linen
from benchmarks.layers.cases import DROPOUT_RATE, Case
from benchmarks.timing import Workload, count_sets
from jax_norm._region.sync import Sync

# From (state, params, x, any residual) to (outputs, new state). The state is batch norm's running
# statistics, or else dropout's key.
Layer = Callable[..., tuple[Any, Any]]


def split(case: Case, backward: bool) -> Workload | None:
    """Batch norm's split kernels for several devices, with their merges, on one device."""
    return ours(case, backward, axis_name="devices") if case.norm == "batch" else None


def ours(case: Case, backward: bool, axis_name: str | None = None) -> Workload:
    fused: dict[str, Any] = {"activation": case.activation, "implementation": "cuda"}

    def batch(stats: Any, params: Any, x: jax.Array, residual: jax.Array | None = None) -> Any:
        layer = jax_norm.linen.BatchNorm(
            False, axis=case.axis, dtype=case.dtype, axis_name=axis_name, **fused
        )
        variables = {"params": params, "batch_stats": stats}
        y, state = layer.apply(variables, x, residual=residual, mutable=["batch_stats"])
        return (y,), state

    def row(key: jax.Array, params: Any, *arrays: jax.Array) -> Any:
        norm = getattr(jax_norm, "add_" * case.add + f"{case.norm}_norm")
        dropout = {"dropout_rate": DROPOUT_RATE, "dropout_key": key} if case.dropout else {}
        outputs = norm(*arrays, **params, **dropout, **fused)
        return outputs if case.add else (outputs,), None

    def group(_: Any, params: Any, x: jax.Array) -> Any:
        options: dict[str, Any] = {
            "num_groups": case.groups,
            "feature_axis": case.axis - case.mapped,
        }
        norm: Any = functools.partial(jax_norm.group_norm, **options, **fused, **params)
        return ((jax.vmap(norm) if case.mapped else norm)(x),), None

    layers: dict[str, Layer] = {"batch": batch, "group": group}
    if axis_name:
        mesh, whole = jax.sharding.Mesh(jax.devices()[:1], axis_name), jax.sharding.PartitionSpec()
        synced = jax.shard_map(batch, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
        # A single device would otherwise take the fused kernels.
        layers["batch"] = mock.patch.object(Sync, "is_alone", False)(lambda *args: synced(*args))
    return _workload(case, layers.get(case.norm, row), backward)


def flax(case: Case, backward: bool) -> Workload:
    def activate(y: Any) -> Any:
        return getattr(nn, case.activation)(y) if case.activation else y

    def batch(stats: Any, params: Any, x: jax.Array, residual: jax.Array | None = None) -> Any:
        layer = nn.BatchNorm(False, axis=case.axis, dtype=case.dtype)
        y, state = layer.apply({"params": params, "batch_stats": stats}, x, mutable=["batch_stats"])
        y = y if residual is None else y + residual
        return (activate(y),), state

    def row(key: jax.Array, params: Any, x: Any, residual: jax.Array | None = None) -> Any:
        x = nn.Dropout(DROPOUT_RATE, deterministic=not case.dropout).apply({}, x, rng=key)
        x = x if residual is None else x + residual
        layer = (nn.LayerNorm if case.norm == "layer" else nn.RMSNorm)(1e-5, dtype=case.dtype)
        return (activate(layer.apply({"params": params}, x)), x)[: case.outputs], None

    def group(_: Any, params: Any, x: jax.Array) -> Any:
        # Flax's layer takes only channels-last.
        layer = nn.GroupNorm(case.groups, epsilon=1e-5, dtype=case.dtype)
        y = activate(layer.apply({"params": params}, jnp.moveaxis(x, case.axis, -1)))
        return (jnp.moveaxis(y, -1, case.axis),), None

    layers: dict[str, Layer] = {"batch": batch, "group": group}
    return _workload(case, layers.get(case.norm, row), backward)


def _workload(case: Case, layer: Layer, backward: bool) -> Workload:
    rng = np.random.default_rng(0)
    scale, bias, mean, var = jax.device_put(
        [*rng.uniform(0.5, 1.5, (4, case.shape[case.axis])).astype("f4")]
    )
    params = {"scale": scale} | ({} if case.norm == "rms" else {"bias": bias - 1})
    state = {"mean": mean, "var": var} if case.norm == "batch" else jax.random.key(0)

    def both(state: Any, params: Any, *arrays: jax.Array) -> Any:
        given, inputs = arrays[: case.outputs], arrays[case.outputs :]
        outputs, pull_back, state = jax.vjp(
            functools.partial(layer, state), params, *inputs, has_aux=True
        )
        # In a model, other layers lie between the two directions.
        outputs, given = jax.lax.optimization_barrier((outputs, given))
        gradients = pull_back(given)
        # x and the residual then have one gradient, which XLA would copy to return it twice.
        return outputs, state, gradients[:2] if case.passes == (4, 8) else gradients

    count = 1 + case.add + backward * case.outputs

    def draw(index: int) -> list[Any]:
        return [state, params, *(_normal(index * count + i, case) for i in range(count))]

    sets = count_sets(count * case.nbytes)
    return Workload(jax.jit(both if backward else layer), draw, sets)


def _normal(seed: int, case: Case) -> jax.Array:
    return _draw(seed, case.shape, case.dtype)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _draw(seed: int, shape: tuple[int, ...], dtype: str) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape).astype(dtype)
