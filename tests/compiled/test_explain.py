"""`explain` counts the kernels that the compiled program has."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from oracles.step_by_step import by_hand
from support.hlo import compiled_text, kernel_calls, on

import jax_norm

pytestmark = pytest.mark.weighs

SPECS = {"one device": P(), "rows": P("a"), "features": P(None, None, "a")}


def model(large, small, thin):
    """The second norm is worth a kernel only with a gradient, and the third never is."""
    return jax.nn.gelu(by_hand("layer", large)), by_hand("rms", small), by_hand("batch", thin)


@pytest.mark.parametrize("has_gradient", [False, True], ids=["forward", "with a gradient"])
@pytest.mark.parametrize("split", SPECS)
def test_the_summary(h100s, split, has_gradient):
    devices, spec = 1 if split == "one device" else 4, SPECS[split]
    shapes = (64, 512, 1024), (256, 1, 4096), (4, 1, 2**20)
    types = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    cpus = jax.make_mesh(
        (devices,), ("a",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")
    )
    report = jax_norm.explain(model, *(t.update(sharding=NamedSharding(cpus, spec)) for t in types))
    pattern = r"With a gradient, (\d) of 3" if has_gradient else r"Without one, (\d) did"
    said = int(re.search(pattern, str(report))[1])

    def step(*arrays):
        y, pull_back = jax.vjp(jax_norm.accelerate(model), *arrays)
        return y, pull_back(y)

    function = step if has_gradient else jax_norm.accelerate(model)
    text = compiled_text(jax.jit(function), *(on(h100s(devices), t, spec) for t in types))
    assert len(kernel_calls(text)) == said * (1 + has_gradient)
    assert said == (0 if split == "features" else 1 + has_gradient)
