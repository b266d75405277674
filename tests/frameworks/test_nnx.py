"""Every norm of NNX against the stock layer, as a class and through `accelerate`."""

import importlib

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from oracles.layers import (
    X,
    assert_is_fused_block,
    assert_same,
    pmap_step,
    randomized,
    resnet_block,
    step,
)
from support.flax_cases import COMMON, NORMS, OWN, falls_back, nnx_jit, norms, through_orbax

import jax_norm

# NNX uses JAX's internals, so it can lag behind a new release of jax.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
importlib.import_module("jax_norm.nnx")


def nnx_layer(module, name, options):
    layer = getattr(module, name)(8, **options, rngs=nnx.Rngs(0))
    nnx.update(layer, randomized(nnx.state(layer)))
    return layer


def compare(name, options, x=X, call=None, run=step):
    def results(layer):
        graph, state = nnx.split(layer)

        def pure(state, x):
            copy = nnx.merge(graph, state, copy=True)
            return copy(x, **call or {}), nnx.state(copy, nnx.BatchStat)

        return run(pure, state, x)

    expected = results(nnx_layer(nnx, name, options))
    assert_same(results(nnx_layer(jax_norm.nnx, name, options)), expected, roundings=2)
    assert_same(
        results(jax_norm.nnx.accelerate(nnx_layer(nnx, name, options))), expected, roundings=2
    )


@falls_back
@norms
@pytest.mark.parametrize("common", COMMON)
@pytest.mark.arithmetic
def test_common_options(name, options, common):
    x, more, call = COMMON[common]
    compare(name, options | more, x, call)


@pytest.mark.parametrize(("name", "options"), OWN, ids=str)
@pytest.mark.arithmetic
def test_own_options(name, options):
    compare(name, options)


@falls_back
@norms
@pytest.mark.arithmetic
def test_pmap(name, options):
    compare(name, options | dict(axis_name="i"), run=pmap_step)


@falls_back
@norms
def test_fp8_input(name, options):
    compare(name, options | dict(dtype=jnp.float32), X.astype(jnp.float8_e4m3fn))


def test_batch_norm_with_flat_statistics_for_two_axes():
    ours, stock = (
        module.BatchNorm(12, axis=(1, 2), use_running_average=True, rngs=nnx.Rngs(0))
        for module in (jax_norm.nnx, nnx)
    )
    for layer in (ours, stock):
        nnx.update(layer, jax.tree.map(lambda a: a + jnp.arange(12) / 7, nnx.state(layer)))
    assert_same(ours(X), expected := stock(X))
    assert_same(jax_norm.nnx.accelerate(stock)(X), expected)


@pytest.mark.gpu
@norms
def test_on_the_gpu(name, options):
    compare(name, options)


def test_nnx_group_norm_over_some_axes_is_linens():
    options = dict(num_groups=2, reduction_axes=(2, 3))
    ours = jax_norm.nnx.GroupNorm(8, **options, rngs=nnx.Rngs(0))
    assert_same(ours(X), nn.GroupNorm(**options).init_with_output(jax.random.key(0), X)[0])


class Nnx(nnx.Module):
    def __init__(self, layers):
        self.norms = nnx.List([getattr(layers, n)(8, **o, rngs=nnx.Rngs(0)) for n, o in NORMS])

    def __call__(self, x):
        for norm in self.norms:
            x = nnx.relu(norm(x))
        return x


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("accelerated", [False, True])
def test_nnx_checkpoints(tmp_path, accelerated, order):
    ours = jax_norm.nnx.accelerate(Nnx(nnx)) if accelerated else Nnx(jax_norm.nnx)
    saver, loader = [Nnx(nnx), ours][::order]
    nnx.update(saver, randomized(nnx.state(saver)))
    nnx.update(loader, through_orbax(tmp_path, nnx.state(saver), nnx.state(loader)))
    assert_same((loader(X), nnx.state(loader)), (saver(X), nnx.state(saver)), 10_000)


def test_every_norm_reaches_a_kernel_with_its_relu():
    report = jax_norm.explain(lambda: jax_norm.nnx.accelerate(Nnx(nnx))(X))
    assert [(row.path, row.fused) for row in report.rows] == [("kernel", ("relu",))] * 5


def test_a_resnet_block():
    class Block(nnx.Module):
        def __init__(self, rngs):
            self.convs = nnx.List(
                [nnx.Conv(8, 8, (3, 3), use_bias=False, rngs=rngs) for _ in range(3)]
            )
            self.norms = nnx.List([nnx.BatchNorm(8, rngs=rngs) for _ in range(3)])

        def __call__(self, x):
            return resnet_block(lambda i, x: self.convs[i](x), lambda i, x: self.norms[i](x), x)

    parts = nnx.split(jax_norm.nnx.accelerate(Block(nnx.Rngs(0))))
    assert_is_fused_block(lambda x: nnx.merge(*parts, copy=True)(x))


def test_an_accelerated_nnx_model_trains_and_evaluates_as_before():
    class Model(nnx.Module):
        def __init__(self):
            self.norm, self.dropout = nnx.BatchNorm(8, rngs=nnx.Rngs(0)), nnx.Dropout(0.5)

        def __call__(self, x, rngs):
            y = self.dropout(nnx.relu(self.norm(x)), rngs=rngs)
            self.sow(nnx.Intermediate, "y", y)
            return y

    def history(model):
        rngs = nnx.Rngs(0)
        gradient = nnx_jit(nnx.grad(lambda model, rngs: jnp.sin(model(X, rngs)).sum()))
        results = [model(X, rngs), model(X, rngs), gradient(model, rngs)]
        view = nnx.view(model, use_running_average=True, deterministic=True)
        results.append(view(X, rngs))
        model.eval()
        return [*results, model(X, rngs), nnx.state(model)]

    assert_same(history(jax_norm.nnx.accelerate(Model())), history(Model()))


def test_accelerate_warns_and_checks():
    with pytest.warns(UserWarning, match=r"nnx\.accelerate found no norm layer"):
        jax_norm.nnx.accelerate(nnx.Linear(8, 3, rngs=nnx.Rngs(0)))
    with pytest.raises(TypeError, match="model must be an nnx"):
        jax_norm.nnx.accelerate(jnp.sin)
