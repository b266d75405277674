"""Group norm and instance norm against float64, also on inputs that are known to be hard."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles.batch import assert_close, bf16, custom_calls, f16, f32, lower_for_cuda, pull_back
from oracles.group import UNET, GroupCase, random_case
from oracles.row import check, in_float64

import jax_norm

pytestmark = pytest.mark.arithmetic

layouts = pytest.mark.parametrize("axis", [-1, 1], ids=["last", "first"])


def case_of(samples, spatial, channels, axis, **more):
    shape = (samples, *spatial, channels) if axis == -1 else (samples, channels, *spatial)
    return GroupCase(shape, axis=axis, **more)


def normal(shape):
    return np.random.default_rng(5).standard_normal(shape, f32)


@pytest.mark.parametrize("seed", range(40))
def test_random_cases(implementation, seed):
    check(random_case(seed), implementation)


@layouts
@pytest.mark.parametrize(("channels", "groups"), [(40, 4), (6, None), (520, 2)])
def test_a_unet_block(implementation, channels, groups, axis):
    case = case_of(3, (4, 6), channels, axis, groups=groups, dtype=bf16, arrays=UNET)
    check(dataclasses.replace(case, activation="silu"), implementation)


@pytest.mark.parametrize("wanted", ["x", *UNET])
def test_one_gradient(implementation, wanted):
    case = GroupCase((3, 10, 24), groups=2, arrays=UNET, activation="silu")
    check(case, implementation, wanted=(wanted,))


def test_parameters_with_xs_rank(implementation):
    case = GroupCase((3, 8, 2, 5), groups=2, axis=1, arrays=UNET)
    inputs = case.draw()
    spread = inputs | {name: case.spread(inputs[name]) for name in UNET}
    norm = case.function(implementation)
    np.testing.assert_array_equal(norm(spread)["y"], norm(inputs)["y"])


@pytest.mark.parametrize("spatial", [(), (4, 6)], ids=str)
def test_one_sample_at_a_time(implementation, spatial):
    case = GroupCase((3, 20, *spatial), groups=2, axis=1, activation="silu")
    inputs = case.draw()
    outputs, given, gradients = case.expect(inputs, {"y": inputs["x"]})
    one = dataclasses.replace(case, axis=0).function(implementation)
    mapped = jax.vmap(one, ({"x": 0, "scale": None, "bias": None},))
    assert_close(pull_back(mapped, inputs, given), (outputs, gradients))


@pytest.mark.parametrize("spatial", [(), (4, 6)], ids=str)
def test_vmap_copies_no_parameter(spatial):
    case = GroupCase((3, 20, *spatial), groups=2, axis=1)
    one = dataclasses.replace(case, axis=0).function("cuda")
    text = lower_for_cuda(jax.vmap(one, ({"x": 0, "scale": None, "bias": None},)), case.draw())
    (operand_types,) = re.findall(r"@jax_norm.* : \((.*)\) ->", text)
    sizes = [np.prod([*map(int, t.split("x")[:-1])]) for t in re.findall("<(.*?)>", operand_types)]
    assert sizes == [np.prod(case.shape), 20, 20]


@layouts
def test_mask(axis):
    case = case_of(2, (9,), 6, axis, groups=2, arrays=UNET)
    check(case, None, mask=np.random.default_rng(0).random(case.shape) < 0.7)


def test_float64():
    case = GroupCase((2, 5, 12), groups=3, dtype=np.float64, arrays=UNET)
    with in_float64():
        inputs = jax.tree.map(np.float64, case.draw())
        assert_close(case.function(None)(inputs), case.formula()(inputs), 1e-13)


def test_grad_is_two_calls_and_keeps_only_x():
    case = GroupCase((3, 50, 40), groups=4, dtype=bf16, arrays=UNET, activation="silu")
    inputs = case.draw()
    calls = custom_calls(lambda i: pull_back(case.function(None), i, {"y": i["x"]}), inputs)
    assert [call[0] for call in calls] == ["forward", "backward"]
    *small, largest = sorted(
        a.size for a in jax.tree.leaves(jax.vjp(case.function(None), inputs)[1])
    )
    assert largest == inputs["x"].size and max(small) <= 3 * 40


@layouts
def test_large_mean(implementation, axis):
    case = case_of(2, (64,), 32, axis, groups=4)
    inputs = case.draw() | {"x": 1000 + 0.01 * normal(case.shape)}
    # float32 holds a mean of 1000 to 3e-5, which is 3e-3 of the spread.
    check(case, implementation, inputs, tolerance=2e-2)


@layouts
def test_outlier_first(implementation, axis):
    case = case_of(2, (512,), 40, axis, groups=2)
    x = normal(case.shape)
    x[0, 0, 0] = 1e4
    check(case, implementation, case.draw() | {"x": x})


def test_long_reduction(implementation):
    x = np.random.default_rng(0).random((1, 256, 256, 72, 32), f32)
    y = np.asarray(jax.jit(GroupCase(x.shape, groups=4).function(implementation))({"x": x})["y"])
    for start in range(0, 32, 8):
        group = x[..., start : start + 8]
        mean, var = group.mean(dtype=np.float64), group.var(dtype=np.float64)
        assert abs(y[..., start : start + 8] - (group - mean) / np.sqrt(var + 1e-5)).max() < 1e-5


def test_float16_neither_underflows_nor_overflows(implementation):
    options = dict(num_groups=2, implementation=implementation)
    assert not jax_norm.group_norm(jnp.zeros((1, 3, 10), f16), epsilon=1e-12, **options).any()
    signs = np.resize(np.float16([1, -1]), (1, 6, 8))
    np.testing.assert_array_equal(jax_norm.group_norm(4000 * signs, **options), signs)


@layouts
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_nan_stays_in_its_group(implementation, poison, axis):
    case = case_of(2, (16,), 40, axis, groups=4, activation="relu")
    inputs = case.draw()
    outputs, given, gradients = case.expect(inputs, {"y": inputs["x"]})
    np.moveaxis(inputs["x"], axis, 1)[1, 13, 5] = poison
    spoiled = np.zeros(case.shape, bool)
    np.moveaxis(spoiled, axis, 1)[1, 10:20] = True
    actual = jax.device_get(pull_back(case.function(implementation), inputs, given))
    for got, clean in ((actual[0]["y"], outputs["y"]), (actual[1]["x"], gradients["x"])):
        assert np.isnan(got[spoiled]).all()
        assert_close(got[~spoiled], clean[~spoiled])


@pytest.mark.parametrize("samples", [65535, 65536, 65537])
def test_grid_limit(implementation, samples):
    check(GroupCase((samples, 3, 8), groups=2, epsilon=0.01), implementation)


def test_one_value_a_group(implementation):
    case = GroupCase((3, 1, 4))
    inputs = case.draw()
    outputs, gradients = check(case, implementation, inputs)
    assert (outputs["y"] == inputs["bias"]).all() and not gradients["x"].any()


@pytest.mark.parametrize("shape", [(0, 4), (0, 3, 4), (2, 0, 4)], ids=str)
def test_empty(implementation, shape):
    case = GroupCase(shape, groups=2, arrays=UNET)
    inputs = case.draw()
    outputs, gradients = pull_back(case.function(implementation), inputs, {"y": inputs["x"]})
    assert outputs["y"].shape == shape and not any(g.any() for g in gradients.values())


def test_slices(implementation):
    case = GroupCase((2, 257, 120), groups=3, dtype=bf16, parameter_dtype=bf16)
    whole = dataclasses.replace(case, shape=(2, 257, 360)).draw()

    def sliced(whole):
        return {name: array[..., 121:241] for name, array in whole.items()}

    outputs = jax.jit(lambda whole: case.function(implementation)(sliced(whole)))(whole)
    assert_close(outputs, case.expect(sliced(whole), outputs)[0])


def test_zero_scale(implementation):
    case = GroupCase((2, 16, 8), groups=2)
    zeros = {"scale": np.zeros(8, f32), "bias": np.zeros(8, f32)}
    _, gradients = check(case, implementation, case.draw() | zeros)
    assert gradients["scale"].all() and not gradients["x"].any()
    relu = dataclasses.replace(case, activation="relu")
    assert not check(relu, implementation, case.draw() | zeros)[1]["scale"].any()


def test_flat(implementation):
    check(GroupCase((1024, 512), groups=8), implementation)


@pytest.mark.gpu
@pytest.mark.xdist_group("huge")
@pytest.mark.parametrize(("samples", "repeats"), [(1, 262_147), (65, 4099)], ids=str)
def test_past_2_to_the_32(samples, repeats):
    """A block of positions repeats, which leaves the statistics as they are."""
    if jax.devices()[0].memory_stats()["bytes_limit"] < 50e9:
        pytest.skip("needs a GPU with 80 GB")
    case = GroupCase((samples, 1, 256, 64), groups=8, dtype=f16, activation="silu")
    inputs = case.draw()
    outputs, given, gradients = case.expect(inputs, {"y": inputs["x"]})

    def repeat(array):
        return jnp.broadcast_to(array, (samples, repeats, 256, 64))

    @jax.jit
    def run(inputs, dy):
        inputs = inputs | {"x": repeat(inputs["x"])}
        got, grads = pull_back(case.function("cuda"), inputs, {"y": repeat(dy)})
        return [
            (got["y"][:, i : i + 1], grads["x"][:, i : i + 1])
            for i in (0, repeats // 2, repeats - 1)
        ], grads["scale"]

    picks, dscale = run(inputs, given["y"])
    for pick in picks:
        assert_close(pick, (outputs["y"], gradients["x"]), 1e-4)
    assert_close(dscale, repeats * gradients["scale"], 1e-3)
