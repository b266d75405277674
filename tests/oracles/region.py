"""Compares a function under `fuse` with the same function, unfused, in float64.

The function takes `norm(kind, x, scale, bias)` and then its arrays.
"""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
from oracles.batch import assert_close
from oracles.row import in_float64

import jax_norm


def formula(kind, x, scale=None, bias=None, epsilon=1e-5, mask=None, axis=-1, groups=None):
    """For batch, group and instance norm, `axis` is that of the channels."""
    shape, axes, axis = x.shape, axis, np.ravel(axis)[-1] % x.ndim
    mask = jnp.broadcast_to(True if mask is None else mask, shape)
    axes = axes if kind in ("layer", "rms") else (*range(axis), *range(axis + 1, x.ndim))
    if kind in ("group", "instance"):
        grouped = (*shape[:axis], groups or shape[axis], -1, *shape[axis + 1 :])
        x, mask = x.reshape(grouped), mask.reshape(grouped)
        axes = tuple(i for i in range(1, x.ndim) if i != axis)

    def average(values):
        count = jnp.maximum(mask.sum(axes, keepdims=True), 1)
        return jnp.where(mask, values, 0).sum(axes, keepdims=True) / count

    def along(parameter):
        return (
            parameter.reshape(-1, *[1] * (len(shape) - 1 - axis))
            if parameter.ndim == 1
            else parameter
        )

    mean = 0 if kind == "rms" else average(x)
    variance = average(jnp.square(x - mean))
    y = ((x - mean) / jnp.sqrt(variance + epsilon)).reshape(shape)
    y = y * (1 if scale is None else along(scale)) + (0 if bias is None else along(bias))
    return (y, mean.ravel(), variance.ravel()) if kind == "batch" else y


def our_norm(implementation):
    def norm(kind, *arrays, groups=None, **options):
        if kind not in ("layer", "rms"):
            options["feature_axes" if kind == "batch" else "feature_axis"] = options.pop("axis", -1)
        options |= {"num_groups": groups} if kind == "group" else {}
        y = getattr(jax_norm, f"{kind}_norm")(*arrays, **options, implementation=implementation)
        return (y[0], y[1].mean, y[1].var) if kind == "batch" else y

    return norm


def fused(function, implementation=None):
    return jax_norm.fuse(functools.partial(function, our_norm(implementation)))


def is_float(array):
    return jnp.issubdtype(array.dtype, jnp.floating)


def step(function, arrays, given):
    """The results, and the gradients of the float arrays."""
    moving = {i: array for i, array in enumerate(arrays) if is_float(array)}

    def run(moved):
        return jax.tree.leaves(function(*(moved.get(i, a) for i, a in enumerate(arrays))))

    results, pull_back = jax.vjp(run, moving)
    return results, pull_back([g.astype(y.dtype) for g, y in zip(given, results, strict=True)])[0]


def draw_gradients(function, arrays):
    rng, types = np.random.default_rng(1), jax.tree.leaves(jax.eval_shape(function, *arrays))
    return [np.asarray(rng.normal(size=own.shape)).astype(own.dtype) for own in types]


def check(function, *arrays, implementation=None, tolerance=2e-5, wrap=lambda f: f, program=None):
    """`program` takes the place of the function under `fuse`, if it is given."""
    ours = wrap(program or fused(function, implementation))
    unfused = functools.partial(function, our_norm("xla"))
    types = jax.tree.leaves(jax.eval_shape(wrap(unfused), *arrays))
    given = draw_gradients(ours, arrays)
    results, gradients = jax.jit(functools.partial(step, ours))(arrays, given)
    assert [(y.shape, y.dtype) for y in results] == [(y.shape, y.dtype) for y in types]
    with in_float64():
        wide = jax.tree.map(lambda a: a.astype(np.float64) if is_float(a) else a, (arrays, given))
        exact = wrap(functools.partial(function, formula))
        expected = jax.device_get(jax.jit(functools.partial(step, exact))(*wide))
    assert_close(tuple(results), tuple(expected[0]), tolerance, "result")
    for i, gradient in gradients.items():
        # A sum of random terms may come out small by chance, and its rounding errors do not.
        typical = math.sqrt(max(arrays[0].size / gradient.size, 1))
        assert_close(gradient, expected[1][i], tolerance, f"gradient {i}", typical)
        assert gradient.dtype == arrays[i].dtype


