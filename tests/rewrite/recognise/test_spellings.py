"""Norms as public projects spell them reach a kernel, and look-alikes keep their results."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles.as_written import check, found_in, kernels_of
from oracles.batch import bf16, f32
from support import spellings
from support.spellings import LOOK_ALIKES, SPELLINGS

import jax_norm

RNG = np.random.default_rng(0)
X = RNG.normal(0.5, size=(4, 6, 8, 64))
S, B = RNG.normal(size=(2, 64)).astype(f32)


def in_float64(function):
    def exact(*arrays):
        with mock.patch.object(spellings, "F32", jnp.float64):
            return function(*arrays)

    return exact


@pytest.mark.parametrize("function", SPELLINGS)
def test_each_reaches_a_kernel_in_both_directions(function):
    x = X.astype(bf16)
    (name,) = found_in(function, x, S, B)
    kind = "rms" if function.__name__ == "l2_heads" else function.__name__.rpartition("_")[2]
    assert name == f"{kind}_norm"
    assert len(kernels_of(function, x, S, B)) == 2
    rewritten = str(jax.make_jaxpr(jax_norm.accelerate(function))(x, S, B))
    assert "reduce_sum" not in rewritten and "dot_general" not in rewritten


@pytest.mark.parametrize(
    ("dtype", "magnitude"),
    [
        (f32, 1e-3),
        *(
            pytest.param(*p, marks=pytest.mark.arithmetic)
            for p in [(f32, 1), (bf16, 1), (bf16, 1e-3)]
        ),
    ],
)
@pytest.mark.parametrize("function", SPELLINGS + LOOK_ALIKES)
def test_values_and_gradients(platform, function, dtype, magnitude):
    x = (X * magnitude).astype(dtype)
    check(function, x, S, B, exact=in_float64(function), tolerance=2e-5 if dtype == f32 else 2**-8)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("frozen_statistic", "stop_gradient"),
        ("uncentred_numerator", "does not subtract the mean"),
        ("wrong_axis", "come back along other axes"),
        ("shared_intermediates", "also used elsewhere"),
        ("own_derivative", "derivative rule of its own"),
    ],
)
def test_a_near_miss_gives_its_reason_and_stays_as_it_was(name, reason):
    function, arrays = getattr(spellings, name), (X.astype(f32), S, B)
    (row,) = jax_norm.explain(function, *arrays).rows
    assert (row.norm, row.path) == ("near miss", "JAX") and reason in row.reason
    with pytest.warns(UserWarning, match="accelerate found no norm"):
        after = jax.make_jaxpr(jax_norm.accelerate(function))(*arrays)
    before = jax.make_jaxpr(function)(*arrays)
    assert [e.primitive for e in after.eqns] == [e.primitive for e in before.eqns]


@pytest.mark.parametrize(("channels", "path"), [(64, "kernel"), (63, "JAX")])
def test_a_norm_over_the_first_channels_needs_a_width_that_can_be_turned(channels, path):
    arrays = X.astype(f32)[..., :channels], S[:channels], B[:channels]
    (row,) = jax_norm.explain(spellings.convnext_layer, *arrays).rows
    assert row.path == path and ("not among x's last" in row.reason) == (path == "JAX")


def test_a_variance_over_other_axes_than_the_mean_is_a_near_miss():
    def function(x):
        return (x - x.mean(-1, keepdims=True)) / x.std((2, 3), keepdims=True)

    (row,) = jax_norm.explain(function, X.astype(f32)).rows
    assert row.norm == "near miss" and "over different axes" in row.reason


def test_softmax_is_no_near_miss_of_a_norm():
    assert found_in(spellings.softmax, X.astype(f32), S, B) == ["softmax"]


def convolve(x):
    return jax.lax.conv(x, jnp.eye(64, dtype=x.dtype)[:, :, None, None] + 0.01, (1, 1), "SAME")


@pytest.mark.parametrize("is_ours", [False, True], ids=["by hand", "ours"])
@pytest.mark.parametrize("is_mapped", [False, True], ids=["axis 1", "axis 0 under vmap"])
def test_a_norm_over_channels_first_is_a_row_norm_between_convolutions(
    platform, is_ours, is_mapped
):
    def norm(x, scale, bias):
        if is_ours:
            return jax_norm.layer_norm(x, scale, bias, axis=-3)
        y = (x - x.mean(-3, keepdims=True)) / jnp.sqrt(x.var(-3, keepdims=True) + 1e-5)
        return y * scale[:, None, None] + bias[:, None, None]

    def block(x, scale, bias):
        own = jax.vmap(norm, (0, None, None)) if is_mapped else norm
        return convolve(own(convolve(x), scale, bias))

    if is_ours and platform == "gpu":
        pytest.skip("`cuda` refuses this axis before any convolution is seen")
    x = X.transpose(0, 3, 1, 2).astype(f32)
    assert found_in(jax_norm.accelerate(block), x, S, B) == ["layer_norm"]
    assert kernels_of(block, x, S, B) == ["row_forward", "row_backward"]
    with jax.default_matmul_precision("highest"):
        check(block, x, S, B)
