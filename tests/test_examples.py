"""The demo, the documentation's examples and the benchmark's models do what they say."""

import os
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_demo(**environment):
    command = [sys.executable, ROOT / "examples" / "digits.py"]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"accuracy: ([\d.]+)%", result.stdout)[1]) >= 97
    return result.stdout


def test_demo_on_two_cpu_devices():
    assert "JAX path, on 2 x cpu" in run_demo(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")


@pytest.mark.gpu
def test_demo_on_the_gpu():
    assert "CUDA kernels" in run_demo()


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_documentation(page):
    names = {"__name__": __name__}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(block, page.name, "exec"), names)
    assert jnp.isfinite(names["y"]).all()


def test_the_benchmarks_two_resnets_are_one_model(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.resnet import ResNet50

    images = jax.ShapeDtypeStruct((1, 224, 224, 3), jnp.bfloat16)
    stock, fused = (
        jax.eval_shape(ResNet50(f).init, jax.random.key(0), images) for f in (False, True)
    )
    assert stock == fused
    assert sum(leaf.size for leaf in jax.tree.leaves(fused["params"])) == 25_557_032
