"""RoPE joins its norm across transposes and sharding constraints."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracles.region import ROPES, check, fused, our_norm, turn_halves
from support.moves import draw, lowered

import jax_norm

X, S, ANGLES = (2, 6, 4, 64), (64,), (6, 32)


def words_of(function, *arrays):
    return [row.fused for row in jax_norm.explain(fused(function), *arrays).rows]


def heads_first(spelling, norm, x, scale, sines, cosines):
    tables = jax.lax.stop_gradient((sines, cosines))
    return spelling((norm("rms", x) * scale).swapaxes(1, 2), *tables)


@pytest.mark.parametrize("spelling", ROPES)
def test_across_a_transpose(path, spelling):
    function, arrays = functools.partial(heads_first, spelling), draw(X, S, ANGLES, ANGLES)
    ((*_, rope, transpose),) = words_of(function, *arrays)
    assert "RoPE" in (rope, *_) and transpose == "transpose"
    check(function, *arrays, implementation=path)


def test_from_a_packed_projection_to_heads_first(path):
    def function(norm, qk, *others):
        halves = (half.reshape(X) for half in jnp.split(qk, 2, -1))
        return [heads_first(turn_halves, norm, half, *others) for half in halves]

    arrays = draw((2, 6, 512), S, ANGLES, ANGLES)
    assert lowered(function, *arrays, compiles=False) == (4, set())
    check(function, *arrays, implementation=path)


def test_a_transpose_with_nothing_behind_it_stays_behind_the_norm():
    function = fused(lambda norm, x: norm("rms", x).swapaxes(1, 2))
    (eqn,) = jax.make_jaxpr(function)(*draw(X)).eqns
    assert eqn.params["region"].shape == X


@pytest.mark.parametrize("spelling", ROPES)
def test_across_a_constraint_and_before_grouped_queries(spelling):
    mesh = jax.make_mesh((2,), ("a",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])

    def function(norm, x, scale, sines, cosines):
        y = jax.lax.with_sharding_constraint(norm("rms", x, scale), NamedSharding(mesh, P("a")))
        return spelling(y, sines[:, None], cosines[:, None]).reshape(2, 6, 2, 2, 64)

    arrays = draw(X, S, ANGLES, ANGLES)
    (row,) = jax_norm.explain(functools.partial(function, our_norm(None)), *arrays).rows
    assert "RoPE" in row.fused
    assert "sharding_constraint" in str(jax.make_jaxpr(fused(function))(*arrays))
    check(function, *arrays)
