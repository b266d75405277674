"""Puts group norm's primitives together into a differentiable call.

x is (samples, outer, channels, inner), and parameters are (samples or 1, channels).
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_norm._ops.batch import primitives as batch
from jax_norm._ops.batch.arrays import MOMENTS, SUMS
from jax_norm._ops.batch.reference import Options
from jax_norm._ops.cost import fits_a_block
from jax_norm._ops.group import reference
from jax_norm._primitive import debugging, varying
from jax_norm._primitive.gradient import with_gradient
from jax_norm._primitive.kernel import Arrays, Call, Names, Partition
from jax_norm._primitive.primitive import Primitive


def _has_whole_samples(call: Call, shape: tuple[int, ...], shard: tuple[int, ...]) -> bool:
    return shard[-3:] == shape[-3:]


def _primitive(direction: str, function: Callable[..., Arrays], **more: Any) -> Primitive:
    target = f"jax_norm_group_{direction}"
    title = f"the {direction} pass of jax_norm's group or instance norm"
    return batch.slab_primitive(target, title, function, Partition(_has_whole_samples), **more)


_forward = _primitive("forward", reference.forward, always=MOMENTS, writes_output=True)
_backward = _primitive("backward", reference.backward, always=SUMS, gradients=("dy",))


@functools.partial(debugging.jit_unless_checking, static_argnums=(1, 2))
def group_norm(inputs: Arrays, options: Options, demands_kernel: bool) -> jax.Array:
    is_fused = fits_a_block(options.group, inputs["x"].shape[-1])
    norm = _Norm(options, demands_kernel, is_fused)
    # Outside the custom rule, so that JAX sums the gradients of what the devices share.
    return with_gradient(norm.forward, norm.backward)(varying.unify(inputs))["y"]


@dataclasses.dataclass(frozen=True)
class _Norm:
    options: Options
    demands_kernel: bool
    is_fused: bool  # Otherwise the groups are pooled between batch norm's split kernels.

    def forward(self, inputs: Arrays, wanted: Names) -> tuple[Arrays, Arrays]:
        how = (self.options, self.demands_kernel)
        if self.is_fused:
            results = _forward(inputs, ("y", *MOMENTS, "excess"), *how)
        else:
            own = batch.stats({"x": inputs["x"]}, MOMENTS, *how)
            results = reference.pool(self.options, own, inputs.get("pre_bias"))
            results |= batch.apply(_operands(inputs | results), ("y",), *how)
        return {"y": results.pop("y")}, inputs | results

    def backward(self, saved: Arrays, gradients: Arrays, wanted: Names) -> Arrays:
        operands, dy = _operands(saved), {"dy": gradients["y"]}
        if self.is_fused:
            results = _backward(operands, ("dx", *SUMS), self.options, self.demands_kernel, dy)
        else:
            merge = functools.partial(reference.share_gradients, self.options)
            run = batch.split_backward(self.demands_kernel)
            results = run(merge, self.options, operands, dy, ("dx",))
        if "pre_bias" in wanted:
            results["dpre_bias"] = reference.pre_bias_gradient(self.options, saved, results)

        own = {name: results[f"d{name}"] for name in wanted}
        if shared := [name for name in wanted if own[name].shape != saved[name].shape]:
            # Stacked, so that XLA launches one kernel for all.
            sums = jnp.stack([own[name] for name in shared]).sum(1, keepdims=True)
            own |= zip(shared, jnp.unstack(sums), strict=True)
        return {name: gradient.astype(saved[name].dtype) for name, gradient in own.items()}


def _operands(arrays: Arrays) -> Arrays:
    """The arrays that a kernel needs once the moments are known. Those account for pre_bias."""
    return {name: arrays[name] for name in ("x", "scale", "bias", *MOMENTS) if name in arrays}
