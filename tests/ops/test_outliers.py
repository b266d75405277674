"""Accuracy does not depend on any sample, position or channel being typical."""

import jax
import numpy as np
import pytest
from oracles import batch, row
from oracles.batch import Case, bf16, f32
from oracles.group import GroupCase
from oracles.row import RowCase

import jax_norm
from jax_norm._region.moments import measure_rows_at_once

pytestmark = pytest.mark.arithmetic


def with_outlier(case, where, kind):
    inputs = case.draw()
    x = np.random.default_rng(2).standard_normal(case.shape, f32) + 100 * (kind == "blank")
    x[where] = 0 if kind == "blank" else 1e4
    return inputs | {"x": x.astype(case.dtype)}


@pytest.mark.parametrize("sample", [0, -1])
@pytest.mark.parametrize(
    ("case", "kind"),
    [
        (Case((65536, 4, 5), (1,)), "blank"),
        (Case((4096, 16, 7), (1,)), "large"),
        (Case((4096, 3, 49), (1,), bf16, out_dtype=f32), "large"),
        (Case((264, 64, 128)), "large"),
    ],
    ids=str,
)
def test_an_outlying_sample(implementation, case, kind, sample):
    batch.check(case, implementation, with_outlier(case, sample, kind))


def test_an_outlying_channel_in_a_wide_group(implementation):
    case = GroupCase((8, 256, 64), groups=1, axis=1)
    inputs = with_outlier(case, np.s_[:, 0], "large")
    row.check(case, implementation, inputs, tolerance=3e-6)


def test_an_outlying_start_of_a_long_row(implementation):
    case = RowCase((1, 2**23), arrays=())
    row.check(case, implementation, with_outlier(case, np.s_[:, :4096], "large"), tolerance=3e-6)


# Only the GPU uses it. The CPU would merge a long row's values one by one, which is less exact.
@pytest.mark.parametrize("width", [512, pytest.param(32768, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("place", ["first", "last", "quarters"])
def test_the_single_reduction_of_small_calls(width, place):
    where = {"first": 0, "last": -1, "quarters": np.s_[:: width // 4]}[place]
    x = 100 + np.random.default_rng(0).standard_normal((2, width), f32)
    x[0, where], x[1, where] = 0, 1e4
    mean, var, _ = jax.jit(measure_rows_at_once)(x)
    for row_mean, row_var, values in zip(mean, var, np.float64(x), strict=True):
        assert abs(row_var[0] / values.var() - 1) < 1e-5
        assert abs(row_mean[0] - values.mean()) < 1e-5 * np.ptp(values)


NORMS = {
    "batch": lambda x, **options: jax_norm.batch_norm(x.T, **options)[0].T,
    "group": lambda x, **options: jax_norm.group_norm(
        x.reshape(len(x), -1, 4), num_groups=1, **options
    ).reshape(x.shape),
    "layer": jax_norm.layer_norm,
    "rms": jax_norm.rms_norm,
}


@pytest.mark.parametrize("name", NORMS)
def test_squares_that_overflow_spoil_only_their_own_statistic(implementation, name):
    """As docs/numerics.md says: right up to the limit, and 0 or NaN past it."""
    count = 4096
    unit = np.random.default_rng(0).standard_normal(count, f32)
    x = unit * f32([[1e18 / count**0.5], [1e30]])
    y = np.asarray(jax.jit(lambda x: NORMS[name](x, implementation=implementation))(x))
    centered = np.float64(unit) - (0 if name == "rms" else np.float64(unit).mean())
    batch.assert_close(y[0], centered / np.sqrt(np.square(centered).mean()))
    assert ((y[1] == 0) | np.isnan(y[1])).all()
