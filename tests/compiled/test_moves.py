"""XLA runs no kernel of its own on the arrays that a region moves."""

import math
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P
from oracles.step_by_step import by_hand
from support.hlo import compiled_text, kernel_calls, on

import jax_norm
from benchmarks.regions import run as neighbours
from benchmarks.regions.moves import MOVES


def count_kernels_of_xla(text, size):
    """Those that write at least so many elements."""
    entry = text[text.index("ENTRY") :]
    results = re.findall(r"= (.*?) (?:fusion|copy|transpose|pad|slice|concatenate)\(", entry)
    shapes = (re.findall(r"\[([\d,]+)\]", result) for result in results)
    return sum(any(math.prod(map(int, s.split(","))) >= size for s in some) for some in shapes)


@pytest.mark.parametrize("name", MOVES)
def test_the_benchmarks_regions(h100s, name):
    region = MOVES[name]
    types = jax.tree.map(lambda t: on(h100s(1), t, P()), neighbours.step_types(region))
    text = compiled_text(jax.jit(neighbours.step_of(region, neighbours.ours(region))), *types)
    assert len(kernel_calls(text)) == (4 if "Flux" in name else 2)
    assert count_kernels_of_xla(text, math.prod(region.shape) // 8) == 0


def test_the_pad_of_a_strided_convolution(h100s):
    def step(line, x, weights, given):
        def block(x, weights):
            y, numbers = jax.nn.relu(by_hand("batch", x)), ("NHWC", "HWIO", "NHWC")
            return jax.lax.conv_general_dilated(y, weights, (2, 2), "SAME", None, None, numbers)

        y, pull_back = jax.vjp(line(block), x, weights)
        return y, pull_back(given)

    shapes = (32, 56, 56, 64), (3, 3, 64, 64), (32, 28, 28, 64)
    types = [on(h100s(1), jax.ShapeDtypeStruct(shape, jnp.bfloat16), P()) for shape in shapes]
    stock, ours = (
        compiled_text(jax.jit(lambda *arrays, line=line: step(line, *arrays)), *types)
        for line in (lambda f: f, jax_norm.accelerate)
    )
    assert " pad(" in stock and count_kernels_of_xla(ours, math.prod(shapes[0])) == 0
