"""A barrier follows each result that XLA must not put over an operand."""

import re

import jax
import numpy as np
import pytest
from oracles.batch import f32, lower_for_cuda

import jax_norm

NORMS = {
    "batch": lambda x, s: jax_norm.batch_norm(x, s)[0],
    "group": lambda x, s: jax_norm.group_norm(x, s, num_groups=2),
    "layer": jax_norm.layer_norm,
}


def results_without_a_barrier(name, shape):
    """The sizes of the used results of forward and backward that have none."""
    step = jax.value_and_grad(lambda *arrays: NORMS[name](*arrays).sum(), (0, 1))
    text, sizes = lower_for_cuda(step, np.ones(shape, f32), np.ones(shape[-1], f32)), []
    calls = [part for part in text.split("func.func") if "custom_call" in part]
    assert len(calls) == 2
    for function in calls:
        call, types = re.search(r"(%\d+):\d+ = stablehlo.custom_call.* -> (.*)", function).groups()
        for index, own in enumerate(re.findall(r"tensor<([\dx]+)x\w+>", types)):
            uses = [line for line in function.splitlines() if f"{call}#{index}" in line]
            if any("optimization_barrier" not in line for line in uses):
                sizes.append(np.prod([*map(int, own.split("x"))]))
    return sizes


@pytest.mark.parametrize("name", NORMS)
def test_every_result_has_one(name):
    assert results_without_a_barrier(name, (4, 32, 64)) == []


def test_except_a_sum_over_many_rows():
    assert results_without_a_barrier("layer", (4, 1024, 64)) == [64]
