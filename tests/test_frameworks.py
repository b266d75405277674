"""What holds for all frameworks alike."""

import subprocess
import sys

import flax.linen as nn
import haiku as hk
import jax
import pytest
from flax import nnx
from layer_oracle import X
from oracle import custom_calls

import jax_norm.haiku
import jax_norm.linen
import jax_norm.nnx


def resnet_block(conv, norm, x):
    y = norm(1, conv(1, jax.nn.relu(norm(0, conv(0, x)))))
    return jax.nn.relu(y + norm(2, conv(2, x)))


def linen_block():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return resnet_block(
                lambda _, x: nn.Conv(8, 3)(x), lambda _, x: nn.BatchNorm(False)(x), x
            )

    variables, apply = Block().init(jax.random.key(0), X), jax_norm.linen.accelerate(Block().apply)
    return lambda x: apply(variables, x, mutable=["batch_stats"])[0]


def haiku_block():
    @hk.transform_with_state
    def block(x):
        return resnet_block(
            lambda _, x: hk.Conv2D(8, 3)(x), lambda _, x: hk.BatchNorm(True, True, 0.9)(x, True), x
        )

    variables = block.init(jax.random.key(0), X)
    return lambda x: jax_norm.haiku.accelerate(block).apply(*variables, None, x)[0]


def nnx_block():
    class Block(nnx.Module):
        def __init__(self, rngs):
            self.convs = nnx.List([nnx.Conv(8, 8, (3, 3), rngs=rngs) for _ in range(3)])
            self.norms = nnx.List([nnx.BatchNorm(8, rngs=rngs) for _ in range(3)])

        def __call__(self, x):
            return resnet_block(lambda i, x: self.convs[i](x), lambda i, x: self.norms[i](x), x)

    parts = nnx.split(jax_norm.nnx.accelerate(Block(nnx.Rngs(0))))
    return lambda x: nnx.merge(*parts, copy=True)(x)


@pytest.mark.parametrize("make", [linen_block, haiku_block, nnx_block])
def test_a_resnet_block_has_the_hand_fused_calls(make):
    def by_hand(x):
        def norm(x, **fused):
            return jax_norm.batch_norm(x, X[0, 0, 0], X[0, 0, 1], **fused)[0]

        return norm(norm(x, activation="relu"), residual=norm(2 * x), activation="relu")

    def calls_of(block):
        calls = custom_calls(jax.value_and_grad(lambda x: block(x).sum()), X)
        return {(name, *map(frozenset, arrays)) for name, *arrays in calls}

    block = make()
    assert calls_of(block) == calls_of(by_hand) != set()
    assert sorted(row.fused for row in jax_norm.explain(block, X).rows) == [
        (),
        ("add", "relu"),
        ("relu",),
    ]


@pytest.mark.parametrize(
    ("module", "extra"),
    [("linen", "flax"), ("nnx", "flax"), ("haiku", "haiku"), ("equinox", "equinox")],
)
def test_each_is_optional(module, extra):
    code = f"import sys; sys.modules['{extra}'] = None; import jax_norm; print('ok')"
    code += f"; import jax_norm.{module}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "ok\n" and f"ImportError: jax_norm.{module} needs" in result.stderr
    assert f"its `{extra}` extra" in result.stderr
