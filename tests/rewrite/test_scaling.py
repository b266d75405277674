"""Rewriting is linear in the program's size. This counts executed lines, which time would blur."""

import functools
import sys

import jax
import jax.numpy as jnp
import pytest
from oracles.as_written import accelerated

import jax_norm
from jax_norm._primitive import marker
from jax_norm._rewrite.rewrite import rewrite


def deep(count, x, scale):
    """All norms share the scale, and each of the first half has a skip to one of the second."""
    skips = []
    for _ in range(count // 4):
        x = x + jnp.cumsum(jax.nn.silu(jax_norm.layer_norm(x, scale)) * scale, 0)
        x = jnp.cumsum(jax.nn.silu(jax_norm.batch_norm(x, scale)[0] + x), 0)
        skips.append(x)
    for skip in reversed(skips):
        x = jnp.cumsum(jax_norm.rms_norm(x + skip, scale), 0)
        x = jax_norm.rms_norm(x, scale) * jnp.tanh(x)
    return x


def trace(count):
    with marker.marking():
        return jax.make_jaxpr(deep, 0)(count, jnp.ones((4, 8)), jnp.ones(8))


def lines_to_rewrite(count):
    return lines_of(functools.partial(rewrite, trace(count)))


@pytest.mark.once
def test_ten_times_the_norms_take_ten_times_the_work():
    rewrite(trace(4))
    assert lines_to_rewrite(400) <= 12 * lines_to_rewrite(40)


def lines_of(function):
    """The lines of this package that a call executes."""
    lines = 0

    def count_line(frame, event, argument):
        nonlocal lines
        lines += 1
        return count_line

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: count_line if "jax_norm" in frame.f_code.co_filename else None)
    try:
        function()
    finally:
        sys.settrace(before)
    return lines


def safe_sqrt(q):
    return jnp.where(q == 0, 0, jnp.sqrt(jnp.where(q == 0, 1, q)))


def repeat(count, step, value):
    return functools.reduce(lambda value, _: step(value), range(count), value)


def nested_jit(count):
    """Written out, it has 2 ** count steps."""
    return repeat(count, lambda f: jax.jit(lambda v: f(f(v))), jnp.sin)


def squares(x):
    return jnp.sum(x * x, -1, keepdims=True)


CHAINS = {
    "safe roots": lambda n, x, a: x / (repeat(n, safe_sqrt, squares(x)) + 1e-6),
    "squares of a statistic": lambda n, x, a: x / repeat(n, lambda q: q * q + 1, squares(x)),
    "a statistic used twice": lambda n, x, a: (
        x / repeat(n, lambda q: jnp.sin(q) + jnp.exp(q), squares(x))
    ),
    "before a batch norm": lambda n, x, a: jax_norm.batch_norm(
        repeat(n, lambda v: v + a * (v * v - v), x)
    )[0],
    "after a group norm": lambda n, x, a: repeat(
        n, lambda v: v + a * (v * v - v), jax_norm.group_norm(x, num_groups=2)
    ),
    "before a layer norm": lambda n, x, a: jax.nn.standardize(
        repeat(n, lambda v: v + a * (v * v - v), x)
    ),
    "nested jits": lambda n, x, a: nested_jit(n)(jax.nn.standardize(x)),
}


@pytest.mark.once
@pytest.mark.parametrize("name", CHAINS)
def test_no_chain_takes_exponential_work(name):
    def work(count):
        def loss(x, a):
            return accelerated(functools.partial(CHAINS[name], count))(x, a).sum()

        run = loss if name == "nested jits" else jax.grad(loss, (0, 1))
        return lines_of(lambda: jax.make_jaxpr(run)(jnp.ones((4, 6, 8)), jnp.ones(8)))

    work(1)
    few, many = work(5), work(10)
    assert many <= 4 * few and work(40) <= 16 * many
