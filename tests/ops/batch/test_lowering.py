"""What a program becomes on CUDA. This needs the extension, but no GPU."""

import dataclasses

import jax
import numpy as np
import pytest
from oracles.batch import Case, bf16, custom_calls, f16, f32, lower_for_cuda, random_case

CASE = Case((6, 5, 16), dtype=bf16, activation="relu", residual=True)


def step_of(case, wrap=lambda norm: norm, implementation=None):
    """Forward and backward, with no arithmetic of its own."""

    def step(inputs):
        y, vjp = jax.vjp(lambda inputs: wrap(case.function(implementation))(inputs)["y"], inputs)
        return y, vjp(y)

    return step


def test_grad_is_exactly_two_calls():
    assert custom_calls(step_of(CASE), CASE.draw()) == [
        ("forward", {"x", "scale", "bias", "residual"}, {"y", "mean", "var", "gate"}),
        (
            "backward",
            {"x", "scale", "bias", "mean", "var", "gate", "dy"},
            {"dx", "dresidual", "dscale", "dbias"},
        ),
    ]
    operations = {
        word for word in lower_for_cuda(step_of(CASE), CASE.draw()).split() if "hlo." in word
    }
    assert {op for op in operations if op.startswith("stablehlo.")} == {
        "stablehlo.custom_call",
        "stablehlo.optimization_barrier",
        "stablehlo.reshape",
    }


def test_add_relu_keeps_x_and_one_bit_an_element():
    inputs = CASE.draw()
    _, vjp = jax.vjp(lambda inputs: CASE.function(None)(inputs)["y"], inputs)
    saved = sorted(leaf.nbytes for leaf in jax.tree.leaves(vjp))
    size, per_channel = inputs["x"].size, 16 * 4
    assert saved == [size // 8, *[per_channel] * 4, 2 * size]


def test_without_grad_there_is_no_gate():
    assert custom_calls(CASE.function(None), CASE.draw()) == [
        ("forward", {"x", "scale", "bias", "residual"}, {"y", "mean", "var"})
    ]


def test_unused_gradients_are_not_written():
    inputs = CASE.draw()
    calls = custom_calls(lambda inputs: step_of(CASE)(inputs)[1][0]["scale"], inputs)
    assert calls[-1][2] == {"dscale", "dbias"}


def test_checkpoint_recomputes_only_the_statistics():
    case = dataclasses.replace(CASE, residual=False)
    calls = custom_calls(step_of(case, jax.checkpoint), case.draw())
    forwards = [results for name, _, results in calls if name == "forward"]
    assert sorted(forwards, key=len) == [{"mean", "var"}, {"y", "mean", "var"}]


def test_inference_is_one_call_a_direction():
    case = dataclasses.replace(CASE, frozen=True)
    assert [call[0] for call in custom_calls(step_of(case), case.draw())] == ["apply", "backward"]


@pytest.mark.parametrize("mapped", ["x", "scale"])
def test_vmap_has_no_loop(mapped):
    inputs = CASE.draw()
    inputs[mapped] = np.stack([inputs[mapped]] * 7)
    step = jax.vmap(step_of(CASE), ({name: 0 if name == mapped else None for name in inputs},))
    assert [call[0] for call in custom_calls(step, inputs)] == ["forward", "backward"]
    text = lower_for_cuda(step, inputs)
    assert "while" not in text and "tensor<7x1x30x16x1xbf16>" in text


@pytest.mark.parametrize(("dtype", "out_dtype"), [(bf16, f32), (f32, bf16), (f16, f32)])
def test_the_kernel_converts(dtype, out_dtype):
    case = dataclasses.replace(CASE, dtype=dtype, out_dtype=out_dtype, parameter_dtype=dtype)
    assert "convert" not in lower_for_cuda(case.function(None), case.draw())


@pytest.mark.parametrize("seed", range(20))
def test_random_cases_reach_the_kernels(seed):
    case = random_case(seed)
    step = step_of(case, implementation="cuda" if case.frozen else None)  # Or else it is small.
    assert len(custom_calls(step, case.draw())) == 2


@pytest.mark.parametrize("mask", [None, True])
def test_the_jax_path_has_no_custom_call(mask):
    assert "custom_call" not in lower_for_cuda(CASE.function("xla", mask=mask), CASE.draw())
