"""Checks of the compiled kernels that cover every architecture, also those that never run here."""

import re

import pytest
from support.machine_code import cuobjdump

from jax_norm import _native


def test_each_architecture_has_code_and_the_newest_has_ptx():
    built = _native.ARCHITECTURES.split()
    assert set(built) <= set(re.findall(r"sm_(\d+)\.cubin", cuobjdump("--list-elf")))
    assert set(re.findall(r"sm_(\d+)\.ptx", cuobjdump("--list-ptx"))) == {built[-1]}


def test_kernels_spill_next_to_nothing():
    stack_bytes = [
        int(size) for size in re.findall(r"STACK:(\d+)", cuobjdump("--dump-resource-usage"))
    ]
    assert stack_bytes and max(stack_bytes) <= 32


def test_copies_have_no_misaligned_descriptor():
    """ptxas can give a copy with a cache hint an odd register pair, which the GPU refuses."""
    copies = re.findall(r"LDGSTS[^;]*", cuobjdump("--dump-sass"))
    assert copies
    assert [copy for copy in copies if re.search(r"desc\[UR\d*[13579]\]", copy)] == []


def test_cluster_code_that_is_left_out_traps():
    if "80" not in _native.ARCHITECTURES.split():
        pytest.skip("needs a build for sm_80")
    kernels = cuobjdump("--dump-sass", "--gpu-architecture=sm_80").split("Function : ")[1:]
    # A kernel whose form has its lanes compiled in never runs on a cluster.
    row_kernels = [code for code in kernels if re.search(r"row6kernel\w+ELi0EEE", code.split()[0])]
    assert row_kernels and all("BPT.TRAP" in code for code in row_kernels)
