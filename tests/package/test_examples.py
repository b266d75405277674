"""The demo, the documentation's examples and the benchmark's models do what they say."""

import os
import pathlib
import re
import subprocess
import sys

import jax.numpy as jnp
import pytest

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_example(name, **environment):
    command = [sys.executable, ROOT / "examples" / name]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_demo(**environment):
    output = run_example("digits.py", **environment)
    assert float(re.search(r"accuracy: ([\d.]+)%", output)[1]) >= 97
    assert "of 6 norms reached a kernel" in output and re.search(r"rms_norm.* kernel\b", output)
    return output


@pytest.mark.once
def test_demo_on_two_cpu_devices():
    assert "JAX path, on 2 x cpu" in run_demo(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")


@pytest.mark.gpu
def test_demo_on_the_gpu():
    assert "CUDA kernels" in run_demo()


@pytest.mark.parametrize(
    ("platform", "path"),
    [("cpu", "JAX path"), pytest.param("cuda", "CUDA kernels", marks=pytest.mark.gpu)],
)
@pytest.mark.once
def test_the_transformer_learns_as_in_plain_jax(platform, path):
    output = run_example("transformer.py", JAX_PLATFORMS=platform)
    losses = [float(loss) for loss in re.findall(r"(?m)^ +\d+ +([\d.]+)", output)]
    assert path in output and losses[-1] < losses[0] / 2
    assert float(re.search(r"difference: (\S+)", output)[1]) < 1e-3


@pytest.mark.once
def test_data_parallel_training_under_jit_and_pmap():
    output = run_example("data_parallel.py", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")
    by_jit, by_pmap = (
        [*map(float, p)] for p in re.findall(r"4 devices: loss (\S+) -> (\S+)", output)
    )
    assert "1 of 1 norms reached a kernel" in output
    assert by_jit == pytest.approx(by_pmap, rel=1e-3) and by_jit[1] < by_jit[0] / 4


def test_the_documentation_of_nnx():
    pytest.importorskip("flax.nnx", exc_type=ImportError)  # It can lag behind a new jax.
    test_documentation(ROOT / "docs" / "frameworks.md", of_nnx=True)


def test_the_chart_shows_the_documented_figures(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.models import chart

    assert (ROOT / "docs" / "speed.svg").read_text() == chart.draw()


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_documentation(page, of_nnx=False):
    names = {"__name__": __name__}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        if ("import nnx" in block) == of_nnx or "import jax\n" in block:
            exec(compile(block, page.name, "exec"), names)
    assert jnp.isfinite(names["y"]).all()
