"""A region takes a move only where XLA would have copied, and `explain` says so."""

import jax
import jax.numpy as jnp
import pytest
from oracles.batch import custom_calls
from support.moves import draw, moved_in

import jax_norm
from jax_norm._runtime import compiler

(X,) = draw((4, 12, 12, 64))
EVEN, END = ((0, 0), (1, 1), (1, 1), (0, 0)), ((0, 0), (0, 1), (0, 1), (0, 0))


def convolved(y, padding="VALID", stride=1):
    numbers, weights = ("NHWC", "HWIO", "NHWC"), jnp.ones((3, 3, 64, 8))
    return jax.lax.conv_general_dilated(y, weights, [stride] * 2, padding, None, None, numbers)


def pooled(y):
    return jax.lax.reduce_window(y, 0.0, jax.lax.add, (1, 3, 3, 1), (1, 2, 2, 1), "VALID")


AFTER = {
    "batch axes go to the front": (lambda y: y.swapaxes(1, 2) @ X.mT, True),
    "a product with no batch axes": (lambda y: y.swapaxes(1, 2) @ X[0, 0].T, False),
    "a reshape before that product": (lambda y: y.swapaxes(1, 2).reshape(-1, 64) @ X[0, 0].T, True),
    "a pad that cuDNN makes": (lambda y: convolved(jnp.pad(y, EVEN)), False),
    "one that it cannot make": (lambda y: convolved(jnp.pad(y, END)), True),
    "even SAME padding": (lambda y: convolved(y, "SAME"), False),
    "uneven SAME padding": (lambda y: convolved(y, "SAME", 2), True),
    "a pad before a window": (lambda y: pooled(jnp.pad(y, END)), False),
    "a pad that is mostly zeros": (lambda y: jnp.pad(y, [(0, 4), *END[1:]]), False),
    "another use": (lambda y: (y.swapaxes(1, 2), y), False),
    "two that cancel": (lambda y: y.swapaxes(1, 2).swapaxes(1, 2), False),
    "short runs": (lambda y: y.reshape(4, 144, 4, 16).swapaxes(1, 2), False),
}


@pytest.mark.parametrize("name", AFTER)
def test_after(name):
    after, is_taken = AFTER[name]
    assert moved_in(jax_norm.fuse(lambda x: after(jax_norm.layer_norm(x))), X) == [(0, is_taken)]


@pytest.mark.parametrize(
    ("before", "is_taken"),
    [(lambda x: x[:, 6:], True), (lambda x: x[2:], False), (lambda x: x[:, :1], False)],
    ids=["half", "adjacent elements", "a small part, which would keep the rest alive"],
)
def test_slices_before(before, is_taken):
    assert moved_in(jax_norm.fuse(lambda x: jax_norm.layer_norm(before(x))), X) == [(is_taken, 0)]


def both_ways(x):
    return jax_norm.layer_norm(jnp.concatenate([x, 2 * x], -1)).swapaxes(1, 2)


def test_without_nvrtc_the_built_kernel_stays(monkeypatch):
    monkeypatch.setattr(compiler, "why_unavailable", lambda: "it is not installed")
    gradient = jax.grad(lambda x: jax_norm.fuse(both_ways)(x).sum())
    assert [name for name, *_ in custom_calls(gradient, X)] == ["forward", "backward"]


def test_explain():
    (row,) = jax_norm.explain(both_ways, X).rows
    assert (row.path, row.shape) == ("kernel", (4, 12, 12, 128))
    assert row.fused == ("concatenate", "transpose")


@pytest.mark.parametrize(
    ("other", "is_taken"), [(lambda x: x @ X[0, 0].T, True), (convolved, False)]
)
def test_a_concatenation_that_others_read_too(other, is_taken):
    def model(x):
        joined = jnp.concatenate([x[..., :32] + 1, 2 * x[..., :32]], -1)
        return jax_norm.layer_norm(joined), other(joined)

    assert moved_in(jax_norm.fuse(model), X) == [(is_taken, 0)]


def test_explain_slices_that_share_a_gradient():
    def model(x):
        return [jax_norm.rms_norm(half) for half in jnp.split(x, 2, -1)]

    assert [row.fused for row in jax_norm.explain(model, X).rows] == [("split",)] * 2
