"""Compiles for GPUs that are not there, and reads the result."""

import math
import re

import jax
from jax.sharding import NamedSharding

# Tuning would run kernels, and without Triton's matrix products compiling is quicker.
OPTIONS = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_shard_autotuning": False,
    "xla_gpu_enable_triton_gemm": False,
}


def on(mesh, array, spec):
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(mesh, spec))


def compiled_text(jitted, *types):
    with jax.sharding.use_abstract_mesh(jax.tree.leaves(types)[0].sharding.mesh.abstract_mesh):
        return jitted.trace(*types).lower(lowering_platforms=("cuda",)).compile(OPTIONS).as_text()


def allow(*names):
    return [jax.export.DisabledSafetyCheck.custom_call(f"jax_norm_{name}") for name in names]


def kernel_calls(text):
    """For each of our custom calls: its name, the types of its operands, and its attributes."""
    pattern = (
        r'target="jax_norm_(\w+)", operand_layout_constraints=\{(.*?\})\}, .*backend_config=(.*)'
    )
    return re.findall(pattern, text)


def size_of_x(call):
    return math.prod(map(int, re.match(r"\w+\[([\d,]+)\]", call[1])[1].split(",")))


def moved_bytes(text):
    """The size of each array that a collective gives. An async one lists its operands too."""
    kinds = r"(?:all-\w+(?:-all)?|collective-permute|reduce-scatter)"
    return [
        math.prod(map(int, filter(None, sizes.split(",")))) * int(bits or 8) // 8
        for types in re.findall(rf"= (?:\(\(.*?\), )?(.*?) {kinds}(?:-start)?\(", text)
        for bits, sizes in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", types)
    ]
