"""What only a GPU can show of generated slab kernels: plans, alignment, the handler's checks."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles.batch import assert_close, bf16, f32
from oracles.random_regions import random_slab_region
from oracles.region import cast, check, draw_gradients, formula, fused
from support.devices import pretending, repeated

from jax_norm._backends.codegen import attributes

pytestmark = pytest.mark.gpu

EACH = 4  # Regions in one test.

# The real one, two that small arrays overflow, and one whose passes must be separate launches.
DEVICES = [None, (2, 99), (7, 163), (16, 227, False, False)]

# These draw a value within rounding of a kink, where float32 and float64 take different slopes.
ON_A_KINK = (206, 284)


def on(device):
    return pretending(*device) if device else contextlib.nullcontext()


@pytest.mark.parametrize("first", range(100, 300, EACH))
def test_random_regions(first):
    for seed in sorted(set(range(first, first + EACH)).difference(ON_A_KINK)):
        rng = np.random.default_rng([seed, 1])
        function, arrays = random_slab_region(seed, int(2 ** rng.uniform(9, 19)))
        device = DEVICES[rng.integers(len(DEVICES))]
        try:
            with on(device):
                check(function, *arrays, implementation="cuda", tolerance=1e-4)
        except Exception as error:
            error.add_note(f"seed {seed}, device {device}: {[(a.shape, a.dtype) for a in arrays]}")
            raise


def region_of(kind, axis):
    """It has four pairs of sums, a mask, an operand for each sample, and a late input."""

    def function(norm, x, r, mask, gain, scale, slope):
        options = {"axis": axis, "mask": mask, "groups": 3 if kind == "group" else None}
        total = jnp.exp(cast(x, f32) * gain / 4)
        y = jax.tree.leaves(norm(kind, total, scale, **options))[0]
        return cast(jnp.tanh(y * slope) * gain + cast(r, f32), bf16)

    return function


def arrays_for(shape, axis):
    rng = np.random.default_rng(0)
    x, r = rng.standard_normal((2, *shape), f32).astype(bf16)
    channels = [size if i == axis % 3 else 1 for i, size in enumerate(shape)]
    mask = rng.random([size // own for size, own in zip(shape, channels, strict=True)]) < 0.8
    return x, r, mask, *(rng.standard_normal(own, f32) for own in (channels, shape[axis], channels))


SHAPES = {
    "channels-last": ((3, 700, 48), -1),
    "copies": ((2, 2000, 3), -1),
    "single elements": ((3, 211, 15), -1),
    "planes": ((3, 12, 2048), 1),
    "ragged planes": ((5, 12, 1001), 1),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("kind", ["batch", "group"])
def test_every_plan(kind, name):
    shape, axis = SHAPES[name]
    for device in DEVICES:
        with on(device):
            check(
                region_of(kind, axis),
                *arrays_for(shape, axis),
                implementation="cuda",
                tolerance=1e-4,
            )


@pytest.mark.sanitize
@pytest.mark.parametrize("name", ["channels-last", "planes"])
def test_bits(name):
    def function(norm, x, r):
        return cast(jax.nn.relu6(norm("instance", cast(x, f32), axis=axis) + cast(r, f32)), bf16)

    shape, axis = SHAPES[name]
    for device in DEVICES:
        with on(device):
            check(function, *arrays_for(shape, axis)[:2], implementation="cuda")


@pytest.mark.parametrize("name", ["channels-last", "ragged planes"])
def test_operands_that_start_anywhere(name):
    def function(norm, *parents):
        cuts = (parent[1:].reshape(own.shape) for parent, own in zip(parents, arrays, strict=True))
        return region_of("batch", axis)(norm, *cuts)

    shape, axis = SHAPES[name]
    arrays = arrays_for(shape, axis)
    parents = (np.pad(array.ravel(), (1, 0)) for array in arrays)
    check(function, *parents, implementation="cuda", tolerance=1e-4)


@pytest.mark.parametrize("kind", ["batch", "group"])
def test_results_repeat_bit_for_bit_with_and_without_graphs(kind):
    x, r, mask, *others = arrays_for((8, 3000, 96), -1)
    function = fused(region_of(kind, -1), "cuda")
    (given,) = draw_gradients(function, (x, r, mask, *others))
    repeated(lambda arrays: function(*arrays[:2], mask, *arrays[2:]), (x, r, *others), given)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"roles": np.array([1, 1, 5])}, "buffer 1 does not fit its role"),
        ({"roles": np.array([1, 4, 10])}, "buffer 2 does not fit its role"),
        ({"vector_size": np.int32(8)}, "vector_size does not fit x's shape"),
        ({"copies": np.int32(3)}, "copies does not fit x's shape"),
        ({"pairs": np.int32(2)}, "workspace is missing or too small"),
        ({"kept_bytes": np.int32(0)}, "kept_bytes is out of range"),
    ],
)
def test_the_handler_checks_again(monkeypatch, fault, message):
    start, x = attributes.start, np.random.default_rng(0).standard_normal((2, 4, 12), f32)

    def function(norm, x, s):
        return jnp.tanh(norm("instance", x, s))

    def run():
        jax.clear_caches()
        return np.asarray(jax.jit(fused(function, "cuda"))(x, x[0, 0]))

    with monkeypatch.context() as patch, pytest.raises(Exception, match=f"jax_norm: .*{message}"):
        patch.setattr(attributes, "start", lambda *args: lambda: start(*args)() | fault)
        run()
    assert_close(run(), function(formula, x, x[0, 0]))