def assert_takes_all(function, *arrays):
    """Nothing of x's size is computed beside the one region."""
    eqns = jax.make_jaxpr(fused(function))(*arrays).eqns
    large = [
        e for e in eqns if max(var.aval.size for var in e.invars + e.outvars) >= arrays[0].size
    ]
    assert [eqn.primitive.name for eqn in large] == ["jax_norm"]


def check_all_taken(function, *arrays, **options):
    assert_takes_all(function, *arrays)
    check(function, *arrays, **options)


def cast(array, dtype):
    """`astype`, except in the float64 formula, which never rounds."""
    return array if array.dtype == np.float64 else array.astype(dtype)


def left_to_xla(text, size):
    """The operations of a lowered program that compute on at least so many elements."""
    harmless = "custom_call|optimization_barrier|reshape|call|return"
    lines = re.findall(rf"= stablehlo\.(?!{harmless})(\w+)(.*)", text)
    shapes = ((name, re.findall(r"tensor<((?:\d+x)+)", rest)) for name, rest in lines)
    return {
        name
        for name, found in shapes
        if any(math.prod(map(int, shape.split("x")[:-1])) >= size for shape in found)
    }


def forward_mode(f):
    return lambda x, r, s: jax.jvp(f, (x, r, s), (r, x, s))


def gradient(f):
    return jax.grad(lambda *arrays: jnp.sin(f(*arrays)[0]).sum(), (0, 1, 2))


def scanned(f):
    return lambda x, r, s: jax.lax.scan(lambda c, s: (f(*c, s), None), (x, r), jnp.stack([s, -s]))[
        0
    ]


WRAPS = {
    "vmap": lambda f: jax.vmap(f, (1, 1, None)),
    "vmap twice": lambda f: jax.vmap(jax.vmap(f, (0, None, None)), (0, 0, None)),
    "vmap of the scale": lambda f: lambda x, r, s: jax.vmap(f, (None, None, 0))(x, r, r[0, :3] + s),
    "vmap of grad": lambda f: jax.vmap(gradient(f), (0, 0, None)),
    "scan": scanned,
    "checkpoint": jax.checkpoint,
    "jvp": forward_mode,
    "second derivatives": gradient,
    "Hessian times a vector": lambda f: forward_mode(gradient(f)),
}


def turn_halves(y, sines, cosines):
    a, b = jnp.split(y, 2, -1)
    return jnp.concatenate([a * cosines - b * sines, b * cosines + a * sines], -1)


def rotate_half(y, sines, cosines):
    half = y.shape[-1] // 2
    sines, cosines = (jnp.concatenate([table, table], -1) for table in (sines, cosines))
    return y * cosines + jnp.concatenate([-y[..., half:], y[..., :half]], -1) * sines


def turn_neighbours(y, sines, cosines):
    a, b = y[..., ::2], y[..., 1::2]
    return jnp.stack([a * cosines - b * sines, b * cosines + a * sines], -1).reshape(y.shape)


def turn_pairs(y, sines, cosines):
    pairs = y.reshape(*y.shape[:-1], -1, 2)
    a, b = pairs[..., 0], pairs[..., 1]
    return jnp.stack([a * cosines - b * sines, b * cosines + a * sines], -1).reshape(y.shape)


def rotate_every_two(y, sines, cosines):
    sines, cosines = (jnp.repeat(table, 2, -1) for table in (sines, cosines))
    return y * cosines + jnp.stack([-y[..., 1::2], y[..., ::2]], -1).reshape(y.shape) * sines


ROPES = [turn_halves, rotate_half, turn_neighbours, turn_pairs, rotate_every_two]


def rope(spelling, y, sines, cosines):
    """The tables may cover only the first columns."""
    columns = 2 * sines.shape[-1]
    if columns == y.shape[-1]:
        return spelling(y, sines, cosines)
    return jnp.concatenate([spelling(y[..., :columns], sines, cosines), y[..., columns:]], -1)
