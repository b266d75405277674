"""One call of group norm or instance norm: its checks, its path, and the collapsing of shapes."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_norm._ops import checks, cost, path
from jax_norm._ops.activation import Activation, activate
from jax_norm._ops.batch import reference as batch
from jax_norm._ops.broadcasting import fill
from jax_norm._ops.call_names import kind_of_group_norm
from jax_norm._ops.checks import Implementation
from jax_norm._ops.group import passes
from jax_norm._ops.moments import measure
from jax_norm._ops.row import request as row
from jax_norm._primitive import sharding
from jax_norm._primitive.kernel import Arrays
from jax_norm._region.elementwise import rsqrt


def run(
    x: Any,
    *,
    num_groups: int | None,
    feature_axis: int,
    activation: Activation,
    mask: Any,
    epsilon: float,
    dtype: Any,
    implementation: Implementation,
    **given: Any,
) -> jax.Array:
    """`given` has the per-channel arrays, or None for each."""
    x = checks.float_array("x", x)
    if np.iterable(feature_axis):
        raise TypeError(f"feature_axis must be an int, got {feature_axis!r}")
    (axis,) = checks.axes("feature_axis", feature_axis, x.ndim)
    channels = x.shape[axis]
    if num_groups and channels % num_groups:
        raise ValueError(f"num_groups must divide x's {channels} channels, got {num_groups}")
    checks.activation(activation)
    checks.implementation(implementation)
    mask = None if mask is None else checks.mask(mask, x.shape)
    parameters = {n: _check_parameter(n, p, x, axis) for n, p in given.items() if p is not None}
    dtype = x.dtype if dtype is None else checks.float_dtype("dtype", dtype)
    group = max(channels // num_groups, 1) if num_groups else 1
    options = batch.Options(checks.number("epsilon", epsilon), activation, dtype, group=group)

    wide = checks.promote(jnp.float32, x.dtype, dtype, *(p.dtype for p in parameters.values()))
    is_split = sharding.splits_any(x, range(min(axis, 1), x.ndim))
    obstacles = {"x sharded over any axis but the batch": is_split}
    samples = x.shape[0] if axis else 1
    shape = samples, math.prod(x.shape[1:axis]), channels, math.prod(x.shape[axis + 1 :])
    # On the row kernels, a sample's own parameters would grow to x's size.
    is_shared = (
        all(array.shape[0] == 1 for array in parameters.values()) and "pre_bias" not in parameters
    )
    may_be_rows = mask is None and (is_shared or shape[1] == shape[3] == 1)
    norm = cost.Slabs(shape, x.dtype.itemsize, group, bool(parameters))
    choice = path.choose(implementation, x, wide, obstacles, lambda: norm, may_be_rows)
    if choice.reason or mask is not None or x.size == 0:

        def run_path(x: jax.Array, parameters: Arrays) -> jax.Array:
            return _run_plain(x.astype(wide), axis, parameters, mask, options)
    else:
        run_kernels = _run_rows if choice.as_rows else _run_slabs

        def run_path(x: jax.Array, parameters: Arrays) -> jax.Array:
            return run_kernels(x.reshape(shape), parameters, options, implementation).reshape(
                x.shape
            )

    def run_all(arrays: Arrays) -> Arrays:
        own = {name: arrays[name] for name in parameters}
        return {"y": run_path(arrays["x"], _modulate(own, wide))}

    return sharding.with_auto_axes(run_all, {"x": x, **parameters})["y"]


def _check_parameter(name: str, value: Any, x: jax.Array, axis: int) -> jax.Array:
    """Gives it the shape (samples or 1, channels)."""
    array, channels = checks.float_array(name, value), x.shape[axis]
    samples = x.shape[0] if axis else 1
    for rows in (1, samples):
        if array.shape in ((channels,), (rows, channels), _broadcast_shape(x, axis, rows)):
            return array.reshape(rows, channels)
    raise ValueError(
        f"{name} must have the shape ({channels},) for x's {channels} channels, or "
        f"{(samples, channels)} for each sample, got {array.shape}"
    )


def _broadcast_shape(x: jax.Array, axis: int, rows: int) -> tuple[int, ...]:
    sizes = {0: rows, axis: x.shape[axis]}
    return tuple(sizes.get(i, 1) for i in range(x.ndim))


def _modulate(parameters: Arrays, wide: np.dtype) -> Arrays:
    """Folds post_scale and post_bias into scale and bias."""
    result = {n: p for n, p in parameters.items() if n not in ("post_scale", "post_bias")}
    if "post_scale" in parameters:
        factor = parameters["post_scale"].astype(wide)
        scaled = {n: result[n].astype(wide) * factor for n in ("scale", "bias") if n in result}
        result |= {"scale": factor} | scaled
    if "post_bias" in parameters:
        term = parameters["post_bias"].astype(wide)
        result["bias"] = result["bias"].astype(wide) + term if "bias" in result else term
    return result


def _run_slabs(
    x: jax.Array, parameters: Arrays, options: batch.Options, implementation: Implementation
) -> jax.Array:
    own = dataclasses.replace(options, dtype=batch.kernel_dtype(x.dtype, options.dtype))
    y = passes.group_norm({"x": x, **parameters}, own, implementation == "cuda")
    return y.astype(options.dtype)


def _run_rows(
    x: jax.Array, parameters: Arrays, options: batch.Options, implementation: Implementation
) -> jax.Array:
    """A group whose elements are adjacent in memory is a row of layer norm."""
    sample, groups = x.shape[1:], x.shape[2] // options.group

    def as_rows(array: jax.Array) -> jax.Array:
        return fill(array, (len(array), *sample)).reshape(len(array), groups, -1)

    kind = kind_of_group_norm(options.group, x.shape[-1])
    x = as_rows(x)
    arrays: dict[str, Any] = {n: as_rows(p[:, None, :, None]) for n, p in parameters.items()}
    term = arrays.pop("pre_bias", None)
    with path.recording(weighs=False):  # The choice has been made.
        return row.run(
            x,
            residual=None if term is None else jnp.broadcast_to(term.astype(jnp.float32), x.shape),
            **arrays,
            centered=True,
            scale_offset=0.0,
            activation=options.activation,
            epsilon=options.epsilon,
            dtype=options.dtype,
            implementation=implementation,
            kind=kind,
        )[0]


def _run_plain(
    x: jax.Array, axis: int, parameters: Arrays, mask: jax.Array | None, options: batch.Options
) -> jax.Array:
    """Arithmetic has x's dtype."""
    broadcast = {
        name: sharding.beside(
            x, array.astype(x.dtype).reshape(_broadcast_shape(x, axis, array.shape[0]))
        )
        for name, array in parameters.items()
    }
    x += broadcast.pop("pre_bias", 0)
    grouped = (*x.shape[:axis], x.shape[axis] // options.group, options.group, *x.shape[axis + 1 :])
    reduced = tuple(i for i in range(1, len(grouped)) if i != axis)
    selected = None if mask is None else jnp.broadcast_to(mask, x.shape).reshape(grouped)
    mean, var, _ = measure(x.reshape(grouped), reduced, selected)
    normalized = (x.reshape(grouped) - mean) * rsqrt(var + options.epsilon)
    z = normalized.reshape(x.shape) * broadcast.get("scale", 1) + broadcast.get("bias", 0)
    return activate(z, options.activation).astype(options.dtype)
