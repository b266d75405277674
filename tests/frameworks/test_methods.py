"""In NNX and Equinox, `accelerate` finds hand-written norms, through any of the model's methods."""

import warnings

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles.batch import assert_close, custom_calls, f32

import jax_norm
import jax_norm.equinox

X = np.random.default_rng(0).normal(size=(4, 8)).astype(f32)


class Box:
    def __init__(self, value):
        self.value = value


class Methods:
    def encode(self, x):
        return jax.nn.relu(x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6))

    def __call__(self, x):
        return self.encode(x)

    def loss(self, x):
        return jnp.sin(self(x)).sum()

    def generate(self, x):
        return [int(token) for token in self.encode(x).argmax(-1)]

    def boxed(self, x):
        return Box(self.encode(x))

    def stream(self, x):
        yield self.encode(x)

    @staticmethod
    def static(x):
        return x


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)  # It can lag behind a new jax.


@pytest.fixture(params=["nnx", "equinox"])
def framework(request):
    """Its base class, and its `accelerate`."""
    if request.param == "equinox":
        return eqx.Module, jax_norm.equinox.accelerate
    return request.getfixturevalue("nnx").Module, pytest.importorskip("jax_norm.nnx").accelerate


@pytest.fixture
def model(framework):
    base, accelerate = framework
    with warnings.catch_warnings(action="error"):
        yield accelerate(accelerate(type(base)("Model", (Methods, base), {})()))


@pytest.mark.parametrize("name", ["__call__", "encode", "loss"])
def test_each_method_reaches_a_fused_kernel(model, name):
    method = getattr(model, name)
    assert [row.fused[0] for row in jax_norm.explain(method, X).rows] == ["relu"]
    gradient = jax.grad(lambda x: method(x).sum())
    assert len(custom_calls(gradient, X)) == 2
    expected = jax.grad(lambda x: getattr(Methods(), name)(x).sum())(X)
    assert_close(jax.jit(gradient)(X), expected, 2e-5)


def test_methods_that_cannot_be_traced_run_as_written(model):
    expected = Methods().encode(X)
    assert model.generate(X) == expected.argmax(-1).tolist() and model.static(X) is X
    assert_close(jax.jit(lambda x: model.boxed(x).value)(X), expected)
    assert_close(jax.jit(lambda x: next(model.stream(x)))(X), expected)


def test_a_model_without_any_norm_warns_when_it_is_called(framework):
    base, accelerate = framework
    model = accelerate(type(base)("Model", (base,), {"__call__": lambda self, x: jnp.sin(x)})())
    with pytest.warns(UserWarning, match="accelerate found no norm"):
        model(X)


def test_linen_inside_nnx(nnx):
    inner = nn.Sequential([nn.BatchNorm(use_running_average=False, momentum=0.5), nn.relu])

    def build():
        return nnx.bridge.ToNNX(inner, rngs=nnx.Rngs(0)).lazy_init(X)

    ours, stock = pytest.importorskip("jax_norm.nnx").accelerate(build()), build()
    traced = jax.make_jaxpr(lambda x: nnx.clone(ours)(x, mutable=["batch_stats"]))(X)
    assert "fused=('relu',)" in str(traced)
    assert_close(*(model(X, mutable=["batch_stats"]) for model in (ours, stock)), 2e-5)
    jax.tree.map(assert_close, *(nnx.state(model, nnx.BatchStat) for model in (ours, stock)))


@pytest.mark.parametrize("way", ["model", "method", "argument", "closure"])
@pytest.mark.parametrize("is_accelerated", [True, False], ids=["accelerated", "stock"])
def test_explain_changes_no_state(nnx, is_accelerated, way):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.BatchNorm(8, rngs=rngs), nnx.relu, nnx.Dropout(0.5, rngs=rngs))
    if is_accelerated:
        pytest.importorskip("jax_norm.nnx").accelerate(model)
    before = jax.tree.leaves(nnx.state(model))
    call = {
        "model": (model,),
        "method": (model.__call__,),
        "argument": (lambda model, x: model(x), model),
        "closure": (lambda x: model(x),),
    }[way]
    if way == "closure" and not is_accelerated:
        with pytest.raises(Exception, match="trace level"):  # As under jax.jit.
            jax_norm.explain(*call, X)
    else:
        assert [row.fused[0] for row in jax_norm.explain(*call, X).rows] == ["relu"]
    assert all(a is b for a, b in zip(before, jax.tree.leaves(nnx.state(model)), strict=True))
