"""The benchmark's regions leave XLA no work, and spill nothing. This needs no GPU."""

import math
import re

import pytest
from oracles.region import left_to_xla
from support.benchmark_regions import REGIONS, dump, lower, stack_bytes


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.arithmetic] * (i % 4 != 0)) for i, n in enumerate(REGIONS)],
)
def test_one_kernel_each_way(name):
    region, (text, cubins) = REGIONS[name], lower(name, 90)
    calls = 1 if region.passes[1] is None else 2
    assert len(re.findall(r"@jax_norm_\w+_region", text)) == len(cubins) == calls
    assert not left_to_xla(text, math.prod(region.shape) // 2)
    symbols = re.findall(r'symbol = "(\w+)"', text)
    for cubin in cubins:
        assert any(f".text.{symbol}\0".encode() in cubin for symbol in symbols)
        assert stack_bytes(cubin) == 0
        # See tests/device/test_machine_code.py.
        assert not re.search(r"LDGSTS[^;]*desc\[UR\d*[13579]\]", dump(cubin, "--dump-sass"))
