"""What works without `accelerate` works with it: contexts, rarer transforms, and any result."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify, compute_on, jet
from jax.experimental.xla_metadata import set_xla_metadata
from oracles.as_written import accelerated, check
from oracles.batch import assert_close, bf16, custom_calls, lower_for_cuda
from oracles.step_by_step import by_hand
from support.fuse_cases import R, S, X

import jax_norm
from jax_norm import accelerate, explain, fuse

kinds = pytest.mark.parametrize("kind", ["rms", "layer", "batch", "group"])
endings = pytest.mark.parametrize("ending", [lambda y: y, jnp.tanh], ids=["built", "generated"])


@dataclasses.dataclass(frozen=True)
class Output:
    y: object
    more: object = None


class Slotted:
    __slots__ = ("value",)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_arrays_in_objects_that_are_no_pytrees(wrap):
    untouched = Output(np.ones(2))

    def function(x):
        slotted = Slotted()
        slotted.value = [x + 1, slotted]
        return {"out": Output(by_hand("rms", x), (slotted, untouched))}

    def arrays_of(function, x):
        output = function(x)["out"]
        slotted, other = output.more
        assert type(output) is Output and other is untouched and slotted.value[1] is slotted
        return output.y, slotted.value[0]

    with jax.checking_leaks():
        actual = wrap(functools.partial(arrays_of, accelerate(function)))(X)
    assert_close(actual, arrays_of(function, X))
    assert custom_calls(jax.grad(lambda x: accelerate(function)(x)["out"].y.sum()), X)


def test_arrays_in_a_closure():
    def function(x):
        y = by_hand("rms", x)
        return lambda: y

    with pytest.warns(UserWarning, match="inside a closure"):
        assert_close(accelerate(function)(X)(), function(X)())


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "function",
    [lambda x: jnp.log(jax.nn.standardize(x)), lambda x: jax.nn.standardize(x * 0, epsilon=0)],
    ids=["after the norm", "in the norm"],
)
def test_checkify_finds_a_nan(function, wrap):
    ours, stock = (
        wrap(checkify.checkify(f, checkify.float_checks))(X)[0].get()
        for f in (accelerate(function), function)
    )
    assert ours == stock and "nan" in ours
    assert (
        checkify.checkify(accelerate(jax.nn.standardize), checkify.float_checks)(X)[0].get() is None
    )


def test_checkifys_other_checks_keep_the_kernel():
    def function(x):
        checkify.check((x < 100).all(), "too large")
        return by_hand("layer", x).sum()

    checked = checkify.checkify(jax.grad(accelerate(function)))
    assert "too large" in checked(X + 200)[0].get() and custom_calls(checked, X)


def test_checkify_says_if_a_jit_had_been_traced_before():
    function = jax.jit(accelerate(lambda x: jnp.log(jax.nn.standardize(x))))
    function(X)
    with pytest.warns(UserWarning, match="clear_caches"):
        checkify.checkify(function, checkify.float_checks)(X)


@pytest.mark.parametrize(
    "wrap", [lambda f: f, lambda f: jax.grad(lambda x: f(x).sum())], ids=["forward", "gradient"]
)
def test_a_masked_norm_in_a_custom_vjp_keeps_its_demand(wrap):
    def norm(x):
        return jax_norm.layer_norm(x, mask=R > 0, implementation="cuda")

    own = jax.custom_vjp(norm)
    own.defvjp(lambda x: (norm(x), x), lambda x, gradient: jax.vjp(norm, x)[1](gradient))
    assert "@jax_norm_row_region" in lower_for_cuda(wrap(fuse(own)), X)
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        wrap(fuse(own))(X)


@endings
def test_weak_types_stay(ending):
    def function(x):
        centered = x - x.mean(-1, keepdims=True, dtype=None)
        y = ending(centered * jax.lax.rsqrt(jax.lax.reduce_sum(centered**2, [2])[..., None] + 1))
        return y, ending(x * jax.lax.rsqrt(jax.lax.reduce_sum(x * x, [2])[..., None] + 1))

    x = jnp.broadcast_to(1.5, X.shape)
    ours, stock = (jax.tree.map(jax.typeof, f(x)) for f in (accelerated(function), function))
    assert ours == stock and stock[1].weak_type


def test_a_weak_result_beside_a_norm_stays_weak():
    def function(x):
        return jnp.where(by_hand("layer", x) > 0, 1.0, 0.5)

    assert (accelerate(function)(X) * X.astype(bf16)).dtype == bf16


def tags_of(function):
    """The `tag` of each of our custom calls in forward and backward."""
    text = lower_for_cuda(jax.value_and_grad(lambda x: accelerate(function)(x).sum()), X)
    calls = [line for line in text.splitlines() if "custom_call @jax_norm" in line]
    return [re.findall(r'tag = "(\w+)"', line) for line in calls], text


@endings
def test_xla_metadata_reaches_the_kernel(ending):
    def function(x):
        with set_xla_metadata(tag="norm"):
            return ending(by_hand("layer", x))

    assert tags_of(function)[0] == [["norm"]] * 2


def test_a_neighbour_with_other_metadata_keeps_it():
    def function(x):
        y = by_hand("layer", x)
        with set_xla_metadata(tag="after"):
            return jnp.tanh(y)

    tags, text = tags_of(function)
    assert tags == [[]] * 2 and re.search(r'stablehlo.tanh.*tag = "after"', text)


@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="compute_on is no longer a context")
@pytest.mark.parametrize("placed", ["norm", "own norm", "neighbour"])
def test_compute_on_as_a_context(placed):
    def on_host(function, x):
        with compute_on.compute_on("device_host"):
            return function(x)

    def function(x):
        if placed == "neighbour":
            return on_host(jnp.tanh, by_hand("layer", x)).sum()
        norm = jax_norm.layer_norm if placed == "own norm" else jax.nn.standardize
        return jnp.tanh(on_host(norm, x)).sum()

    text = lower_for_cuda(jax.value_and_grad(accelerated(function)), X)
    assert ("custom_call @jax_norm" in text) == (placed == "neighbour")
    assert '_xla_compute_type = "host"' in text


@kinds
@endings
def test_jet(kind, ending):
    def function(x):
        return ending(by_hand(kind, x, S))

    ours, stock = (jet.jet(f, (X,), ([R, X * R],)) for f in (accelerate(function), function))
    jax.tree.map(functools.partial(assert_close, tolerance=1e-4), ours, stock)


@kinds
@pytest.mark.parametrize("ending", [lambda y: y, lambda y: y * R], ids=["built", "generated"])
def test_linear_transpose_in_the_scale(platform, kind, ending):
    def function(scale):
        return ending(by_hand(kind, jnp.asarray(X), scale))

    ours, stock = (jax.linear_transpose(f, S)(R) for f in (accelerate(function), function))
    assert_close(ours, stock, 1e-4)


@pytest.mark.parametrize(
    "unused", [np.ones(3, np.float32), X[:, :1, :5], X[None]], ids=lambda a: str(a.shape)
)
def test_a_custom_jvp_with_an_unused_argument_of_another_shape(platform, unused):
    @jax.custom_jvp
    def activation(y, unused):
        return jnp.tanh(y)

    activation.defjvp(lambda primals, tangents: (activation(*primals), 2 * tangents[0]))
    check(lambda x, unused: activation(jax.nn.standardize(x), unused), X, unused)


@pytest.mark.parametrize("line", [accelerate, fuse])
def test_a_class_attribute_is_a_method_only_if_it_was_one(line):
    class Model:
        partial = line(staticmethod(functools.partial(by_hand, "rms")))
        method = line(lambda self, x: by_hand("rms", x))
        jitted = line(jax.jit(lambda self, x: by_hand("rms", x), static_argnums=0))
        plain = line(functools.partial(by_hand, "rms"))

    for name in ("partial", "method", "jitted", "plain"):
        assert_close(getattr(Model(), name)(X), by_hand("rms", X))
    assert [row.path for row in explain(Model().plain, X).rows] == ["kernel"]


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "instance_norm"])
def test_jet_of_a_norm_on_the_jax_path(name):
    norm = functools.partial(getattr(jax_norm, name), implementation="xla")
    _, (first, second) = jet.jet(norm, (X,), ((X * X, 0 * X),))

    def slope(x):
        return jax.jvp(norm, (x,), (X * X,))[1]

    assert_close((first, second), jax.device_get(jax.jvp(slope, (X,), (X * X,))), 1e-4)
