"""What holds for all frameworks alike."""

import subprocess
import sys

import flax.linen as nn
import haiku as hk
import jax
import pytest
from oracles.layers import X, assert_is_fused_block, resnet_block

import jax_norm.haiku
import jax_norm.linen


def linen_block():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return resnet_block(
                lambda _, x: nn.Conv(8, 3, use_bias=False)(x),
                lambda _, x: nn.BatchNorm(False)(x),
                x,
            )

    variables, apply = Block().init(jax.random.key(0), X), jax_norm.linen.accelerate(Block().apply)
    return lambda x: apply(variables, x, mutable=["batch_stats"])[0]


def haiku_block():
    @hk.transform_with_state
    def block(x):
        return resnet_block(
            lambda _, x: hk.Conv2D(8, 3, with_bias=False)(x),
            lambda _, x: hk.BatchNorm(True, True, 0.9)(x, True),
            x,
        )

    variables = block.init(jax.random.key(0), X)
    return lambda x: jax_norm.haiku.accelerate(block).apply(*variables, None, x)[0]


@pytest.mark.parametrize("make", [linen_block, haiku_block])
def test_a_resnet_block(make):
    assert_is_fused_block(make())


@pytest.mark.parametrize(
    ("module", "extra"),
    [("linen", "flax"), ("nnx", "flax"), ("haiku", "haiku"), ("equinox", "equinox")],
)
@pytest.mark.once
def test_each_is_optional(module, extra):
    code = f"import sys; sys.modules['{extra}'] = None; import jax_norm; print('ok')"
    code += f"; import jax_norm.{module}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "ok\n" and f"ImportError: jax_norm.{module} needs" in result.stderr
    assert f"its `{extra}` extra" in result.stderr
