"""Compares a function under `accelerate` with the same function as it is written."""

import functools
import re
import warnings

import jax
import numpy as np
from oracles.batch import assert_close, lower_for_cuda
from oracles.region import draw_gradients, is_float, step
from oracles.row import in_float64

import jax_norm


def accelerated(function):
    """`accelerate`, without its warning for a function that has no norm."""

    def call(*args):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*found no norm")
            return jax_norm.accelerate(function)(*args)

    return call


def run(function, arrays, given):
    return jax.tree.leaves(jax.jit(functools.partial(step, function))(arrays, given))


def in_double(function, arrays, given):
    with in_float64():
        wide = jax.tree.map(lambda a: a.astype(np.float64) if is_float(a) else a, (arrays, given))
        return jax.device_get(run(function, *wide))


def check(function, *arrays, exact=None, tolerance=2e-5, wrap=lambda f: f):
    """Types must be the same, and values and gradients as near to float64's as they were.

    `exact` is the function for float64, if it has casts. `wrap` goes around `accelerate`.
    """
    given = draw_gradients(wrap(function), arrays)
    ours, stock = (run(wrap(f), arrays, given) for f in (accelerated(function), function))
    assert [jax.typeof(a) for a in ours] == [jax.typeof(a) for a in stock]
    expected = in_double(wrap(exact or function), arrays, given)
    for index, (actual, before, right) in enumerate(zip(ours, stock, expected, strict=True)):
        is_finite = np.isfinite(right)
        size = np.abs(right[is_finite]).max(initial=1e-30)
        before = np.asarray(before, np.float64)
        is_finite &= np.isfinite(before)  # A NaN of XLA's own allows no error of ours.
        error = np.abs(before[is_finite] - np.asarray(right)[is_finite]).max(initial=0) / size
        assert_close(actual, right, tolerance + 2 * error, f"array {index}", least_size=1e-30)


def kernels_of(function, *arrays):
    """Our custom calls in the CUDA lowering of forward and backward."""
    ours = functools.partial(step, accelerated(function))
    text = lower_for_cuda(ours, arrays, draw_gradients(function, arrays))
    return re.findall(r"custom_call @jax_norm_(\w+)", text)


def found_in(function, *arrays):
    """The names of `explain`'s rows."""
    return [row.norm for row in jax_norm.explain(function, *arrays).rows]
