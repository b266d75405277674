"""Compares a function under `accelerate` with the same function, rounded after every step.

That is the right result wherever a rounding, an overflow or a NaN decides something, which a
formula in float64 cannot show.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from oracles.as_written import accelerated
from oracles.region import draw_gradients, step

import jax_norm


def results_of(function, arrays, given, **options):
    """The results, followed by the gradients."""
    run = jax.jit(functools.partial(step, function), compiler_options=options)
    return jax.tree.leaves(run(arrays, given))


def check(
    function,
    *arrays,
    tolerance=None,
    outliers=0.0,
    has_kernel=True,
    gradients=True,
    gradient_slack=None,
):
    """Wherever the function's values and gradients are finite, ours are too, and agree.

    Returns the share of its values, and of its gradients, that are finite.

    Args:
      tolerance: Of the largest value in a row. By default a few roundings of x's dtype.
      outliers: The share of each array that may differ by more, as where a norm's last bit
        decides a comparison.
      gradient_slack: The tolerance and the outliers of the gradients, if they have their own.
    """
    if has_kernel:
        assert "kernel" in [row.path for row in jax_norm.explain(function, *arrays).rows]
    tolerance = tolerance or max(4 * float(jnp.finfo(arrays[0].dtype).eps), 1e-4)
    given = draw_gradients(function, arrays)
    # With excess precision, XLA skips some roundings itself.
    expected = results_of(function, arrays, given, xla_allow_excess_precision=False)
    actual = results_of(accelerated(function), arrays, given)
    assert [jax.typeof(a) for a in actual] == [jax.typeof(a) for a in expected]

    shares = []
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        if index >= len(given) and not gradients:
            break
        if index >= len(given) and gradient_slack:
            tolerance, outliers = gradient_slack
        least = float(jnp.finfo(pair[0].dtype).tiny)
        ours, right = (np.atleast_1d(np.asarray(array, np.float64)) for array in pair)
        is_finite = np.isfinite(right)
        assert np.isfinite(ours[is_finite]).all(), f"array {index} is not finite"
        ours, right = (np.where(is_finite, array, 0) for array in (ours, right))
        # A sum of random terms may come out small by chance, and its rounding errors do not.
        size = np.abs(right).max(-1, keepdims=True) + np.median(np.abs(right))
        size += np.sqrt(arrays[0].size / right.size) * (right.size < arrays[0].size)
        differs = np.abs(ours - right) > tolerance * size + least
        assert differs.mean() <= outliers, f"array {index}: {ours[differs]} for {right[differs]}"
        shares.append(is_finite.mean())
    return np.mean(shares[: len(given)]), np.mean(shares[len(given) :] or [0])


def by_hand(kind, x, scale=None, bias=None, epsilon=1e-5):
    """A norm of (samples, positions, channels) with float32 inside, as the stock layers have it."""
    wide = x if x.dtype == jnp.float64 else x.astype(jnp.float32)
    axes = {"batch": tuple(range(x.ndim - 1)), "instance": 1, "group": (1, 3)}.get(kind, -1)
    wide = wide.reshape(*x.shape[:-1], 4, -1) if kind == "group" else wide
    centered = wide if kind == "rms" else wide - wide.mean(axes, keepdims=True)
    variance = jnp.square(centered).mean(axes, keepdims=True)
    y = (centered * jax.lax.rsqrt(variance + epsilon)).reshape(x.shape)
    y = y if scale is None else y * scale
    return (y if bias is None else y + bias).astype(x.dtype)
