"""A barrier follows each large result, so that XLA cannot put it over an operand."""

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


@pytest.mark.parametrize("name", NORMS)
def test_large_results_get_a_barrier_and_small_ones_room_in_the_workspace(name):
    step = jax.value_and_grad(lambda *arrays: NORMS[name](*arrays).sum(), (0, 1))
    text = lower_for_cuda(step, np.ones((4, 1024, 64), f32), np.ones(64, f32))
    barriers = re.findall(r"optimization_barrier %\d+#\d+ : tensor<([\dx]+)xf32>", text)
    assert [np.prod([*map(int, shape.split("x"))]) for shape in barriers] == [4 * 1024 * 64] * 2
    spare = re.findall(r"spare_bytes = (\d+)", text)
    assert len(spare) == 2 and all(int(size) >= 4 * 64 for size in spare)
