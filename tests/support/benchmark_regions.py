"""Lowers the benchmark's regions, and reads their kernels' machine code."""

import pathlib
import re
import sys
import tempfile
from unittest import mock

from oracles.batch import lower_for_cuda
from support.machine_code import cuobjdump

from jax_norm._primitive import upcoming
from jax_norm._runtime import compiler, extension

sys.path.insert(0, str(pathlib.Path(__file__).parents[2]))
from benchmarks.regions import run as neighbours
from benchmarks.regions.neighbours import REGIONS


def lower(name, chip):
    """Returns the text of forward and backward, and the machine code of each kernel in it."""
    upcoming.start_all(None)  # Other tests' notes.
    region, target = REGIONS[name], extension.Target((chip,), may_differ=False)
    run = neighbours.step_of(region, neighbours.ours(region))
    with (
        mock.patch.object(extension, "target_of", return_value=target),
        mock.patch.object(compiler, "start", wraps=compiler.start) as start,
    ):
        text = lower_for_cuda(run, *neighbours.step_types(region))
    kernels = {call.args for call in start.call_args_list}
    assert {kernel[2:] for kernel in kernels} == {(chip, "cubin")}
    return text, [compiler.start(*kernel).result() for kernel in kernels]


def dump(cubin, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        pathlib.Path(file.name).write_bytes(cubin)
        return cuobjdump(option, file=file.name)


def stack_bytes(cubin):
    (size,) = re.findall(r"STACK:(\d+)", dump(cubin, "--dump-resource-usage"))
    return int(size)
