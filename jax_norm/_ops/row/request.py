"""One call of layer norm or RMS norm: its checks, its path, and the collapsing of its shapes."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_norm._ops import checks, cost, path
from jax_norm._ops.activation import Activation
from jax_norm._ops.call_names import Kind
from jax_norm._ops.checks import Implementation
from jax_norm._ops.row import dropout, passes, reference
from jax_norm._ops.row.arrays import LIKE_X, PARAMETERS, PER_ROW
from jax_norm._ops.row.as_program import dtype_of_total
from jax_norm._ops.row.reference import Options
from jax_norm._primitive import sharding
from jax_norm._primitive.kernel import Arrays

NOT_LAST = "an axis that is not among x's last"


def run(
    x: Any,
    *,
    centered: bool,
    scale_offset: float,
    activation: Activation,
    epsilon: float,
    dtype: Any,
    implementation: Implementation,
    axis: int | Sequence[int] = -1,
    mask: Any = None,
    dropout_rate: float = 0.0,
    parallel_dropout_rate: float | None = None,
    dropout_key: Any = None,
    residual_dtype: Any = None,
    kind: Kind = "row",
    **given: Any,
) -> tuple[Any, jax.Array]:
    """Returns what `add_layer_norm` does. `given` has the optional arrays, or None for each."""
    x = checks.float_array("x", x)
    if x.ndim == 0:
        raise ValueError("x must have an axis to normalize, got a scalar")
    axes = checks.axes("axis", axis, x.ndim)
    checks.activation(activation)
    checks.implementation(implementation)
    mask = None if mask is None else checks.mask(mask, x.shape)
    inputs = {"x": x} | {
        name: _check_array(name, value, x, axes)
        for name, value in given.items()
        if value is not None
    }

    dtypes = {name: array.dtype for name, array in inputs.items()}
    dtypes["y"] = x.dtype if dtype is None else checks.float_dtype("dtype", dtype)
    if "parallel_scale" in inputs or "parallel_bias" in inputs:
        dtypes["parallel_y"] = dtypes["y"]
    dtypes["sum"] = dtype_of_total(dtypes, residual_dtype)
    rates = _check_rates(dropout_rate, parallel_dropout_rate, "parallel_x" in inputs)
    keys = _check_keys(dropout_key, rates, x)
    if keys is not None and any(map(dropout.threshold, rates)):
        inputs["seeds"] = dropout.row_seeds(keys, x.shape[:-1])
    options = Options(
        centered,
        checks.number("epsilon", epsilon),
        checks.number("scale_offset", scale_offset, at_least=-math.inf),
        activation,
        rates,
        tuple(dtypes.items()),
        kind=kind,
    )

    first = first_of_last_axes(x.shape, axes)
    obstacles = {
        NOT_LAST: first is None,
        "x sharded over a normalized axis": sharding.splits_any(x, axes),
    }
    parameters = [inputs[name].shape for name in PARAMETERS if name in inputs]

    def describe() -> cost.Rows | None:
        """XLA is far slower at dropout."""
        width = math.prod(x.shape[first:])
        tables = max((math.prod(shape[:first]) for shape in parameters), default=0)
        return (
            None
            if "seeds" in inputs
            else cost.Rows(x.size // width, width, x.dtype.itemsize, centered, tables)
        )

    if (
        not path.choose(implementation, x, options.wide, obstacles, describe).reason
        and mask is None
    ):
        assert first is not None
        layout = _Layout.of(x.shape, first, parameters)
        run_path = functools.partial(_run_kernels, options, layout, implementation == "cuda")
    else:
        run_path = functools.partial(_run_plain, options, axes, mask)
    results = sharding.with_auto_axes(run_path, inputs)
    y = (results["y"], results["parallel_y"]) if "parallel_y" in results else results["y"]
    return y, results.get("sum", x)


def _run_plain(options: Options, axes: tuple[int, ...], mask: Any, inputs: Arrays) -> Arrays:
    arrays = {name: sharding.beside(inputs["x"], array) for name, array in inputs.items()}
    return reference.plain(options, arrays, axes, mask)


def _run_kernels(
    options: Options, layout: "_Layout", demands_kernel: bool, inputs: Arrays
) -> Arrays:
    collapsed = {name: layout.collapse(name, array) for name, array in inputs.items()}
    dtypes = tuple((n, collapsed[n].dtype if n in collapsed else d) for n, d in options.dtypes)
    options = dataclasses.replace(options, dtypes=dtypes, shared_axes=len(layout.row_sizes) - 1)
    results = passes.row_norm(collapsed, options, demands_kernel)
    return {name: array.reshape(inputs["x"].shape) for name, array in results.items()}


def _check_array(name: str, value: Any, x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Gives it x's rank."""
    if name in LIKE_X:
        return checks.float_array(name, value, x.shape, "x")
    array = checks.float_array(name, value)
    if name in PER_ROW:
        return checks.broadcastable(name, array, (*x.shape[:-1], 1), "one value a row")
    if array.ndim > len(axes):
        return checks.broadcastable(name, array, x.shape, "x's shape")
    normalized = tuple(x.shape[axis] for axis in axes)
    array = checks.broadcastable(name, array, normalized, "the shape of the normalized axes")
    sizes = dict(zip(axes, array.shape, strict=True))
    return array.reshape([sizes.get(axis, 1) for axis in range(x.ndim)])


