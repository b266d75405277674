"""Every norm of linen against the stock layer, as a class and through `accelerate`."""

import pickle

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax.training.train_state import TrainState
from oracles.batch import custom_calls
from oracles.layers import (
    X,
    assert_same,
    pmap_step,
    randomized,
    step,
)
from support.flax_cases import COMMON, NORMS, OWN, falls_back, norms, through_orbax

import jax_norm.linen

LINEN_ONLY = [
    ("GroupNorm", dict(num_groups=4, reduction_axes=(0, 1, 2, 3))),
    ("LayerNorm", dict(reduction_axes=(2, 3), feature_axes=(2, 3))),
    ("LayerNorm", dict(force_float32_reductions=False)),
    ("GroupNorm", dict(num_groups=2, reduction_axes=(2, 3))),
    ("GroupNorm", dict(num_groups=2, reduction_axes=(1, 3))),
    ("InstanceNorm", dict(feature_axes=1)),
    ("InstanceNorm", dict(feature_axes=(1, 3))),
]


def compare(name, options, x=X, call=None, run=step):
    stock, ours = (getattr(module, name)(**options) for module in (nn, jax_norm.linen))
    local = stock.clone(axis_name=None)
    variables = randomized(local.init(jax.random.key(0), x))
    shapes = [
        jax.eval_shape(m.init, jax.random.key(0), x) for m in (local, ours.clone(axis_name=None))
    ]
    assert shapes[0] == shapes[1]

    def results(apply):
        def pure(params, x):
            return apply(variables | {"params": params}, x, mutable=["batch_stats"], **call or {})

        return run(pure, variables.get("params", {}), x)

    expected = results(stock.apply)
    assert_same(results(ours.apply), expected)
    assert_same(results(jax_norm.linen.accelerate(stock.apply)), expected)


@falls_back
@norms
@pytest.mark.parametrize("common", COMMON)
@pytest.mark.arithmetic
def test_common_options(name, options, common):
    x, more, call = COMMON[common]
    compare(name, options | more, x, call)


@falls_back
@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_a_scalar(name):
    compare(name, dict(reduction_axes=(), feature_axes=()), jnp.asarray(X[0, 0, 0, 0]))


@pytest.mark.parametrize(("name", "options"), OWN, ids=str)
@pytest.mark.arithmetic
def test_own_options(name, options):
    compare(name, options)


@falls_back
@norms
def test_pmap(name, options):
    compare(name, options | dict(axis_name="i"), run=pmap_step)


@pytest.mark.gpu
@norms
def test_on_the_gpu(name, options):
    compare(name, options)


@falls_back
@pytest.mark.parametrize(("name", "options"), LINEN_ONLY, ids=str)
def test_linens_own_options(name, options):
    compare(name, options)


class Linen(nn.Module):
    layers: object

    @nn.compact
    def __call__(self, x):
        for name, options in NORMS:
            x = nn.relu(getattr(self.layers, name)(**options)(nn.Dense(8)(x)))
        return x


@pytest.mark.parametrize("order", [1, -1])
def test_linen_checkpoints(tmp_path, order):
    saver, loader = [Linen(nn), Linen(jax_norm.linen)][::order]
    saved = randomized(saver.init(jax.random.key(0), X))
    loaded = through_orbax(tmp_path, saved, loader.init(jax.random.key(1), X))
    assert_same(loader.apply(loaded, X, mutable=True), saver.apply(saved, X, mutable=True), 10_000)


def test_every_norm_reaches_a_kernel_with_its_relu():
    apply = jax_norm.linen.accelerate(Linen(nn).apply)
    report = jax_norm.explain(apply, Linen(nn).init(jax.random.key(0), X), X, mutable=True)
    assert [row.path for row in report.rows] == ["kernel"] * 5
    assert [row.fused for row in report.rows] == [
        ("add", "relu")
    ] * 5  # And the dense layer's bias.


@pytest.mark.parametrize("lift", ["remat", "scan", "jit", "cached", "subclass", "vmap"])
def test_linen_accelerate_through(lift):
    if lift == "remat" and flax.__version__ == "0.12.1":
        pytest.skip("this release's own nn.remat fails on jax 0.10")

    class Doubled(nn.LayerNorm):
        @nn.compact
        def __call__(self, x):
            return 2 * super().__call__(x)

    class Body(nn.Module):
        @nn.compact
        def __call__(self, x, _=None):
            return nn.LayerNorm()(x + jnp.sin(x)), None

    axes = dict(variable_axes={"params": 0}, split_rngs={"params": True})
    model = {
        "remat": nn.remat(Body),
        "scan": nn.scan(Body, **axes, length=2),
        "jit": nn.jit(Body),
        "cached": Body,
        "subclass": Doubled,
        "vmap": nn.vmap(nn.LayerNorm, **axes),
    }[lift]()
    variables = randomized(model.init(jax.random.key(0), X))
    stock = jax.jit(model.apply) if lift == "cached" else model.apply
    expected = stock(variables, X)
    assert_same(jax_norm.linen.accelerate(stock)(variables, X), expected)
    for apply, calls in ((jax_norm.linen.accelerate(stock), True), (stock, False)):
        gradient = jax.grad(
            lambda x, apply=apply: jnp.sin(jax.tree.leaves(apply(variables, x))[0]).sum()
        )
        assert bool(custom_calls(gradient, X)) == calls


def test_accelerate_warns_and_checks():
    dense = nn.Dense(3)
    with pytest.warns(UserWarning, match=r"linen\.accelerate found no norm layer"):
        jax_norm.linen.accelerate(dense.apply)(dense.init(jax.random.key(0), X), X)
    with pytest.raises(TypeError, match="apply must be a function"):
        jax_norm.linen.accelerate(dense)


class ByHand(nn.Module):
    @nn.compact
    def __call__(self, x):
        return jax.nn.standardize(x) * self.param("scale", nn.initializers.ones, x.shape[-1:])


@pytest.mark.filterwarnings("error")
def test_a_norm_by_hand_is_found_beside_a_stock_layer_and_alone():
    for model, count in [(ByHand(), 1), (nn.Sequential([nn.GroupNorm(2), ByHand()]), 2)]:
        apply, variables = jax_norm.linen.accelerate(model.apply), model.init(jax.random.key(0), X)
        assert str(jax.make_jaxpr(apply)(variables, X)).count("jax_norm[") == count


@pytest.mark.parametrize("accelerate", [jax_norm.linen.accelerate, jax_norm.accelerate])
def test_apply_in_a_train_state(accelerate):
    model = ByHand()
    params, optimizer = model.init(jax.random.key(0), X), optax.sgd(0.1)
    first, second = (
        TrainState.create(apply_fn=accelerate(model.apply), params=params, tx=optimizer)
        for _ in range(2)
    )
    both = jax.tree.map(lambda a, b: (a + b) / 2, first, second)
    loaded = pickle.loads(pickle.dumps(both.apply_fn))
    assert "jax_norm[" in str(jax.make_jaxpr(loaded)(both.params, X))
    assert_same(loaded(both.params, X), model.apply(params, X))
