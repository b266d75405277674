"""The build fails if a struct, enum or constant changes that 0.2.0's saved kernels rely on."""

import pathlib
import shutil
import subprocess

import pytest

from jax_norm._backends.codegen.buffers import Role
from jax_norm._backends.row.schedule import ExchangeKind

pytestmark = pytest.mark.once

SOURCES = pathlib.Path(__file__).parents[2] / "src"


def compile_checks(sources):
    command = [
        "c++",
        "-std=c++20",
        "-fsyntax-only",
        "-I",
        sources,
        sources / "host/saved_programs/frozen.cc",
    ]
    return subprocess.run(command, capture_output=True, text=True)


def test_nothing_has_changed():
    result = compile_checks(SOURCES)
    assert result.returncode == 0, result.stderr


def test_the_generator_has_the_same_numbers():
    assert [*map(int, Role)] == [*range(15)] and (Role.SUM, Role.BITS_OUTPUT) == (7, 10)
    assert (ExchangeKind.SUMS, ExchangeKind.MOMENTS, ExchangeKind.MAX) == (0, 1, 2)


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("device/row/plan.h", "float_width, inverse_width;", "inverse_width, float_width;"),
        ("device/slab/plan.h", "  int whole_tiles;", "  float whole_tiles;"),
        ("device/slab/plan.h", "kTableRows = 3", "kTableRows = 4"),
        ("device/parts/types.h", "kF32, kBF16, kF16", "kF32, kF16, kBF16"),
    ],
)
def test_a_change_is_noticed(tmp_path, file, old, new):
    sources = shutil.copytree(SOURCES, tmp_path / "src")
    (sources / file).write_text((sources / file).read_text().replace(old, new))
    assert "static assertion failed" in compile_checks(sources).stderr
