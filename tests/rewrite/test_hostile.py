"""Wherever a random function is finite as written, it is so under `accelerate`, and agrees."""

import pytest
from oracles.hostile_regions import hostile_region
from oracles.step_by_step import check

ON_THE_CPU, ON_THE_GPU = 12, 300
# For values and for gradients. Ours pass a cast unrounded, and the function's own are rounded.
TOLERANCES = {"float32": (1e-4, 1e-2), "bfloat16": (3e-2, 0.1), "float16": (4e-3, 0.1)}


@pytest.mark.arithmetic
@pytest.mark.parametrize(
    ("platform", "seed"),
    [("cpu", seed) for seed in range(ON_THE_CPU)]
    + [pytest.param("gpu", seed, marks=pytest.mark.gpu) for seed in range(ON_THE_GPU)],
    indirect=["platform"],
)
def test_guards_comparisons_and_casts(platform, seed):
    function, arrays = hostile_region(seed)
    tolerance, for_gradients = TOLERANCES[arrays[0].dtype.name]
    values, gradients = check(
        function, *arrays, tolerance=tolerance, outliers=0.004, gradient_slack=(for_gradients, 0.05)
    )
    assert values > 0.5 and gradients > 0.1
