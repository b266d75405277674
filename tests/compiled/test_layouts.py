"""Between convolutions, a norm's kernels add no transpose of x's size."""

import math
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P
from support.hlo import compiled_text, kernel_calls, on

import jax_norm
from jax_norm._rewrite import layout
from jax_norm._runtime import extension


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("kind", ["batch", "instance"])
@pytest.mark.parametrize("order", ["N{}C", "NC{}"])
@pytest.mark.parametrize("spatial", ["W", "HW", "DHW"])
def test_no_transpose_is_added(h100s, spatial, order, kind, dtype):
    labels = order.format(spatial)
    shape = tuple({"N": 4, "C": 32}.get(label, 24) for label in labels)
    axes = [i for i, label in enumerate(labels) if label in spatial + "N" * (kind == "batch")]

    def loss(x, weights, scale):
        for _ in range(3):
            numbers = labels, f"{spatial}IO", labels
            x = jax.lax.conv_general_dilated(
                x, weights, (1,) * len(spatial), "SAME", None, None, numbers
            )
            x = jax.nn.relu(
                jax.nn.standardize(x, tuple(axes)) * jnp.expand_dims(scale, [*{0, *axes}])
            )
        return x.astype(jnp.float32).sum()

    shapes = shape, (*[3] * len(spatial), 32, 32), (32,)
    types = [on(h100s(1), jax.ShapeDtypeStruct(own, dtype), P()) for own in shapes]
    stock, ours = (
        compiled_text(jax.jit(jax.grad(f, (1, 2))), *types)
        for f in (loss, jax_norm.accelerate(loss))
    )

    def count_transposes(text):
        sizes = re.findall(r"\[([\d,]+)\]\S* transpose\(", text)
        return sum(math.prod(map(int, own.split(","))) == types[0].size for own in sizes)

    assert len(kernel_calls(ours)) == 6 and count_transposes(ours) <= count_transposes(stock)


@pytest.mark.parametrize("major", [8, 9])
def test_the_rule_is_that_of_xla(h100s, monkeypatch, major):
    monkeypatch.setattr(extension, "local_capabilities", lambda: [10 * major])
    bf16, f32, f8 = jnp.bfloat16, jnp.float32, jnp.float8_e4m3fn
    dtypes = [(bf16, bf16), (bf16, f32), (f32, f32), (jnp.int8, f32), (f8, bf16), (f8, f32)]
    cases = [(spatial, *pair) for spatial in ("W", "HW", "DHW") for pair in dtypes]
    cases.remove(("DHW", jnp.int8, f32))  # XLA's releases differ on this one.

    def convolve(index, x, weights):
        spatial, _, result = cases[index]
        numbers = f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"
        with jax.named_scope(f"case{index}"):
            return jax.lax.conv_general_dilated(
                x, weights, [1] * len(spatial), "SAME", None, None, numbers, 1, 1, None, result
            )

    def convolve_all(pairs):
        return [convolve(index, *pair) for index, pair in enumerate(pairs)]

    types = [
        [
            on(h100s(1, major=major), jax.ShapeDtypeStruct(shape, dtype), P())
            for shape in ((4, *[24] * len(spatial), 32), (*[3] * len(spatial), 32, 32))
        ]
        for spatial, dtype, _ in cases
    ]
    text = compiled_text(jax.jit(convolve_all), types)
    labels = re.findall(r"dim_labels=\S+->(\w+).*op_name=\S*case(\d+)", text)
    expected = {cases[int(index)]: label.endswith("f") for label, index in labels}
    eqns = jax.make_jaxpr(convolve_all)(types).eqns
    assert dict(zip(cases, map(layout._is_channels_last, eqns), strict=True)) == expected
