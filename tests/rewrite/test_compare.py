"""`compare` measures both sides, and reports what it measured."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.fuse_cases import S, X

import jax_norm
from jax_norm._primitive import marker
from jax_norm._rewrite import comparison


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    monkeypatch.setattr(comparison, "_SECONDS_A_ROUND", 1e-3)


def model(x, scale, power=1):
    return {"y": jax.nn.standardize(x) * scale**power, "label": "text", "index": x.argmax()}


@pytest.mark.parametrize("fn", [model, jax_norm.accelerate(model)], ids=["plain", "accelerated"])
def test_both_sides_of_both_passes(fn, platform):
    result = jax_norm.compare(fn, X, S, power=2, grad=True)
    for part in (result.forward, result.gradient):
        assert 0 < part.relative_difference < 1e-5 and part.difference > part.relative_difference
        assert part.speedup == part.stock.seconds / part.accelerated.seconds
        for side in (part.stock, part.accelerated):
            assert 0 < side.fastest <= side.seconds <= side.slowest and side.compile_seconds > 0
    text = str(result)
    assert ("There is no NVIDIA GPU" in text) == (platform == "cpu")
    assert f"Speedup {result.gradient.speedup:.2f}x" in text and text.count("scratch MiB") == 2


@pytest.mark.parametrize(("change", "expected"), [(3.0, 3.0), (np.nan, np.inf)])
def test_a_difference_and_more_memory_show(change, expected):
    def different(x):
        if not marker.marking_for.value:
            return jax_norm.rms_norm(x), jnp.full(2, np.nan), 6.0 + 0 * x
        wasted = jnp.sort(jnp.tile(x.ravel(), 100) * jnp.arange(100 * x.size))[x.size]
        return jax_norm.rms_norm(x), jnp.full(2, np.nan), 6.0 + change + 0 * (x + wasted)

    result = jax_norm.compare(different, X)
    assert result.gradient is None
    assert result.forward[2:] == (expected, expected / 6)
    assert result.forward.accelerated.scratch_bytes > result.forward.stock.scratch_bytes


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    jax_norm.compare(model, X, S)
    assert ("forward: round 9 of 9" in capsys.readouterr().err) == is_terminal


def test_errors():
    with pytest.raises(TypeError, match="fn must be callable"):
        jax_norm.compare(X)
    with pytest.raises(TypeError, match="args must be real arrays"):
        jax_norm.compare(model, jax.ShapeDtypeStruct(X.shape, X.dtype), S)
    with pytest.raises(TypeError, match="grad must be True or False"):
        jax_norm.compare(model, X, S, grad=0)
    with pytest.raises(ValueError, match="grad=True needs a floating-point array"):
        jax_norm.compare(jnp.sin, np.arange(3), grad=True)
