"""Batch norm's public functions: they check arguments, choose a path and collapse shapes."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_norm._batch import reference, stages
from jax_norm._core import checks, path, sharding, varying
from jax_norm._core.activation import Activation, activate
from jax_norm._core.checks import Implementation
from jax_norm._core.kernel import Arrays
from jax_norm._core.marker import marked
from jax_norm._core.moments import Moments, measure
from jax_norm._core.sync import Sync


@marked
def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    feature_axes: int | Sequence[int] = -1,
    residual: ArrayLike | None = None,
    activation: Activation = None,
    mask: ArrayLike | None = None,
    axis_name: Hashable | Sequence[Hashable] | None = None,
    axis_index_groups: Sequence[Sequence[int]] | None = None,
    epsilon: float = 1e-5,
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, Moments]:
    """Computes `activation(norm(x) * scale + bias + residual)` with the batch's own statistics.

    Args:
      x: A float32, bfloat16, float16 or float64 array of any rank.
      scale: Has the shape of x's feature axes, and is float32 or of x's dtype. Optional.
      bias: As `scale`.
      feature_axes: The axes that keep statistics of their own. All others are reduced.
      residual: An array of x's shape, added before the activation.
      activation: None, "relu" or "silu".
      mask: Broadcasts to x, and selects what enters the statistics. All of x is normalized.
      axis_name: An axis of pmap, shard_map or vmap, or several, over which to share statistics.
      axis_index_groups: Equally long lists of indices on that axis, each with its own statistics.
      epsilon: Added to the variance.
      dtype: The output's. By default it is x's.
      implementation: "cuda" demands a kernel, "xla" takes plain JAX, and None chooses.

    Returns:
      The output, and the statistics for `update_running_stats`. Both are differentiable.
    """
    given = {"scale": scale, "bias": bias, "residual": residual}
    norm = _Request.check(x, given, feature_axes, activation, epsilon, dtype, implementation)
    sync = Sync.create(axis_name, axis_index_groups)
    selected = None if mask is None else checks.mask(mask, norm.x.shape)

    if norm.uses_kernels(has_mask=mask is not None):
        results = norm.run_kernels(sync)
        return results["y"], norm.moments(results, sync)

    # One cast for both uses of x, so that its gradient is rounded once.
    wide = varying.unify({"x": norm.x}, also=sync.names if sync else ())["x"].astype(norm.wide)
    moments = measure(wide, norm.reduced_axes, selected)
    moments = Moments(*(moment.squeeze(norm.reduced_axes) for moment in moments))
    if sync:
        moments = sync.merge(moments)
    return norm.run_plain(wide, mean=moments.mean, var=moments.var), moments


@marked
def batch_norm_inference(
    x: ArrayLike,
    mean: ArrayLike,
    var: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    feature_axes: int | Sequence[int] = -1,
    residual: ArrayLike | None = None,
    activation: Activation = None,
    epsilon: float = 1e-5,
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`batch_norm` with given statistics. It is differentiable in every array, these included.

    `mean` and `var` have the shape of x's feature axes, and are float32 or of x's dtype.
    """
    given = {
        "mean": checks.array("mean", mean),
        "var": checks.array("var", var),
        "scale": scale,
        "bias": bias,
        "residual": residual,
    }
    norm = _Request.check(x, given, feature_axes, activation, epsilon, dtype, implementation)
    return norm.run_kernels(sync=None)["y"] if norm.uses_kernels() else norm.run_plain(norm.x)


def batch_norm_with_twin(
    x: jax.Array,
    *,
    feature_axes: int | Sequence[int],
    activation: Activation,
    epsilon: float,
    dtype: DTypeLike | None,
    implementation: Implementation,
    **given: Any,
) -> tuple[jax.Array, Moments, jax.Array]:
    """For `fuse`: add+ReLU on the kernels, unsynced, which returns y twice.

    Each then has a gradient of its own, and the backward kernel adds the two.
    """
    arrays = {name: given.get(name) for name in ("scale", "bias", "residual")}
    norm = _Request.check(x, arrays, feature_axes, activation, epsilon, dtype, implementation)
    results = norm.run_kernels(sync=None, has_twin=True)
    return results["y"], norm.moments(results, sync=None), results["twin"]


