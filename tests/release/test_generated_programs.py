"""Programs that 0.2.0 exported, with the machine code of generated kernels, still run."""

import math
import re

import numpy as np
import pytest
from oracles.region import check
from release.generated_cases import CASES, load
from support.devices import pretending

from jax_norm import _native

TOLERANCE = 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_a_saved_program_gives_the_right_values_and_gradients(name):
    case, program = CASES[name], load(name).call
    check(case.function, *case.draw(), program=program, tolerance=TOLERANCE)
    # Without clusters and cooperative launches, rows are streamed and slabs take several launches.
    with pretending(7, 163, False, False):
        check(case.function, *case.draw(), program=program, tolerance=TOLERANCE)


@pytest.mark.arithmetic
@pytest.mark.parametrize("name", ["row_ragged", "row_masked", "slab_copies"])
def test_the_oracle_accepts_the_jax_path(name):
    check(CASES[name].function, *CASES[name].draw(), tolerance=TOLERANCE)


def calls_of(name):
    """Each custom call's text, and the shapes of its operands and results."""
    for line in load(name).vjp().mlir_module().splitlines():
        if "custom_call @jax_norm_" in line:
            types = re.findall(r"tensor<((?:\d+x)+)", line.rpartition("} : (")[2])
            yield line, [[*map(int, sizes.split("x")[:-1])] for sizes in types]


def numbers(line, name):
    return [*map(int, re.findall(r"-?\d+", re.search(rf"\b{name} = \D*?([-\d, ]+)", line)[1]))]


@pytest.mark.parametrize("name", CASES)
def test_a_saved_program_loads_and_calls_handlers_that_exist(name):
    case, program = CASES[name], load(name)
    assert [(own.shape, own.dtype) for own in program.in_avals] == [
        (shape, np.dtype(dtype)) for shape, dtype in case.types
    ]
    handlers = [re.search(r'handler = "(\w+)"', line)[1] for line, _ in calls_of(name)]
    assert len(handlers) >= 2 and handlers[0] == f"jax_norm_{case.handler}"
    assert {*handlers} <= {*_native.handlers()}


@pytest.mark.parametrize("name", [n for n, case in CASES.items() if case.handler == "row_region"])
def test_a_saved_row_kernels_workspace_is_still_large_enough(name):
    sum_role = 7
    for line, (x, *_, (workspace,)) in calls_of(name):
        (start,), (end,) = numbers(line, "rows_start"), numbers(line, "rows_end")
        sizes = (math.prod(part) for part in (x[:start], x[start:end], x[end:-1]))
        sums = numbers(line, "roles").count(sum_role)
        reductions = int(re.search(r"reductions = dense<.*?> : tensor<(\d+)", line)[1])
        needed = _native.row.workspace_bytes(_native.row.Shape(*sizes, x[-1]), sums, reductions)
        assert needed + numbers(line, "spare_bytes")[0] <= workspace
