"""What layer norm and RMS norm become on CUDA. This needs the extension, but no GPU."""

import re

import jax
import numpy as np
import pytest
from oracles.batch import bf16, custom_calls, f32, lower_for_cuda
from oracles.row import EVERYTHING, RowCase, only, random_case

ADD = RowCase((3, 5, 16), dtype=bf16, arrays=("scale", "bias", "residual"))
DROPOUT = RowCase((3, 5, 16), dtype=bf16, arrays=ADD.arrays, rate=0.1)


def step_of(function):
    """Forward and backward, with no arithmetic of its own."""

    def step(inputs):
        outputs, vjp = jax.vjp(function, inputs)
        return outputs, vjp(outputs)[0]

    return step


@pytest.mark.parametrize(
    "case",
    [
        RowCase((3, 5, 16), out_dtype=bf16, parameter_dtype=bf16, scale_offset=1),
        RowCase((3, 5, 16), "rms", bf16, ADD.arrays, residual_dtype=f32, activation="silu"),
        RowCase((3, 5, 16), parameter_shape=(3, 1, 16)),
        ADD,
    ],
    ids=["cast", "mixed", "adaLN", "add"],
)
def test_grad_is_exactly_two_calls(case):
    text = lower_for_cuda(step_of(case.function(None)), case.draw())
    assert re.findall(r"@jax_norm_(\w+)", text) == ["row_forward", "row_backward"]
    assert set(re.findall(r"stablehlo\.(\w+)", text)) == {
        "custom_call",
        "optimization_barrier",
        "reshape",
    }


def test_equal_gradients_are_written_once():
    assert custom_calls(step_of(ADD.function(None)), ADD.draw())[1] == (
        "backward",
        {"x", "scale", "bias", "stats", "dy", "dsum"},
        {"dresidual", "dscale", "dbias"},
    )


@pytest.mark.parametrize("case", [RowCase((3, 5, 16)), ADD, DROPOUT], ids=str)
def test_backward_keeps_one_activation_and_no_mask(case):
    inputs = case.draw()
    _, vjp = jax.vjp(case.function(None), inputs)
    *small, largest = sorted(leaf.size for leaf in jax.tree.leaves(vjp))
    assert largest == inputs["x"].size and max(small) <= 2 * 15


def test_unused_outputs_are_not_written():
    inputs = DROPOUT.draw()
    for name in ("y", "sum"):
        ((_, _, results),) = custom_calls(only([name], DROPOUT.function(None)), inputs)
        assert results == {name}


def test_unused_gradients_are_neither_read_nor_written():
    step = step_of(only(["y"], DROPOUT.function(None)))
    _, operands, results = custom_calls(lambda inputs: step(inputs)[1]["x"], DROPOUT.draw())[1]
    assert "dsum" not in operands and results == {"dx"}


def test_vmap_over_x_only_adds_rows():
    inputs = ADD.draw()

    def mapped(inputs):
        axes = {"x": 0, "residual": 0, "scale": None, "bias": None}
        return jax.vmap(RowCase((5, 16), arrays=ADD.arrays).function("cuda"), (axes,))(inputs)

    text = lower_for_cuda(mapped, inputs)
    assert "tensor<1x15x1x16xbf16>" in text and "tensor<3x1x1x16xf32>" not in text


@pytest.mark.parametrize("seed", range(20))
def test_random_cases_reach_the_kernels(seed):
    case = random_case(seed)
    assert len(custom_calls(step_of(case.function(None)), case.draw())) == 2


def test_the_jax_path_has_no_custom_call():
    case = RowCase((3, 16), arrays=EVERYTHING, rate=0.1)
    assert "custom_call" not in lower_for_cuda(case.function("xla"), case.draw())
    plain = RowCase((3, 16))
    masked = plain.function(None, mask=np.arange(16) > 3)
    assert "custom_call" not in lower_for_cuda(masked, plain.draw())
