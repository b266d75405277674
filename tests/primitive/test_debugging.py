"""`jax_debug_nans` names the norm, and its traceback has the line that called it."""

import traceback

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_norm
import jax_norm.linen

X = np.random.default_rng(0).normal(size=(4, 3, 6, 8)).astype(np.float32)
NORMS = {
    "batch": lambda x, **options: jax_norm.batch_norm(x, **options)[0],
    "group": lambda x, **options: jax_norm.group_norm(x, num_groups=2, **options),
    "layer": jax_norm.layer_norm,
}
WRAPPERS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "grad": lambda f: jax.jit(jax.grad(f)),
    "vmap": lambda f: jax.jit(jax.vmap(f)),
    "fuse": lambda f: jax.jit(jax.value_and_grad(jax_norm.fuse(f))),
}


@pytest.fixture(params=[None, pytest.param("cuda", marks=pytest.mark.gpu)])
def norm(request, name):
    with jax.debug_nans():
        yield lambda x, **options: NORMS[name](x, implementation=request.param, **options)


def callers(caught):
    return [frame.name for frame in traceback.extract_tb(caught.tb)]


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("name", NORMS)
def test_forward(norm, name, wrapper):
    def culprit(x):
        return norm(0 * x, epsilon=0)

    def model(x):
        return norm(culprit(jax.nn.relu(norm(x)))).sum()

    with pytest.raises(
        FloatingPointError, match=f"forward pass of jax_norm's [a-z, ]*{name}"
    ) as caught:
        WRAPPERS[wrapper](model)(X)
    assert "culprit" in callers(caught)


@pytest.mark.parametrize("name", NORMS)
def test_backward(norm, name):
    with pytest.raises(
        FloatingPointError, match=f"backward pass of jax_norm's [a-z, ]*{name}.* dx"
    ):
        jax.jit(lambda x: jax.vjp(norm, x)[1](x * jnp.inf))(X)


@pytest.mark.parametrize("wrapper", ["eager", "fuse"])
@pytest.mark.parametrize("name", NORMS)
def test_no_false_alarm(norm, wrapper):
    results = WRAPPERS[wrapper](lambda x: jnp.sin(norm(x)).var() + norm(0 * x).sum())(X)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))


def test_infs():
    with jax.debug_infs(), pytest.raises(FloatingPointError, match=r"\(inf\).*jax_norm's layer"):
        jax_norm.layer_norm(X, np.full(8, 1e5, np.float32), dtype=jnp.float16)


def test_accelerate_still_switches_the_layers():
    model = nn.LayerNorm(epsilon=0)
    variables = model.init(jax.random.key(0), X)
    with jax.debug_nans(), pytest.raises(FloatingPointError, match="jax_norm's layer"):
        jax.jit(jax_norm.linen.accelerate(model.apply))(variables, 0 * X)
