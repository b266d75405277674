"""Each family's main cases as a user runs them: with the cost model, and no `implementation`."""

import jax
import pytest
from oracles import batch, group, row
from oracles.batch import Case, bf16, custom_calls, pull_back
from oracles.group import GroupCase
from oracles.row import RowCase
from support.regions import is_generated

import jax_norm

pytestmark = pytest.mark.weighs

ADD = ("scale", "bias", "residual")
CASES = {
    "batch": (batch.check, Case((32, 14, 14, 128), activation="relu")),
    "batch add relu": (
        batch.check,
        Case((32, 14, 14, 128), dtype=bf16, activation="relu", residual=True),
    ),
    "group": (row.check, GroupCase((8, 16, 16, 256), groups=32, activation="silu")),
    "instance": (row.check, GroupCase((8, 32, 32, 64), groups=64)),
    "layer": (row.check, RowCase((1024, 768))),
    "rms": (row.check, RowCase((1024, 1024), "rms", dtype=bf16)),
    "add layer with dropout": (row.check, RowCase((1024, 768), arrays=ADD, rate=0.1)),
}


@pytest.mark.parametrize("line", [lambda f: f, jax_norm.fuse], ids=["called", "fused"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("device_kind", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_it_takes_the_kernels_and_is_right(name, line, device_kind):
    check, case = CASES[name]
    function, inputs = line(case.function(None)), case.draw()
    given = jax.eval_shape(function, inputs)
    calls = custom_calls(lambda *arrays: pull_back(function, *arrays), inputs, given)
    assert [call[0] for call in calls] == ["forward", "backward"]
    check(case, None, inputs, function=function)


@pytest.mark.parametrize("family", [batch, group, row], ids=["batch", "group", "row"])
def test_every_call_without_a_mask_has_a_built_kernel(family):
    for seed in range(40):
        case = family.random_case(seed, 400)
        assert not is_generated(jax_norm.fuse(case.function("cuda")), case.draw()), case
