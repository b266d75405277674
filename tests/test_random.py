"""Thousands of seeded shapes, dtypes, layouts and fusions on the kernels, against float64."""

import contextlib

import group_oracle
import jax
import numpy as np
import oracle
import pytest
import row_oracle
from devices import pretending

pytestmark = pytest.mark.gpu

EACH = 25  # Cases in one test.


def batch(seed, size):
    return oracle.check, oracle.random_case(seed, size)


def group(seed, size):
    return row_oracle.check, group_oracle.random_case(seed, size)


def row(seed, size):
    width = int(2 ** np.random.default_rng(seed).uniform(0, 12)) * (1, 4, 8)[seed % 3]
    return row_oracle.check, row_oracle.random_case(seed, size, [width])


COUNTS = {batch: 1000, group: 600, row: 800}


@pytest.mark.parametrize(
    ("draw", "first"),
    [(draw, 1000 + first) for draw, count in COUNTS.items() for first in range(0, count, EACH)],
)
def test_random_combinations(draw, first):
    for seed in range(first, first + EACH):
        rng = np.random.default_rng([seed, 1])
        check, case = draw(seed, int(2 ** rng.uniform(8, 19)))
        device = [None, None, (2, 99), (7, 163)][rng.integers(4)]
        try:
            with pretending(*device) if device else contextlib.nullcontext():
                check(case, "cuda")
        except Exception as error:
            error.add_note(f"seed {seed}, device {device}: {case!r}")
            raise
    jax.clear_caches()
