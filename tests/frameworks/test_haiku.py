"""Every norm of Haiku against the stock layer, as a class and through `accelerate`."""

import pickle
import sys
import warnings

import haiku as hk
import jax
import jax.numpy as jnp
import jmp
import numpy as np
import pytest
from oracles.batch import bf16, f16, f32
from oracles.layers import X, assert_same, pmap_step, randomized, step

import jax_norm.haiku

BOTH = dict(create_scale=True, create_offset=True)
NEITHER = dict(create_scale=False, create_offset=False)
BATCH = BOTH | dict(decay_rate=0.9)
TRAIN = dict(is_training=True)
GIVEN = dict(scale=X[0, 0, 0], offset=X[1, 0, 0])
NORMS = [
    ("BatchNorm", BATCH, TRAIN),
    ("LayerNorm", BOTH | dict(axis=-1), {}),
    ("RMSNorm", dict(axis=-1), {}),
    ("GroupNorm", dict(groups=2), {}),
    ("InstanceNorm", BOTH, {}),
]
OPTIONS = [
    ("BatchNorm", BATCH, dict(is_training=False)),
    ("BatchNorm", BATCH, dict(is_training=False, test_local_stats=True)),
    ("BatchNorm", BATCH | dict(data_format="NCHW", eps=0.1), TRAIN),
    ("BatchNorm", BATCH | dict(axis=[0]), TRAIN),
    ("BatchNorm", BATCH | NEITHER, TRAIN | GIVEN),
    ("LayerNorm", BOTH | dict(axis=slice(1, None), param_axis=(1, 3)), {}),
    ("LayerNorm", BOTH | dict(axis=1, param_axis=1, use_fast_variance=True, eps=0.1), {}),
    ("LayerNorm", NEITHER | dict(axis=-1), {}),
    ("LayerNorm", NEITHER | dict(axis=-1), dict(scale=X[:, :1, :1], offset=X[0])),
    ("RMSNorm", dict(axis=(2, 3), create_scale=False), {}),
    ("GroupNorm", dict(groups=3, data_format="NCHW"), {}),
    ("GroupNorm", NEITHER | dict(groups=4), GIVEN),
    ("InstanceNorm", BOTH | dict(data_format="NCHW"), {}),
]
STOCK_CODE = [
    ("BatchNorm", BATCH | NEITHER, TRAIN | dict(scale=X, offset=2.0)),
    ("GroupNorm", dict(groups=2, axis=(2, 3)), {}),
    ("GroupNorm", dict(groups=2, axis=(-3, -2, -1)), {}),
    ("GroupNorm", dict(groups=2, axis=(1, -2, 3)), {}),
]


def transformed(module, name, options, call):
    def forward(x):
        return getattr(module, name)(**options)(x, **call)

    return hk.without_apply_rng(hk.transform_with_state(forward))


def compare(name, options, call, x=X, run=step):
    local = {key: value for key, value in options.items() if "replica" not in key}
    starts = [
        transformed(module, name, local, call | TRAIN if "is_training" in call else call).init(
            None, x
        )
        for module in (hk, jax_norm.haiku)
    ]
    roundings = 1 if x.dtype == f32 else 16
    assert_same((starts[1], x), (starts[0], x), roundings)
    # A checkpoint is these two trees, so that either's is the other's.
    params, state = pickle.loads(pickle.dumps(randomized(starts[0])))

    def results(model):
        return run(lambda params, x: model.apply(params, state, x), params, x)

    stock = transformed(hk, name, options, call)
    expected = results(stock)
    assert_same(results(transformed(jax_norm.haiku, name, options, call)), expected, roundings)
    assert_same(results(jax_norm.haiku.accelerate(stock)), expected, roundings)


@pytest.mark.parametrize(("name", "options", "call"), NORMS + OPTIONS)
@pytest.mark.filterwarnings("error:.*found no norm layer")
@pytest.mark.arithmetic
def test_options(name, options, call):
    compare(name, options, call)


