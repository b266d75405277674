"""`fuse` takes an activation for what it and its derivatives compute, not for its name."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import relu, sigmoid, silu
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from oracles.batch import assert_close, f32
from support.fuse_cases import S, X, assert_same, batch, fused_by, layer
from support.regions import is_generated

import jax_norm
from jax_norm import fuse


def with_rule(function, slope, value=None):
    """`function`, with a rule that returns `value(x)` and `slope(x, tangent)`."""
    custom = jax.custom_jvp(function)
    custom.defjvp(lambda xs, tangents: ((value or custom)(*xs), slope(*xs, *tangents)))
    return custom


def with_vjp(function):
    custom = jax.custom_vjp(function)
    custom.defvjp(lambda x: (function(x), None), lambda _, gradient: (gradient,))
    return custom


def straight(x, tangent):
    return tangent


def step(x, tangent):
    return jnp.where(x > 0, tangent, 0)


def named(name, function):
    function.__name__ = function.__qualname__ = name
    return function


def leaky(slope):
    return with_rule(relu, lambda x, tangent: jnp.where(x > 0, tangent, slope * tangent))


STRAIGHT_THROUGH = with_rule(relu, straight)
STEEP_IDENTITY = with_rule(lambda x: x, lambda x, tangent: 2 * tangent)

OTHERS = {
    "straight-through": STRAIGHT_THROUGH,
    "jit of a rule": jax.jit(STRAIGHT_THROUGH),
    "rule on a jit": with_rule(jax.jit(relu), straight),
    "slope 1 at 0": with_rule(relu, lambda x, tangent: jnp.where(x >= 0, tangent, 0)),
    "clipped far out": with_rule(relu, lambda x, t: jnp.where(x > 1e6, 0, step(x, t))),
    "closes over a number": leaky(0.25),
    "closes over an array": leaky(S),
    "rule with another value": with_rule(relu, step, lambda x: relu(x) + 1),
    "second derivative of the value": with_rule(relu, step, STRAIGHT_THROUGH),
    "second derivative of the slope": with_rule(relu, lambda x, t: step(x, STEEP_IDENTITY(t))),
    "relu's rule on another value": with_rule(jnp.abs, step, relu),
    "vjp of relu": with_vjp(relu),
    "rule on silu": with_rule(silu, straight),
    "vjp of silu": with_vjp(silu),
    "rule on sigmoid": lambda y: y * with_rule(sigmoid, straight)(y),
    "vjp of sigmoid": jax.jit(lambda y: y * with_vjp(sigmoid)(y)),
    "constant sigmoid": jax.jit(lambda y: y * jax.lax.stop_gradient(sigmoid(y))),
    "named relu": jax.jit(named("relu", lambda y: jnp.maximum(y, 0))),
    "named silu": jax.jit(named("silu", lambda y: y * sigmoid(1.702 * y))),
    "jit of more": jax.jit(lambda y: 2 * relu(y)),
    "jit that drops it": jax.jit(lambda y: (relu(y), y)[1]),
    "jit of the sigmoid alone": jax.jit(lambda y: ((s := sigmoid(y)) * y, s)[1]),
}

SAME = {
    "jit of a jit": (jax.jit(jax.jit(relu)), "relu"),
    "relu's rule again": (with_rule(relu, step), "relu"),
    "relu by hand": (with_rule(lambda x: jnp.maximum(x, 0), step), "relu"),
    "swish": (jax.nn.swish, "silu"),
    "jit of the sigmoid": (lambda y: jax.jit(sigmoid)(y) * y, "silu"),
}


def after_norm(activation):
    return lambda x, s: activation(layer(x, s))


@pytest.mark.parametrize("name", OTHERS)
def test_other_functions_are_not_taken_for_a_built_activation(name):
    """They get a generated kernel, or stay with XLA."""
    function = fuse(lambda x, s: OTHERS[name](batch(x, s)))
    assert is_generated(function, X, S) or fused_by(function, X, S) == [""]


@pytest.mark.parametrize("name", SAME)
def test_the_same_function_is_fused(name):
    activation, expected = SAME[name]
    assert fused_by(after_norm(activation), X, S) == [expected]
    assert_same(after_norm(activation), X, S)


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_a_rule_that_differs_only_in_a_higher_derivative(depth):
    activation = STRAIGHT_THROUGH
    for _ in range(depth):
        activation = with_rule(relu, step, activation)
    assert fused_by(after_norm(activation), X, S) == [""]


def test_straight_through_against_float64(implementation):
    scale, bias, given = np.random.default_rng(1).normal(size=(3, 8)).astype(f32)

    def loss(x, scale, bias):
        y = jax_norm.layer_norm(x, scale, bias, implementation=implementation)
        return (STRAIGHT_THROUGH(y) * given).sum()

    x, g = X.astype(np.float64), given.astype(np.float64) * scale
    std = np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    normalized = (x - x.mean(-1, keepdims=True)) / std
    dx = (g - g.mean() - normalized * (g * normalized).mean(-1, keepdims=True)) / std
    expected = dx, given * normalized.sum((0, 1)), given * 24.0
    assert_close(jax.jit(jax.grad(fuse(loss), (0, 1, 2)))(X, scale, bias), expected, 2e-5)


def test_a_rule_with_two_results_holds_in_second_derivatives_too():
    @jax.custom_jvp
    def pair(y):
        return jnp.sin(y), jnp.cos(y)

    @pair.defjvp
    def rule(primals, tangents):
        first, second = pair(*primals)
        return (first, second), (2 * second * tangents[0], 3 * first * tangents[0])

    function = after_norm(jax.jit(lambda y: pair(y)[0]))
    assert is_generated(fuse(function), X, S)
    assert_same(function, X, S)
    assert_same(function, X, S, wrap=lambda f: jax.grad(lambda x, s: f(x, s).sum(), 1))


def test_a_rule_that_closes_over_a_traced_value():
    def function(x, s, slope):
        return leaky(slope)(layer(x, s))

    assert_close(jax.jit(fuse(function))(X, S, S), function(X, S, S), 2e-5)
    assert fused_by(function, X, S, S) == [""]
    eager = jax.grad(lambda x: function(x, S, S).sum())(X)
    assert_close(jax.grad(lambda x: fuse(function)(x, S, S).sum())(X), eager, 2e-5)


def test_a_rule_that_raises_does_so_only_in_a_gradient():
    def refuse(x, tangent):
        raise NotImplementedError("forward only")

    function = after_norm(with_rule(relu, refuse))
    assert_close(fuse(function)(X, S), relu(layer(X, S)), 2e-5)
    with pytest.raises(NotImplementedError, match="forward only"):
        jax.grad(lambda x: fuse(function)(x, S).sum())(X)


def test_an_effect_is_kept():
    seen = []

    @jax.jit
    def noisy(y):
        jax.debug.callback(lambda: seen.append(True))
        return relu(y)

    jax.block_until_ready(fuse(after_norm(noisy))(X, S))
    jax.effects_barrier()
    assert seen == [True]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("check_vma", [True, False, None], ids=["vma", "no vma", "jit"])
@pytest.mark.parametrize(
    ("activation", "generates"), [(relu, False), (leaky(0.25), True)], ids=["relu", "leaky"]
)
def test_on_a_mesh(kind, check_vma, activation, generates):
    function = jax.vmap(after_norm(activation), (0, None))
    if check_vma is not None:
        specs = {"in_specs": (P("a"), P()), "out_specs": P("a")}
        function = jax.shard_map(function, **specs, check_vma=check_vma)
    with jax.set_mesh(jax.make_mesh((2,), ("a",), (kind,), devices=jax.devices("cpu")[:2])):
        x = jax.device_put(X, P("a"))
        assert (is_generated(fuse(function), x, S)) == generates
        assert_same(function, x, S)
