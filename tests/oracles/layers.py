"""Compares a framework's layer with its stock one."""

import jax
import jax.numpy as jnp
import numpy as np
from oracles.batch import assert_close, custom_calls, f32

import jax_norm

RNG = np.random.default_rng(0)
X, RESIDUAL = RNG.normal(1, 2, (2, 8, 3, 4, 8)).astype(f32)
MASK = RNG.random(X.shape) < 0.8


def assert_same(actual, expected, roundings=1):
    """Equal trees, dtypes and values. Some stock layers round often in half precision."""
    coarsest = max(float(jnp.finfo(a.dtype).eps) for a in jax.tree.leaves(actual) if is_float(a))

    def compare(a, e):
        assert a.dtype == e.dtype
        if not is_float(a):
            return np.testing.assert_array_equal(a, e)
        tolerance = max(
            2e-5, roundings * (coarsest if roundings > 1 else float(jnp.finfo(a.dtype).eps))
        )
        assert_close(a.real, e.real, tolerance)
        assert_close(a.imag, e.imag, tolerance)

    jax.tree.map(compare, actual, expected)


def is_float(array):
    return jnp.issubdtype(array.dtype, jnp.inexact)


def randomized(tree):
    """Scale 1 and bias 0 would hide faults."""
    rng = np.random.default_rng(1)
    return jax.tree.map(
        lambda a: jnp.asarray(rng.uniform(0.5, 1.5, a.shape), a.dtype) if is_float(a) else a, tree
    )


def gradients_and_results(apply, params, x):
    """`apply(params, x)` gives the output and the new state. Gradients flow through both."""

    def loss(params, x):
        y, state = apply(params, x)
        terms = [y.ravel()[::3], *filter(is_float, jax.tree.leaves(state))]
        return sum(term.real.astype(f32).sum() for term in terms), (y, state)

    return jax.grad(loss, (0, 1), has_aux=True)(params, x)


def step(apply, params, x):
    return jax.jit(lambda *args: gradients_and_results(apply, *args))(params, x)


def pmap_step(apply, params, x):
    def run(params, x):
        return gradients_and_results(apply, params, x)

    return jax.pmap(run, "i", in_axes=(None, 0), backend="cpu")(
        params, x.reshape(4, -1, *x.shape[1:])
    )


def resnet_block(conv, norm, x):
    y = norm(1, conv(1, jax.nn.relu(norm(0, conv(0, x)))))
    return jax.nn.relu(y + norm(2, conv(2, x)))


def assert_is_fused_block(block):
    """A framework's `resnet_block` has the calls of one that is written on the functions."""

    def norm(x, **fused):
        return jax_norm.batch_norm(x, X[0, 0, 0], X[0, 0, 1], **fused)[0]

    @jax_norm.fuse
    def by_hand(x):
        shortcut = norm(x @ X[:, 0, 0])
        return norm(norm(x, activation="relu"), residual=shortcut, activation="relu")

    def calls_of(block):
        calls = custom_calls(jax.value_and_grad(lambda x: block(x).sum()), X)
        return {(name, *map(frozenset, arrays)) for name, *arrays in calls}

    assert calls_of(block) == calls_of(by_hand) != set()
    fused = sorted(row.fused for row in jax_norm.explain(block, X).rows)
    assert fused == [(), ("add", "relu", "shortcut's norm"), ("relu",)]
