"""Generated kernels spill nothing on the chips that tests/codegen leaves out."""

import pytest
from support.benchmark_regions import REGIONS, lower, stack_bytes


@pytest.mark.parametrize("chip", [80, 100, 120])
@pytest.mark.parametrize("name", REGIONS)
def test_the_benchmarks_regions(name, chip):
    _, cubins = lower(name, chip)
    assert {*map(stack_bytes, cubins)} == {0}
