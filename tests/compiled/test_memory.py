"""A step needs no more scratch memory with `accelerate` than without."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P
from support.hlo import OPTIONS, on

import jax_norm
from benchmarks.models.moves import UNetDecoder
from benchmarks.models.zoo import BF16, Conv, Norms

pytestmark = pytest.mark.weighs

# As on a real GPU, XLA may fuse a concatenation into a matrix product.
WITH_FUSED_PRODUCTS = {"xla_gpu_enable_triton_gemm": True, "xla_gpu_cublas_fallback": False}


class WideningBlocks(nn.Module):
    @nn.compact
    def __call__(self, x):
        norm = Norms().batch
        for width in (128, 256, 384, 512):
            branch = Conv(width, (1, 1))(nn.silu(norm(Conv(width // 4, (3, 3))(x))))
            x = nn.silu(norm(branch) + norm(Conv(width, (1, 1))(x)))
        return x.mean((1, 2))


@pytest.mark.parametrize(
    ("model", "options"),
    [(WideningBlocks(), {}), (UNetDecoder(Norms()), WITH_FUSED_PRODUCTS)],
    ids=["SiLU after a shortcut", "a concatenation that a product reads too"],
)
def test_scratch(h100s, model, options):
    def loss(variables, x):
        return jnp.square(model.apply(variables, x, mutable=True)[0].astype(jnp.float32)).mean()

    x = jax.ShapeDtypeStruct((64, 32, 32, 64), BF16)
    types = jax.eval_shape(model.init, jax.random.key(0), x), x
    types = jax.tree.map(lambda array: on(h100s(1), array, P()), types)
    lowered = [
        jax.jit(jax.grad(function)).trace(*types).lower(lowering_platforms=("cuda",))
        for function in (loss, jax_norm.accelerate(loss))
    ]
    stock, ours = (
        program.compile(OPTIONS | options).memory_analysis().temp_size_in_bytes
        for program in lowered
    )
    assert ours <= 1.02 * stock
    assert "@jax_norm_" in lowered[1].as_text()
