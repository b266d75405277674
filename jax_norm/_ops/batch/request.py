"""One call of batch norm: its checks, its path, and the collapsing of its shapes."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_norm._ops import checks, cost, path
from jax_norm._ops.activation import Activation, activate
from jax_norm._ops.batch import passes, reference, relu_mask
from jax_norm._ops.batch.arrays import MOMENTS
from jax_norm._ops.checks import Implementation
from jax_norm._ops.moments import Moments
from jax_norm._ops.sync import Sync
from jax_norm._primitive import sharding
from jax_norm._primitive.kernel import Arrays


@dataclasses.dataclass(frozen=True)
class Request:
    """The checked arguments that training and inference both have."""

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
        activation: Any,
        epsilon: float,
        dtype: DTypeLike | None,
        implementation: Implementation,
    ) -> "Request":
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

    def uses_kernels(self, sync: Sync | None = None) -> bool:
        def describe() -> cost.Slabs | None:
            shape = 1, *(self.collapsed_shape() or ())
            return (
                None
                if sync
                else cost.Slabs(shape, self.x.dtype.itemsize, 1, bool(self.per_feature))
            )

        obstacles = {
            "feature_axes that are not adjacent": self.collapsed_shape() is None,
            "x sharded over any axis but a leading batch axis": sharding.splits_any(
                self.x, [*range(1, self.x.ndim), *self.feature_axes]
            ),
        }
        return not path.choose(self.implementation, self.x, self.wide, obstacles, describe).reason

    def moments(self, results: Arrays, sync: Sync | None) -> Moments:
        count = math.prod(self.x.shape[axis] for axis in self.reduced_axes)
        counts = jnp.full(self.feature_shape, count * (sync.size if sync else 1.0), jnp.float32)
        return Moments(results["mean"], results["var"], counts)

    def run_kernels(self, sync: Sync | None, has_shortcut: bool = False) -> Arrays:
        arrays = {"x": self.x, **self.per_feature}
        if self.residual is not None:
            arrays["residual"] = self.residual
        return sharding.with_auto_axes(
            functools.partial(self._run_kernels, sync, has_shortcut), arrays
        )

    def _run_kernels(self, sync: Sync | None, has_shortcut: bool, arrays: Arrays) -> Arrays:
        shape = self.collapsed_shape()
        assert shape is not None
        dtype = reference.kernel_dtype(self.x.dtype, self.unrounded)
        inputs = {"x": arrays["x"].reshape(shape)}
        if "residual" in arrays:
            inputs["residual"] = arrays["residual"].astype(dtype).reshape(shape)
        for name in self.per_feature:
            array = arrays[name]
            is_moment = name in MOMENTS
            inputs[name] = (array.astype(jnp.float32) if is_moment else array).reshape(shape[1])

        has_mask = "residual" in inputs and self.activation == "relu"
        options = reference.Options(
            self.epsilon,
            self.activation,
            dtype,
            frozen="mean" in inputs,
            has_shortcut=has_shortcut,
            tiled_mask=has_mask
            and relu_mask.should_be_tiled(*shape, sharding.count_devices(inputs["x"])),
        )
        results = passes.batch_norm(inputs, options, sync, self.implementation == "cuda")
        y = results.pop("y").reshape(self.x.shape).astype(self.dtype)
        return {"y": y} | {
            name: array.reshape(self.feature_shape) for name, array in results.items()
        }

    def run_plain(self, x: jax.Array, **moments: jax.Array) -> jax.Array:
        per_feature = {
            name: sharding.beside(x, jnp.expand_dims(array.astype(self.wide), self.reduced_axes))
            for name, array in (self.per_feature | moments).items()
        }
        z = reference.preactivation(self.epsilon, x, **per_feature, residual=self.residual)
        return activate(z, self.activation).astype(self.dtype)