def _check_rates(rate: Any, parallel_rate: Any, has_parallel: bool) -> tuple[float, float]:
    first = checks.rate("dropout_rate", rate)
    if parallel_rate is None:
        return first, first if has_parallel else 0.0
    second = checks.rate("parallel_dropout_rate", parallel_rate)
    if not has_parallel:
        raise ValueError("parallel_dropout_rate needs parallel_x")
    return first, second


def _check_keys(value: Any, rates: tuple[float, float], x: jax.Array) -> jax.Array | None:
    if value is None:
        if any(rates):
            name = "dropout_rate" if rates[0] else "parallel_dropout_rate"
            raise ValueError(f"{name} is above 0, so dropout_key must be given")
        return None
    keys = checks.keys("dropout_key", value)
    if keys.shape != x.shape[:-1][: keys.ndim]:
        raise ValueError(
            f"dropout_key must be one key, or have the shape of x's first axes, a start of "
            f"{x.shape[:-1]}, got {keys.shape}"
        )
    return keys


def first_of_last_axes(shape: tuple[int, ...], axes: tuple[int, ...]) -> int | None:
    """Where the normalized axes begin, or None if x would need a transpose to have them last."""
    first = len(shape)
    while first > 0 and (first - 1 in axes or shape[first - 1] == 1):
        first -= 1
    return None if any(shape[axis] != 1 for axis in axes if axis < first) else first


@dataclasses.dataclass(frozen=True)
class _Layout:
    """x's shape, cut into the axes of samples, rows, heads and width.

    Rows are the largest run of axes that share all parameters. Over any other axis that they share,
    parameters are copied.
    """

    samples: tuple[int, ...]
    rows: tuple[int, ...]
    heads: tuple[int, ...]
    width: tuple[int, ...]

    @classmethod
    def of(cls, shape: tuple[int, ...], last: int, parameters: list[tuple[int, ...]]) -> "_Layout":
        """The axes from `last` on are normalized. `parameters` has their shapes."""
        runs = [
            (start, end)
            for start, end in itertools.combinations_with_replacement(range(last + 1), 2)
            if all(size == 1 for parameter in parameters for size in parameter[start:end])
        ]
        start, end = max(runs, key=lambda run: math.prod(shape[run[0] : run[1]]))
        return cls(shape[:start], shape[start:end], shape[end:last], shape[last:])

    @property
    def row_sizes(self) -> tuple[int, ...]:
        """The sizes of the axes of rows. They are not merged, because each may be sharded."""
        return tuple(size for size in self.rows if size != 1) or (1,)

    def collapse(self, name: str, array: jax.Array) -> jax.Array:
        """With one sample there is no axis for it, so that vmap can add to the rows."""
        samples = [size for size in self.samples if size != 1]
        rows, heads, width = self.row_sizes, math.prod(self.heads), math.prod(self.width)
        shape = (*self.samples, *self.rows, *self.heads, *self.width)
        if name in PARAMETERS:
            shape = (*self.samples, *[1] * len(self.rows), *self.heads, *self.width)
            rows = (1,) * len(rows)
        elif name in PER_ROW:
            width = array.shape[-1]
            shape = (*shape[:-1], width)
        if array.shape != shape or name == "row_scale":
            # As float32, so that the copies' gradients are added before they are rounded.
            array = jnp.broadcast_to(array.astype(jnp.float32), shape)
        return array.reshape(*samples, *rows, heads, width)