@dataclasses.dataclass(frozen=True)
class _Request:
    """The checked arguments that both functions have."""

    x: jax.Array
    residual: jax.Array | None
    per_feature: Arrays
    feature_axes: tuple[int, ...]
    activation: Activation
    epsilon: float
    dtype: np.dtype
    implementation: Implementation

    @classmethod
    def check(
        cls,
        x: ArrayLike,
        given: dict[str, ArrayLike | None],
        feature_axes: int | Sequence[int],
        activation: Activation,
        epsilon: float,
        dtype: DTypeLike | None,
        implementation: Implementation,
    ) -> "_Request":
        array = checks.float_array("x", x)
        axes = checks.axes("feature_axes", feature_axes, array.ndim)
        shape = tuple(array.shape[axis] for axis in axes)
        checks.activation(activation)
        checks.implementation(implementation)
        present = {name: value for name, value in given.items() if value is not None}
        residual = present.pop("residual", None)
        return cls(
            array,
            None
            if residual is None
            else checks.float_array("residual", residual, array.shape, "x"),
            {name: checks.parameter(name, value, shape, array) for name, value in present.items()},
            axes,
            activation,
            checks.number("epsilon", epsilon),
            array.dtype if dtype is None else checks.float_dtype("dtype", dtype),
            implementation,
        )

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return tuple(self.x.shape[axis] for axis in self.feature_axes)

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(self.x.ndim) if axis not in self.feature_axes)

    @property
    def unrounded(self) -> np.dtype:
        """The output's dtype, widened until it holds the residual."""
        if self.residual is None:
            return self.dtype
        return checks.promote(self.dtype, self.residual.dtype)

    @property
    def wide(self) -> np.dtype:
        """The dtype of the arithmetic."""
        return checks.promote(self.x.dtype, self.unrounded, jnp.float32)

    def collapsed_shape(self) -> tuple[int, int, int] | None:
        """(outer, channels, inner), unless a reduced axis lies between feature axes."""
        shape = self.x.shape
        real = [axis for axis in self.feature_axes if shape[axis] != 1]
        first, end = (real[0], real[-1] + 1) if real else (0, 0)
        if any(shape[axis] != 1 for axis in self.reduced_axes if first < axis < end):
            return None
        return math.prod(shape[:first]), math.prod(shape[first:end]), math.prod(shape[end:])

    def uses_kernels(self, has_mask: bool = False) -> bool:
        obstacles = {
            "feature_axes that are not adjacent": self.collapsed_shape() is None,
            "x sharded over any axis but a leading batch axis": sharding.splits_any(
                self.x, [*range(1, self.x.ndim), *self.feature_axes]
            ),
        }
        return path.uses_kernels(self.implementation, self.wide, has_mask, obstacles)

    def moments(self, results: Arrays, sync: Sync | None) -> Moments:
        count = math.prod(self.x.shape[axis] for axis in self.reduced_axes)
        counts = jnp.full(self.feature_shape, count * (sync.size if sync else 1.0), jnp.float32)
        return Moments(results["mean"], results["var"], counts)

    def run_kernels(self, sync: Sync | None, has_twin: bool = False) -> Arrays:
        arrays = {"x": self.x, **self.per_feature}
        if self.residual is not None:
            arrays["residual"] = self.residual
        return sharding.with_auto_axes(functools.partial(self._run_kernels, sync, has_twin), arrays)

    def _run_kernels(self, sync: Sync | None, has_twin: bool, arrays: Arrays) -> Arrays:
        shape = self.collapsed_shape()
        assert shape is not None
        dtype = reference.kernel_dtype(self.x.dtype, self.unrounded)
        inputs = {"x": arrays["x"].reshape(shape)}
        if "residual" in arrays:
            inputs["residual"] = arrays["residual"].astype(dtype).reshape(shape)
        for name in self.per_feature:
            array = arrays[name]
            is_moment = name in ("mean", "var")
            inputs[name] = (array.astype(jnp.float32) if is_moment else array).reshape(shape[1])

        options = reference.Options(
            self.epsilon, self.activation, dtype, "mean" in inputs, has_twin
        )
        results = stages.batch_norm(inputs, options, sync, self.implementation == "cuda")
        return {
            name: array.reshape(self.x.shape).astype(self.dtype)
            if name in ("y", "twin")
            else array.reshape(self.feature_shape)
            for name, array in results.items()
        }

    def run_plain(self, x: jax.Array, **moments: jax.Array) -> jax.Array:
        spread = {
            name: sharding.beside(x, jnp.expand_dims(array.astype(self.wide), self.reduced_axes))
            for name, array in (self.per_feature | moments).items()
        }
        z = reference.preactivation(self.epsilon, x, **spread, residual=self.residual)
        return activate(z, self.activation).astype(self.dtype)
