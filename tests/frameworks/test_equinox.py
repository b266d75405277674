"""Every norm of Equinox against the stock layer, as a class and through `accelerate`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles.batch import bf16, custom_calls
from oracles.layers import X, assert_same, pmap_step, randomized, step

import jax_norm.equinox

IMAGES = np.moveaxis(X, -1, 1)
BATCH = [
    ("BatchNorm", dict(input_size=8, axis_name="b", mode=mode, **more))
    for mode in ("batch", "ema")
    for more in ({}, dict(inference=True), dict(channelwise_affine=False, momentum=0.5))
]
OTHERS = [
    ("LayerNorm", dict(shape=(8, 3, 4))),
    ("LayerNorm", dict(shape=(8, 3, 4), use_weight=False, use_bias=False, eps=0.1)),
    ("RMSNorm", dict(shape=(8, 3, 4))),
    ("RMSNorm", dict(shape=(8, 3, 4), use_bias=False, dtype=bf16)),
    ("GroupNorm", dict(groups=2, channels=8)),
    ("GroupNorm", dict(groups=8, channelwise_affine=False)),
]


def compare(name, options, x=IMAGES, run=step):
    def results(module, convert=lambda layer: layer):
        layer, state = eqx.nn.make_with_state(getattr(module, name))(**options)
        params, rest = eqx.partition(convert(layer), eqx.is_inexact_array)

        def two_steps(params, x):
            # Under pmap, Equinox refuses to update a state whose type lacks the mesh.
            on_mesh = jax.lax.stop_gradient(x).sum()
            mapped = jax.vmap(eqx.combine(params, rest), (0, None), (0, None), axis_name="b")
            first, new = mapped(
                x,
                jax.tree.map(
                    lambda a: a if a.dtype == bool else jnp.where(jnp.isnan(on_mesh), a, a),
                    randomized(state),
                ),
            )
            second, new = mapped(x * x, new)
            return first + second, new

        return jax.tree.leaves(run(two_steps, randomized(params), x))

    expected, roundings = results(eqx.nn), 1 if x.dtype != bf16 else 4
    assert_same(results(jax_norm.equinox), expected, roundings)
    assert_same(results(eqx.nn, jax_norm.equinox.accelerate), expected, roundings)


@pytest.mark.parametrize(("name", "options"), BATCH + OTHERS, ids=str)
@pytest.mark.arithmetic
def test_options(name, options):
    compare(name, options)


@pytest.mark.parametrize(("name", "options"), BATCH[:2] + OTHERS[::2], ids=str)
def test_bfloat16(name, options):
    compare(name, options, IMAGES.astype(bf16))


@pytest.mark.parametrize("mode", ["batch", "ema"])
def test_pmap(mode):
    compare("BatchNorm", dict(input_size=8, axis_name=("b", "i"), mode=mode), run=pmap_step)


def model_of(layers):
    return eqx.nn.make_with_state(eqx.nn.Sequential)(
        [
            eqx.nn.Conv2d(8, 8, 1, key=jax.random.key(0)),
            layers.BatchNorm(8, "b", mode="batch"),
            eqx.nn.Lambda(jax.nn.relu),
            layers.GroupNorm(2, 8),
            eqx.nn.Lambda(jax.nn.silu),
            layers.LayerNorm((8, 3, 4)),
            layers.RMSNorm((8, 3, 4)),
        ]
    )


def apply(model, state, x):
    return jax.vmap(model, (0, None), (0, None), axis_name="b")(x, state)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("accelerated", [False, True])
def test_checkpoints(tmp_path, accelerated, order):
    model, state = model_of(eqx.nn if accelerated else jax_norm.equinox)
    ours = jax_norm.equinox.accelerate(model) if accelerated else model, state
    saver, loader = [model_of(eqx.nn), ours][::order]
    arrays, rest = eqx.partition(saver, eqx.is_array)
    saver = eqx.combine(randomized(arrays), rest)
    eqx.tree_serialise_leaves(tmp_path / "model.eqx", saver)
    loader = eqx.tree_deserialise_leaves(tmp_path / "model.eqx", loader)
    assert_same(*(jax.tree.leaves(apply(*pair, IMAGES)) for pair in (loader, saver)), 1000)


def test_under_vmap_each_norm_is_one_fused_kernel():
    model, state = model_of(eqx.nn)
    model = jax_norm.equinox.accelerate(model)
    rows = jax_norm.explain(apply, model, state, IMAGES).rows
    moved = "channels-last layout"  # The add is the convolution's bias.
    assert [row.fused for row in rows] == [("add", "relu", moved), ("silu", moved), (), ()]
    calls = custom_calls(
        jax.grad(lambda x: jax.tree.leaves(apply(model, state, x))[0].var()), IMAGES
    )
    shared = ["region"] * 2  # The last two norms share a kernel in each direction.
    assert [call[0] for call in calls] == ["region", "forward", *shared, "backward", "region"]


def test_accelerate_warns():
    with pytest.warns(UserWarning, match="equinox.accelerate found no norm layer"):
        jax_norm.equinox.accelerate(eqx.nn.Linear(2, 2, key=jax.random.key(0)))
