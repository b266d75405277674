"""Every norm of linen and NNX against the stock layer, as a class and through `accelerate`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from layer_oracle import MASK, X, assert_same, pmap_step, randomized, step
from oracle import bf16, custom_calls

import jax_norm.linen
import jax_norm.nnx

GROUPS = dict(num_groups=2)
NORMS = [("BatchNorm", dict(use_running_average=False)), ("LayerNorm", {}), ("RMSNorm", {})]
NORMS += [("GroupNorm", GROUPS), ("InstanceNorm", {})]
COMMON = {
    "default": (X, {}, {}),
    "bf16-in": (X.astype(bf16), dict(epsilon=1e-3), {}),
    "bf16": (X.astype(bf16), dict(dtype=bf16, param_dtype=bf16), {}),
    "bf16-out": (X, dict(dtype=bf16), {}),
    "no-scale": (X, dict(use_scale=False), {}),
    "mask": (X, {}, dict(mask=MASK)),
    "complex": (X + 1j * X[::-1], {}, {}),
}
OWN = [
    ("BatchNorm", dict(use_running_average=True, use_bias=False)),
    ("BatchNorm", dict(use_running_average=False, axis=0, momentum=0.5)),
    ("LayerNorm", dict(reduction_axes=(1, 2, 3))),
    ("LayerNorm", dict(reduction_axes=1, feature_axes=0, use_bias=False, epsilon=0.1)),
    ("LayerNorm", dict(use_scale=False, use_bias=False)),
    ("RMSNorm", dict(reduction_axes=(2, 3))),
    ("GroupNorm", dict(num_groups=None, group_size=2)),
    ("InstanceNorm", dict(use_bias=False)),
]
LINEN_ONLY = [
    ("GroupNorm", dict(num_groups=4, reduction_axes=(0, 1, 2, 3))),
    ("LayerNorm", dict(reduction_axes=(2, 3), feature_axes=(2, 3))),
    ("LayerNorm", dict(force_float32_reductions=False)),
    ("GroupNorm", dict(num_groups=2, reduction_axes=(2, 3))),
    ("GroupNorm", dict(num_groups=2, reduction_axes=(1, 3))),
    ("InstanceNorm", dict(feature_axes=1)),
    ("InstanceNorm", dict(feature_axes=(1, 3))),
]
norms = pytest.mark.parametrize(("name", "options"), NORMS, ids=[name for name, _ in NORMS])


def compare_linen(name, options, x=X, call=None, run=step):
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


def nnx_layer(module, name, options):
    layer = getattr(module, name)(8, **options, rngs=nnx.Rngs(0))
    nnx.update(layer, randomized(nnx.state(layer)))
    return layer


def compare_nnx(name, options, x=X, call=None, run=step):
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


frameworks = pytest.mark.parametrize("compare", [compare_linen, compare_nnx], ids=["linen", "nnx"])
falls_back = pytest.mark.filterwarnings("ignore:.*found no norm layer")


@falls_back
@frameworks
@norms
@pytest.mark.parametrize("common", COMMON)
def test_common_options(compare, name, options, common):
    x, more, call = COMMON[common]
    compare(name, options | more, x, call)


@frameworks
@pytest.mark.parametrize(("name", "options"), OWN, ids=str)
def test_own_options(compare, name, options):
    compare(name, options)


@falls_back
@pytest.mark.parametrize(("name", "options"), LINEN_ONLY, ids=str)
def test_linens_own_options(name, options):
    compare_linen(name, options)


@falls_back
@frameworks
@norms
def test_pmap(compare, name, options):
    compare(name, options | dict(axis_name="i"), run=pmap_step)


@pytest.mark.gpu
@frameworks
@norms
def test_on_the_gpu(compare, name, options):
    compare(name, options)


def test_nnx_group_norm_over_some_axes_is_linens():
    options = dict(num_groups=2, reduction_axes=(2, 3))
    ours = jax_norm.nnx.GroupNorm(8, **options, rngs=nnx.Rngs(0))
    assert_same(ours(X), nn.GroupNorm(**options).init_with_output(jax.random.key(0), X)[0])


class Linen(nn.Module):
    layers: object

    @nn.compact
    def __call__(self, x):
        for name, options in NORMS:
            x = nn.relu(getattr(self.layers, name)(**options)(nn.Dense(8)(x)))
        return x


class Nnx(nnx.Module):
    def __init__(self, layers):
        self.norms = nnx.List([getattr(layers, n)(8, **o, rngs=nnx.Rngs(0)) for n, o in NORMS])

    def __call__(self, x):
        for norm in self.norms:
            x = nnx.relu(norm(x))
        return x


def through_orbax(folder, tree, like):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "checkpoint", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "checkpoint", like)


@pytest.mark.parametrize("order", [1, -1])
def test_linen_checkpoints(tmp_path, order):
    saver, loader = [Linen(nn), Linen(jax_norm.linen)][::order]
    saved = randomized(saver.init(jax.random.key(0), X))
    loaded = through_orbax(tmp_path, saved, loader.init(jax.random.key(1), X))
    assert_same(loader.apply(loaded, X, mutable=True), saver.apply(saved, X, mutable=True), 10_000)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("accelerated", [False, True])
def test_nnx_checkpoints(tmp_path, accelerated, order):
    ours = jax_norm.nnx.accelerate(Nnx(nnx)) if accelerated else Nnx(jax_norm.nnx)
    saver, loader = [Nnx(nnx), ours][::order]
    nnx.update(saver, randomized(nnx.state(saver)))
    nnx.update(loader, through_orbax(tmp_path, nnx.state(saver), nnx.state(loader)))
    assert_same((loader(X), nnx.state(loader)), (saver(X), nnx.state(saver)), 10_000)


def test_every_norm_reaches_a_kernel_with_its_relu():
    apply = jax_norm.linen.accelerate(Linen(nn).apply)
    variables = Linen(nn).init(jax.random.key(0), X)
    for report in (
        jax_norm.explain(apply, variables, X, mutable=True),
        jax_norm.explain(lambda: jax_norm.nnx.accelerate(Nnx(nnx))(X)),
    ):
        assert [(row.path, row.fused) for row in report.rows] == [("kernel", ("relu",))] * 5


@pytest.mark.parametrize("lift", ["remat", "scan", "jit", "cached", "subclass", "vmap"])
def test_linen_accelerate_through(lift):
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
    assert len(custom_calls(jax_norm.linen.accelerate(stock), variables, X)) == 1
    assert not custom_calls(stock, variables, X)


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
        gradient = nnx.jit(nnx.grad(lambda model, rngs: jnp.sin(model(X, rngs)).sum()))
        results = [model(X, rngs), model(X, rngs), gradient(model, rngs)]
        view = nnx.view(model, use_running_average=True, deterministic=True)
        results.append(view(X, rngs))
        model.eval()
        return [*results, model(X, rngs), nnx.state(model)]

    assert_same(history(jax_norm.nnx.accelerate(Model())), history(Model()))


def test_accelerate_warns_and_checks():
    dense = nn.Dense(3)
    with pytest.warns(UserWarning, match=r"linen\.accelerate found no norm layer"):
        jax_norm.linen.accelerate(dense.apply)(dense.init(jax.random.key(0), X), X)
    with pytest.warns(UserWarning, match=r"nnx\.accelerate found no norm layer"):
        jax_norm.nnx.accelerate(nnx.Linear(8, 3, rngs=nnx.Rngs(0)))
    with pytest.raises(TypeError, match="apply must be a function"):
        jax_norm.linen.accelerate(dense)
    with pytest.raises(TypeError, match="model must be an nnx"):
        jax_norm.nnx.accelerate(jnp.sin)
