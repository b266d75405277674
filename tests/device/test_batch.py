"""What only a GPU can show: every kind of plan, repeatability, and the handlers' checks."""

import contextlib
import dataclasses
import functools

import jax
import numpy as np
import pytest
from oracles.batch import Case, assert_close, bf16, check, f32, pull_back, random_case
from oracles.row import in_float64
from support.devices import compiled_step, pretending, repeated

import jax_norm
from jax_norm import _native
from jax_norm._region.sync import Sync

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("device_size", [(1, 99), (7, 163), (20, 99)], ids=str)
@pytest.mark.parametrize("seed", range(100, 130))
def test_random_cases_on_small_devices(seed, device_size):
    with pretending(*device_size):
        check(random_case(seed, max_elements=1_500_000), "cuda")


@pytest.mark.parametrize("seed", range(200, 224))
def test_random_large_cases(seed):
    check(random_case(seed, max_elements=8_000_000), "cuda")


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "case",
    [
        Case((3001, 200), dtype=bf16, activation="relu", residual=True),
        Case((1501, 72), activation="relu", residual=True),
        Case((9001, 7), dtype=bf16, activation="relu", residual=True),
        Case((11, 9, 2000), (1,), activation="relu", residual=True),
        Case((21, 13, 49), (1,), bf16, "silu", True),
        Case((2001, 24), dtype=bf16, out_dtype=f32, activation="silu", residual=True, frozen=True),
        Case((3001, 36), dtype=bf16, activation="relu", residual=True),
        Case((5, 1001), dtype=bf16, parameter_dtype=bf16),
        Case((21, 13, 49), (1,), bf16, "relu", True),
        Case((3, 5, 2001), (1,), activation="relu", residual=True),
        Case((27200, 37), dtype=bf16, activation="relu", residual=True),
        Case((1280, 320), dtype=bf16, activation="relu", residual=True),
    ],
    ids=str,
)
def test_ragged_edges(case):
    with pretending(6, 64):
        check(case, "cuda")


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "case",
    [
        Case((3001, 200), dtype=bf16, activation="relu", residual=True),
        Case((1288, 320), dtype=bf16, activation="relu", residual=True),
        Case((1501, 72), activation="relu", residual=True),
        Case((20_004, 7), activation="silu", residual=True),
        Case((11, 9, 2008), (1,), activation="relu", residual=True),
        Case((701, 9, 24), (1,), bf16, "relu", True),
    ],
    ids=str,
)
def test_short_lived_blocks(case, monkeypatch):
    """The split kernels apply in them. Here each takes several tiles, and some take fewer."""
    monkeypatch.setattr(Sync, "is_alone", False)
    mesh, whole = jax.sharding.Mesh(jax.devices()[:1], "d"), jax.sharding.PartitionSpec()
    norm = case.function("cuda", axis_name="d")
    synced = jax.shard_map(norm, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    with pretending(2, 99):
        check(case, "cuda", function=synced)


@pytest.mark.parametrize("device_size", [None, (3, 99)], ids=str)
@pytest.mark.parametrize(
    "case",
    [
        Case((4000, 267), dtype=bf16, activation="relu", residual=True),
        Case((2004, 267), dtype=bf16, activation="silu", residual=True, parameter_dtype=bf16),
        Case((200_000, 3), activation="relu"),
        Case((10_002, 58), activation="relu", residual=True, frozen=True),
        Case((120_000, 36), dtype=bf16, activation="relu", residual=True),
        Case((96, 2051), dtype=bf16),
        Case((496, 2051), dtype=bf16),
    ],
    ids=str,
)
def test_rows_taken_together(case, device_size):
    shape = _native.slab.Shape(1, *case.shape, 1)
    assert _native.slab.choose_vectorization(shape, np.dtype(case.dtype).itemsize, True).copies > 1
    with pretending(*device_size) if device_size else contextlib.nullcontext():
        check(case, "cuda")


@pytest.mark.parametrize(
    "case",
    [
        Case((3001, 200), dtype=bf16, activation="relu", residual=True),
        Case((8000, 37), activation="relu", residual=True),
        Case((9, 12, 7, 7), (1,), bf16, "relu", True),
    ],
    ids=str,
)
def test_a_shortcut_with_a_norm_of_its_own(case):
    bare = dataclasses.replace(case, activation=None, residual=False)
    inputs = {"main": bare.draw(0), "shortcut": bare.draw(1)}

    def block(norm, inputs):
        main, shortcut = norm(inputs["main"]), norm(inputs["shortcut"])
        total = main.pop("y") + shortcut.pop("y")
        return {"y": jax.nn.relu(total), "main": main, "shortcut": shortcut}

    fused = jax_norm.fuse(functools.partial(block, bare.function("cuda")))
    assert "shortcut's norm" in jax_norm.explain(fused, inputs).rows[0].fused
    with in_float64():
        wide = jax.tree.map(np.float64, inputs)
        formula = functools.partial(block, bare.function("xla"))
        # Near 0, where rounding decides the signs, the gradient that is given is 0 too.
        given = jax.tree.map(np.asarray, formula(wide))
        given["y"] = np.where(given["y"] < 1e-3, 0, np.sin(given["y"])).astype(case.dtype)
        given = jax.tree.map(lambda a: a.astype(f32) if a.ndim == 1 else a, given)
        expected = jax.device_get(pull_back(formula, wide, jax.tree.map(np.float64, given)))
    assert_close(compiled_step(fused, inputs, given)(), expected, 3e-5)


@pytest.mark.parametrize(
    "case",
    [
        Case((65536, 256), dtype=bf16, activation="relu", residual=True),
        Case((64, 96, 56, 56), (1,), activation="silu"),
    ],
    ids=str,
)
def test_results_repeat_bit_for_bit_with_and_without_graphs(case):
    inputs = case.draw()
    outputs, given, gradients = case.expect(inputs)
    assert_close(repeated(case.function("cuda"), inputs, given), (outputs, gradients))


def call_forward(arrays=(), types=(), **attributes):
    """The forward custom call, with any of its parts replaced."""
    like = jax.ShapeDtypeStruct
    arrays = {"x": np.ones((4, 8, 1), f32), "scale": np.ones(8, f32), **dict(arrays)}
    types = {
        "y": like((4, 8, 1), f32),
        "mean": like((8,), f32),
        "var": like((8,), f32),
        "workspace": like((_native.SLAB_WORKSPACE_BYTES,), np.uint8),
        **{name: like(*shape_and_dtype) for name, shape_and_dtype in dict(types).items()},
    }
    defaults = dict(operands=" ".join(arrays), results=" ".join(types), activation="none")
    defaults |= dict(dtype="float32", epsilon=np.float32(1e-5))
    call = jax.ffi.ffi_call("jax_norm_batch_forward", list(types.values()))
    return jax.block_until_ready(call(*arrays.values(), **defaults | attributes))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (dict(arrays={"x": np.ones((4, 8), f32)}), "x must be"),
        (dict(arrays={"x": np.ones((0, 8, 1), f32)}), "x must be .* not empty"),
        (dict(arrays={"x": np.ones((4, 8, 1), np.int32)}), "x must be float32"),
        (dict(arrays={"scale": np.ones(7, f32)}), "scale has 7 elements, and needs 8"),
        (dict(arrays={"residual": np.ones((4, 8, 1), bf16)}), "residual has the wrong dtype"),
        (dict(arrays={"offset": np.ones(8, f32)}), "operands has an unknown entry"),
        (dict(types={"y": ((3, 8, 1), f32)}), "y has 24 elements, and needs 32"),
        (dict(types={"gate": ((4,), np.uint8)}), "gate has no use"),
        (dict(types={"workspace": ((8,), np.uint8)}), "workspace is missing or too small"),
        (dict(tiled_gate=True), "tiled_gate needs whole tiles"),
        (dict(arrays={"residual_mean": np.ones(8, f32)}), "residual_mean has no use"),
        (dict(results="y"), "mean is missing"),
        (dict(activation="gelu"), "activation must be"),
        (dict(handler="jax_norm_other"), "handler is unknown"),
        (dict(epsilon=np.float32(-1)), "epsilon must not be negative"),
        (dict(epsilon="small"), "epsilon is missing, or has the wrong type"),
    ],
)
def test_handlers_check_again(fault, message):
    with pytest.raises(Exception, match=f"jax_norm: {message}"):
        call_forward(**fault)
    np.testing.assert_array_equal(call_forward()[1], 1)