@pytest.mark.parametrize(("name", "options", "call"), STOCK_CODE)
def test_options_that_run_the_stock_code(name, options, call):
    """`accelerate` then finds the norm in that code."""
    with warnings.catch_warnings(action="error", category=UserWarning):
        compare(name, options, call)


@pytest.mark.parametrize(
    ("name", "options", "call", "x"),
    [
        ("BatchNorm", BATCH, TRAIN, X[0, 0, 0, 0]),
        ("LayerNorm", BOTH | dict(axis=slice(None), param_axis=()), {}, X[0, 0, 0, 0]),
        ("RMSNorm", dict(axis=(), param_axis=()), {}, X[0, 0, 0, 0]),
        ("GroupNorm", dict(groups=1), {}, X[0, 0, 0]),
    ],
)
def test_an_input_with_no_axis_to_normalize(name, options, call, x):
    with pytest.warns(UserWarning, match="haiku.accelerate found no norm layer"):
        compare(name, options, call, jnp.asarray(x))


@pytest.mark.filterwarnings("ignore:.*found no norm layer")
def test_an_epsilon_for_each_channel():
    compare("LayerNorm", BOTH | dict(axis=-1, eps=np.linspace(0.1, 1, 8, dtype=f32)), {})


@pytest.mark.parametrize(("name", "options", "call"), NORMS)
def test_bfloat16(name, options, call):
    compare(name, options, call, X.astype(bf16))


@pytest.mark.parametrize("groups", [None, [[0, 1], [2, 3]]])
def test_pmap(groups):
    synced = dict(cross_replica_axis="i", cross_replica_axis_index_groups=groups)
    compare("BatchNorm", BATCH | synced, TRAIN, run=pmap_step)


def test_mixed_precision_policies_apply():
    model = transformed(hk, "LayerNorm", NORMS[1][1], {})
    hk.mixed_precision.set_policy(hk.LayerNorm, jmp.get_policy("p=f32,c=bf16,o=f16"))
    try:
        variables = model.init(None, X)
        (row,) = jax_norm.explain(jax_norm.haiku.accelerate(model.apply), *variables, X).rows
        y, _ = jax_norm.haiku.accelerate(model).apply(*variables, X)
        assert row.fused == ("cast",) and y.dtype == f16
        np.testing.assert_allclose(y, model.apply(*variables, X)[0], atol=0.05)
    finally:
        hk.mixed_precision.clear_policy(hk.LayerNorm)


def test_where_the_stock_layer_is_wrong():
    def run(name, options, call, x):
        model = transformed(jax_norm.haiku, name, options, call)
        return model.apply(*model.init(None, x), x)[0]

    assert (run("RMSNorm", dict(axis=-1), {}, jnp.full((1, 4), 300, f16)) == 1).all()
    assert np.isfinite(run("BatchNorm", BATCH, TRAIN, 1000 + 0.01 * X)).all()


def test_the_flag_that_demands_an_explicit_param_axis(monkeypatch):
    stock = sys.modules[hk.LayerNorm.__call__.__module__]
    monkeypatch.setattr(stock, "ERROR_IF_PARAM_AXIS_NOT_EXPLICIT", True)

    def init(**options):
        layer = hk.transform(lambda x: jax_norm.haiku.LayerNorm(1, True, True, **options)(x))
        return layer.init(jax.random.key(0), X)

    assert init(param_axis=1)
    with pytest.raises(ValueError, match="pass `param_axis`"):
        init()


@pytest.mark.parametrize(
    ("groups", "second", "message"),
    [(2, X[0], "rank of the inputs cannot change"), (3, X, "divisible by the number of groups")],
)
def test_group_norm_raises_the_stock_errors(groups, second, message):
    def twice(x):
        layer = jax_norm.haiku.GroupNorm(groups)
        return layer(x), layer(second)

    with pytest.raises(ValueError, match=message):
        hk.transform(twice).init(jax.random.key(0), X)
