"""What only a GPU can show of the row kernels: each plan, repeatability, the handlers' checks."""

import jax
import numpy as np
import pytest
from oracles.batch import assert_close, bf16, f16, f32
from oracles.row import EVERYTHING, RowCase, check, random_case
from support.devices import KINDS, pretending, repeated

pytestmark = pytest.mark.gpu

ADD = ("scale", "bias", "residual")


def pretending_for(kind):
    properties = KINDS[kind][1]
    if properties[2] and float(jax.devices()[0].compute_capability) < 9:
        pytest.skip("needs a GPU with clusters")
    return pretending(*properties)


@pytest.mark.parametrize(
    ("more", "options"),
    [
        (0, dict(dtype=bf16)),
        (0, dict(norm="rms", dtype=f16, arrays=(*ADD, "pre_bias"), rate=0.1)),
        (4, dict(dtype=bf16, arrays=ADD, residual_dtype=f32)),
        (0, dict(norm="rms", dtype=bf16, arrays=EVERYTHING, rate=0.2, activation="relu")),
        (1, dict(arrays=EVERYTHING, rate=0.2, activation="silu")),
        (2, dict(dtype=bf16, out_dtype=f32)),
    ],
    ids=["plain", "dropout", "mixed", "everything", "everything-odd", "ragged"],
)
@pytest.mark.parametrize("kind", KINDS)
def test_every_plan(kind, more, options):
    width = KINDS[kind][0] // 8 * 8 + more
    with pretending_for(kind):
        check(RowCase((max(700_000 // width, 11), width), **options), "cuda")


@pytest.mark.sanitize
@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_edges_of_every_plan(kind, is_ragged):
    width = KINDS[kind][0] // 8 * 8 + is_ragged
    arrays = EVERYTHING if is_ragged else (*ADD, "pre_bias")
    case = RowCase((max(60_000 // width, 3) | 1, width), dtype=bf16, arrays=arrays, rate=0.2)
    with pretending_for(kind):
        check(case, "cuda")


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@pytest.mark.parametrize("width", [136, 256, 384, 512, 768, 1160, 4096, 8192])
@pytest.mark.parametrize(
    ("norm", "arrays"), [("layer", ("scale", "bias")), ("rms", ("scale",))], ids=["layer", "rms"]
)
def test_the_kernels_for_bfloat16_alone(norm, arrays, width, activation):
    """Those for layer norm have their lanes compiled in."""
    case = RowCase((500_000 // width | 1, width), norm, bf16, arrays, activation=activation)
    check(case, "cuda")
    with pretending(3, 99):
        check(case, "cuda")


@pytest.mark.parametrize("seed", range(100, 160))
def test_random_widths(seed):
    width = int(2 ** np.random.default_rng(seed).uniform(0, 14)) * (1, 4, 8)[seed % 3]
    case = random_case(seed, max_elements=2_000_000, widths=[width])
    if seed % 2:
        check(case, "cuda")
    else:
        with pretending(5, 99):
            check(case, "cuda")


@pytest.mark.parametrize(
    "case",
    [
        RowCase((65536, 1024), dtype=bf16),
        RowCase((300, 30_000), "rms", bf16, ADD, rate=0.1),
        RowCase((20, 300_000)),
    ],
    ids=str,
)
def test_results_repeat_bit_for_bit_with_and_without_graphs(case):
    inputs, function = case.draw(), case.function("cuda")
    outputs, given, gradients = case.expect(inputs, jax.jit(function)(inputs))
    assert_close(repeated(function, inputs, given), (outputs, gradients))


def call(direction, arrays=(), types=(), **attributes):
    """A custom call, with any of its parts replaced."""
    x = np.ones((4, 1, 8), f32)
    arrays = {"x": x, **dict(arrays)}
    types = {"y" if direction == "forward" else "dx": (x.shape, f32), **dict(types)}
    types = {"workspace": ((1 << 16,), np.uint8)} | types
    defaults = dict(operands=" ".join(arrays), results=" ".join(types), activation="none")
    defaults |= dict(
        centered=False, sum_dtype="float32", epsilon=np.float32(0), scale_offset=np.float32(0)
    )
    defaults["shared"] = np.int64(1)
    for prefix in ("", "parallel_"):
        defaults |= {f"{prefix}threshold": np.uint32(0), f"{prefix}gain": np.float32(1)}
    results = [jax.ShapeDtypeStruct(*pair) for pair in types.values()]
    run = jax.ffi.ffi_call(f"jax_norm_row_{direction}", results)
    return jax.block_until_ready(run(*arrays.values(), **defaults | attributes))


STATS = {"stats": np.ones(4, f32)}


@pytest.mark.parametrize(
    ("direction", "fault", "message"),
    [
        ("forward", dict(arrays={"x": np.ones((4, 8), f32)}), "x must be"),
        ("forward", dict(arrays={"scale": np.ones(7, f32)}), "scale has 7 elements, and needs 8"),
        ("forward", dict(arrays={"residual": np.ones(32, int)}), "residual must be float32"),
        ("forward", dict(arrays={"seeds": np.ones(8, np.uint32)}), "seeds has no use"),
        ("forward", dict(threshold=np.uint32(5)), "seeds is missing"),
        ("forward", dict(threshold=np.uint32(65536)), "threshold must be below 65536"),
        ("forward", dict(types={"sum": ((32,), bf16)}), "sum has the wrong dtype"),
        ("forward", dict(types={"stats": ((8,), f32)}), "stats has 8 elements, and needs 4"),
        ("forward", dict(shared=np.int64(2)), "shared must divide the samples"),
        ("backward", dict(), "stats is missing"),
        ("backward", dict(arrays=STATS, types={"dlayer_scale": ((8,), f32)}), "branch is missing"),
        (
            "backward",
            dict(arrays=STATS, types={"dscale": ((8,), f32), "workspace": ((8,), np.uint8)}),
            "workspace is missing or too small",
        ),
    ],
)
def test_handlers_check_again(direction, fault, message):
    with pytest.raises(Exception, match=f"jax_norm: {message}"):
        call(direction, **fault)
    np.testing.assert_allclose(call("forward")[1], 1, rtol=1e-6)
