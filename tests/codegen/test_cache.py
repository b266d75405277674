"""The cache on disk saves a second process all compiling. If it fails, that costs only time."""

import os
import subprocess
import sys

import pytest

from jax_norm._runtime import cache

PROGRAM = """
import sys
import jax, numpy as np, jax_norm
from jax_norm._runtime import compiler

compile, kinds = compiler._compile, []
compiler._compile = lambda *args: kinds.append(args[-1]) or compile(*args)
x = np.linspace(-1, 2, 64, dtype=np.float32).reshape(2, 32)
for slope in map(float, sys.argv[1:]):
    def norm(x, implementation):
        activation = lambda y: jax.nn.leaky_relu(y, slope)
        return jax_norm.rms_norm(x, activation=activation, implementation=implementation)

    lowered = jax.jit(lambda x: norm(x, "cuda")).trace(x).lower(lowering_platforms=("cuda",))
    if jax.default_backend() == "gpu":
        np.testing.assert_allclose(lowered.compile()(x), norm(x, "xla"), 1e-5)
print(kinds.count("cubin"))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NORM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize(
    "_", [pytest.param("cpu", marks=pytest.mark.once), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_second_process_compiles_only_what_is_new(folder, _):
    def count_compiled(*slopes):
        return int(subprocess.check_output([sys.executable, "-c", PROGRAM, *slopes]))

    assert count_compiled("0.25") == 1
    assert count_compiled("0.25", "0.5") == 1


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_missing_until_it_is_written_again(folder, damage):
    cache.write("key", b"code")
    (folder / "key").write_bytes(damage((folder / "key").read_bytes()))
    assert cache.read("key") is None
    cache.write("key", b"code")
    assert cache.read("key") == b"code"


def test_an_entry_under_another_key_is_missing(folder):
    cache.write("key", b"code")
    (folder / "key").rename(folder / "other")
    assert cache.read("other") is None


@pytest.mark.parametrize("fault", ["a file for the folder", "a folder for the entry", "read-only"])
def test_a_cache_that_cannot_be_written(folder, fault):
    if fault == "a file for the folder":
        folder.write_text("")
    elif fault == "a folder for the entry":
        (folder / "key").mkdir(parents=True)
    elif os.geteuid() == 0:
        pytest.skip("root can write anywhere")
    else:
        folder.mkdir(mode=0o500)
    cache.write("key", b"code")
    assert cache.read("key") is None
    assert not [path for path in folder.parent.rglob("key.*")]


WRITER = """
import runpy, sys
cache = runpy.run_path(sys.argv[1])
code = bytes(range(256)) * 400
for _ in range(200):
    cache["write"]("key", code)
    assert cache["read"]("key") == code
"""


def test_processes_that_write_at_once(folder):
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, cache.__file__]) for _ in range(4)]
    assert [writer.wait() for writer in writers] == [0] * 4
    assert [path.name for path in folder.iterdir()] == ["key"]
