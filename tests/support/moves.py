"""Functions with moves beside their norms, and a look at which of those a region has taken."""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from oracles.batch import f32, lower_for_cuda
from oracles.region import cast, draw_gradients, fused, left_to_xla, step

from jax_norm._primitive import marker
from jax_norm._rewrite.graph import all_eqns
from jax_norm._runtime import compiler

KINDS = "layer", "rms", "batch", "group", "instance"


def normalized(norm, kind, x, *parameters):
    """Any kind of norm of a channels-last array, with a tanh after it, in float32 throughout."""
    y = norm(kind, cast(x, f32), *parameters, **{"groups": 4} if kind == "group" else {})
    return cast(jnp.tanh(jax.tree.leaves(y)[0]), x.dtype)


def draw(*shapes, dtype=f32):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(dtype if len(shape) > 1 else f32) for shape in shapes]


def moved_in(function, *arrays):
    """For each region, the numbers of its operands and of its results that have moves."""
    counts = []
    for eqn in all_eqns(jax.make_jaxpr(function)(*arrays).jaxpr):
        if eqn.primitive is marker.primitive:
            region = eqn.params["region"]
            operands = sum(name in region.operand_names for name, _ in region.moves)
            counts.append((operands, len(region.moves) - operands))
    return counts


def lowered_text(function, *arrays, compiles=True):
    """Forward and backward, lowered for CUDA."""
    ours, nothing = fused(function, "cuda"), mock.Mock(result=lambda: b"")
    with mock.patch.object(compiler, "start", compiler.start if compiles else lambda *_: nothing):
        return lower_for_cuda(functools.partial(step, ours), arrays, draw_gradients(ours, arrays))


def lowered(function, *arrays, compiles=True):
    """The number of kernels in forward and backward, and what XLA does to the larger arrays."""
    text = lowered_text(function, *arrays, compiles=compiles)
    return len(re.findall(r"custom_call @jax_norm_", text)), left_to_xla(text, arrays[0].size // 2)


def random_moves(seed):
    """Returns a function and its arrays. Most of its moves suit a kernel, and some do not."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    kind, dtype = pick(*KINDS), pick(f32, jnp.bfloat16, jnp.float16)
    shape = pick(2, 4), pick(2, 6, 30), pick(4, 10), pick(64, 96, 128, 160, 36)
    axis = int(rng.integers(4))

    def resized(size):
        return (*shape[:axis], size, *shape[axis + 1 :])

    cut = pick(32, 32, 8, 4) if axis == 3 else int(rng.integers(1, shape[axis]))
    start = pick(0, 8, 3) if axis == 3 else int(rng.integers(3))
    order = [*map(int, rng.permutation(3)), 3]
    shapes, before = pick(
        ([shape], lambda x: x),
        ([resized(cut), resized(shape[axis] - cut)], lambda *x: jnp.concatenate(x, axis)),
        (
            [resized(shape[axis] + start + pick(0, 8 if axis == 3 else 1))],
            lambda x: jax.lax.slice_in_dim(x, start, start + shape[axis], axis=axis),
        ),
        (
            [resized(cut)],
            lambda x: jnp.pad(x, [(0, a - b) for a, b in zip(shape, x.shape, strict=True)]),
        ),
        ([tuple(shape[i] for i in order)], lambda x: x.transpose(np.argsort(order))),
        ([(2, *shape[:3], shape[3] // 2)], lambda x: jnp.moveaxis(x, 0, 3).reshape(shape)),
        (
            [(shape[1], shape[0], shape[2], size) for size in (32, shape[3] - 32)],
            lambda *x: jnp.concatenate(x, -1).swapaxes(0, 1),
        ),
    )
    edges = [(0, 0), pick((0, 1), (1, 0), (0, 0)), pick((0, 1), (0, 0)), pick((0, 0), (0, 8))]
    after = pick(
        lambda y: y,
        lambda y: y.swapaxes(1, 2),
        lambda y: jnp.pad(y, edges),
        lambda y: jnp.pad(y.swapaxes(1, 2), edges),
        lambda y: jnp.split(y, [cut], axis),
        lambda y: [part.swapaxes(0, 2) for part in jnp.split(y, 2, 1)],
        lambda y: y.reshape(*shape[:2], 2, -1, shape[3]).transpose(0, 2, 1, 3, 4),
        lambda y: y.transpose(0, 3, 1, 2),
        lambda y: (y, y.mean((1, 2))),
    )

    def function(norm, *arrays):
        *parts, scale = arrays
        return after(normalized(norm, kind, before(*parts), scale))

    return function, draw(*shapes, shape[-1:], dtype=dtype)
