"""On the benchmark's softmaxes, with fewer rows, errors are at most twice XLA's."""

import functools
import pathlib
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import as_written
from oracles.region import draw_gradients

sys.path.insert(0, str(pathlib.Path(__file__).parents[3]))
from benchmarks.regions.neighbours import SOFTMAXES


def draw(region, spread):
    rng, (*rows, width) = np.random.default_rng(0), region.shape
    types = region.types((4, 2, 64, width) if len(rows) > 1 else (64, width))
    floats = lambda like: rng.normal(0, spread, like.shape).astype(like.dtype)  # noqa: E731
    others = {
        "bool": lambda like: rng.random(like.shape) < 0.9,
        "int32": lambda like: rng.integers(width, size=like.shape, dtype=np.int32),
    }
    return [others.get(like.dtype.name, floats)(like) for like in types]


@pytest.mark.arithmetic
@pytest.mark.parametrize("spread", [1, 8])
@pytest.mark.parametrize("name", SOFTMAXES)
def test_errors(name, spread, platform, record_property):
    function = functools.partial(SOFTMAXES[name].function, None)
    arrays = draw(SOFTMAXES[name], spread)
    given = draw_gradients(function, arrays)
    with mock.patch.object(jnp, "float32", jnp.float64):
        expected = as_written.in_double(function, arrays, given)
    assert jax.tree.leaves(expected)[0].dtype == np.float64
    ours, stock = (
        as_written.run(f, arrays, given) for f in (as_written.accelerated(function), function)
    )
    for *pair, right in zip(ours, stock, expected, strict=True):
        errors = [np.abs(np.asarray(array, np.float64) - right) for array in pair]
        ratios = [measure(errors[0]) / measure(errors[1]) for measure in (np.linalg.norm, np.max)]
        record_property("ratios", [*map(float, ratios)])
        assert max(ratios) <= 2
