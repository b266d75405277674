"""A select that can only choose between two NaNs is not printed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles.batch import bf16, f32
from oracles.region import fused

from jax_norm._backends.codegen.simplify import simplified
from jax_norm._region.from_jaxpr import trace


def selects_in(function):
    return len(simplified(trace(function, [False])).nodes_with_op("select_n"))


def test_softplus_loses_its_select():
    assert trace(jax.nn.softplus, [False]).nodes_with_op("select_n", "custom")
    assert selects_in(jax.nn.softplus) == 0


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.where(x != x, 0, x + 1),
        lambda x: jnp.where(x != x, x + 1, 0),
        lambda x: jnp.where(x != 1, x + 1, x * 2),
        lambda x: jnp.where(x != x, x + 1, x**0),
        lambda x: jnp.where(jnp.sqrt(x) != jnp.sqrt(x), x + 1, x * 2),
    ],
    ids=["a guard", "a constant", "another test", "a step that drops NaN", "another value's NaN"],
)
def test_other_selects_stay(function):
    assert selects_in(function) == 1


@pytest.mark.parametrize("dtype", [f32, bf16])
@pytest.mark.parametrize("name", ["softplus", "log_sigmoid", "mish"])
def test_values_at_the_ends(path, name, dtype):
    activation = getattr(jax.nn, name)
    x = np.resize([np.nan, np.inf, -np.inf, 0, 1, -1, 30, -30], (4, 64)).astype(dtype)

    def region(norm, ones, x):
        return jax.lax.select(norm("rms", ones) > 0, activation(x), ones)

    actual = jax.jit(fused(region, path))(np.ones_like(x), x)
    tolerance = 4 * float(jnp.finfo(dtype).eps)
    np.testing.assert_allclose(np.asarray(actual, f32), activation(x.astype(f32)), tolerance)
