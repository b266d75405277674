"""XLA may hand a kernel pointers into larger arrays: they need not be aligned, and may overlap.

It does so for a contiguous slice whose size is a multiple of 256 bytes, wherever that starts.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles.batch import Case, assert_close, bf16, f32, pull_back
from oracles.group import UNET, GroupCase
from oracles.row import EVERYTHING, RowCase
from support.devices import GRAPHS, RUNS_TO_REPLAY_A_GRAPH

import jax_norm
from jax_norm._primitive import custom_call

pytestmark = pytest.mark.gpu


def expect(case, inputs):
    """The outputs, gradients for them, and the inputs' gradients."""
    if isinstance(case, Case):
        return case.expect(inputs)
    return case.expect(inputs, jax.jit(case.function("cuda"))(inputs))


@pytest.fixture
def no_barrier(monkeypatch):
    """The custom calls alone, as 0.1.0 exported them."""
    monkeypatch.setattr(custom_call, "_keep_from_operands", lambda value: value)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.sanitize
@pytest.mark.parametrize("has_barriers", [True, False], ids=["barriers", "no barriers"])
@pytest.mark.parametrize("moved", ["all", "parameters"])
@pytest.mark.parametrize(
    "case",
    [
        RowCase((256, 768)),
        RowCase((256, 1001), dtype=bf16),
        RowCase((128, 384), "rms", bf16, EVERYTHING, parameter_dtype=bf16, rate=0.2),
        RowCase((1, 1024), dtype=bf16, parameter_dtype=bf16),
        RowCase((32, 16384), dtype=bf16),
        RowCase((2, 140_032), "rms"),
        Case((1024, 128), dtype=bf16, activation="relu", residual=True),
        Case((16, 64, 49), (1,), activation="relu", residual=True),
        Case((256, 64), activation="silu", residual=True, frozen=True),
        GroupCase((2, 100, 128), groups=4, dtype=bf16, arrays=UNET, activation="silu"),
    ],
    ids=str,
)
def test_arrays_that_start_anywhere(request, case, moved, has_barriers):
    if not has_barriers:
        request.getfixturevalue("no_barrier")
    inputs = case.draw()
    outputs, given, gradients = expect(case, inputs)

    def start(array):
        return 1 if moved == "all" or array.shape != case.shape else 0

    def parent_of(array):
        return np.pad(array.ravel(), (start(array), 3), constant_values=np.nan)

    def cut(parent, like):
        return parent[start(like) : start(like) + like.size].reshape(like.shape)

    def put(parent, array):
        return jax.lax.dynamic_update_slice(parent, array.ravel(), (start(array),))

    @functools.partial(jax.jit, donate_argnums=1)
    def step(parents, targets):
        results = pull_back(case.function("cuda"), *jax.tree.map(cut, parents, (inputs, given)))
        return jax.tree.map(put, targets, results)

    like = given, inputs
    parents = step(jax.tree.map(parent_of, (inputs, given)), jax.tree.map(parent_of, like))
    parents = jax.device_get(parents)
    actual = jax.tree.map(cut, parents, like)
    assert_close(actual[0], outputs)
    for name, gradient in actual[1].items():
        # row_scale's gradient is made from the residual's, once that is rounded.
        tolerance = 2e-2 if name == "row_scale" else 1e-5
        terms = inputs["x"].size / gradient.size
        assert_close(gradient, gradients[name], tolerance, name, least_size=terms**0.5)
    for parent, array in zip(jax.tree.leaves(parents), jax.tree.leaves(actual), strict=True):
        assert np.isnan(parent.astype(f32)).sum() == parent.size - array.size


def test_a_slice_from_the_second_row_on():
    case = RowCase((1024, 1001), arrays=())
    x = dataclasses.replace(case, shape=(1025, 1001)).draw()["x"]
    y = jax.jit(lambda x: case.function("cuda")({"x": x[1:]}))(x)
    assert_close(y, expect(case, {"x": x[1:]})[0])


def test_parameters_from_a_flat_vector():
    case = RowCase((512, 768))
    x, p = case.draw()["x"], np.random.default_rng(0).standard_normal(2000, f32)

    def inputs(x, p):
        return {"x": x, "scale": p[10:778], "bias": p[778:1546]}

    y = jax.jit(lambda x, p: case.function("cuda")(inputs(x, p)))(x, p)
    assert_close(y, expect(case, inputs(x, p))[0])


def test_a_result_from_the_second_row_on():
    case = RowCase((1024, 1001))
    inputs = case.draw()
    run = jax.jit(lambda big, inputs: big.at[1:].set(case.function("cuda")(inputs)["y"]))
    big = np.asarray(run(np.full((1025, 1001), 7, f32), inputs))
    assert (big[0] == 7).all()
    assert_close(big[1:], expect(case, inputs)[0]["y"])


OVERLAPPING = [
    RowCase((16384, 768)),
    RowCase((16384, 768), "rms", arrays=("scale", "residual")),
    Case((16384, 768), activation="silu"),
    Case((16384, 768), frozen=True),
    GroupCase((64, 256, 768), groups=32),
]
SMALL = [RowCase((512, 64)), Case((512, 64), activation="silu"), GroupCase((8, 64, 64), groups=4)]


def writing_over(case, name, shift):
    """A step that reads x or y's gradient from an array, and writes y or x's gradient into it."""
    inputs = case.draw()
    outputs, given, gradients = expect(case, inputs)
    rows = case.shape[0]
    read, write = slice(rows // 2, rows // 2 + rows), slice(shift, shift + rows)
    old = np.concatenate([inputs["x"]] * 2)
    old[read] = inputs["x"] if name == "y" else given["y"]
    expected = old.astype(np.float64)
    expected[write] = outputs["y"] if name == "y" else gradients["x"]

    def step(array, inputs, given):
        function = case.function("cuda")
        if name == "y":
            return array.at[write].set(function(inputs | {"x": array[read]})["y"])
        return array.at[write].set(pull_back(function, inputs, given | {"y": array[read]})[1]["x"])

    arrays = jax.device_put((inputs, given))
    compiled = jax.jit(step, donate_argnums=0).lower(old, *arrays).compile(GRAPHS)
    return lambda: compiled(jnp.asarray(old), *arrays), expected


@pytest.mark.parametrize("name", ["y", "dx"])
@pytest.mark.parametrize("later", [False, True])
@pytest.mark.parametrize("case", OVERLAPPING + SMALL, ids=str)
def test_a_result_that_is_written_over_an_operand(case, later, name):
    run, expected = writing_over(case, name, later * case.shape[0])
    results = [run() for _ in range(RUNS_TO_REPLAY_A_GRAPH)]
    assert_close(results[0], expected)
    assert all((result == results[0]).all() for result in results)


@pytest.mark.usefixtures("no_barrier")
@pytest.mark.parametrize("name", ["y", "dx"])
@pytest.mark.parametrize("case", OVERLAPPING[::2], ids=str)
def test_without_the_barrier_an_overlap_is_exact_or_an_error(case, name):
    run, expected = writing_over(case, name, case.shape[0] // 2)
    assert_close(run(), expected)
    run, expected = writing_over(case, name, case.shape[0])
    try:
        result = np.asarray(run())
    except jax.errors.JaxRuntimeError as error:
        assert "results must not overlap the operands" in str(error)
    else:  # Before jax 0.11, XLA copies slices.
        assert_close(result, expected)


IN_A_LOOP = {
    "batch": lambda x, s, **how: jax_norm.batch_norm(x, s, **how)[0],
    "batch and ReLU": lambda x, s, **how: jax_norm.batch_norm(
        x, s, residual=x, activation="relu", **how
    )[0],
    "generated batch": lambda x, s, **how: jax_norm.batch_norm(x, s, activation=jnp.tanh, **how)[0],
    "instance": lambda x, s, **how: jax_norm.instance_norm(
        x.reshape(4, -1, s.size), s, **how
    ).reshape(x.shape),
    "layer": jax_norm.layer_norm,
    "generated rms": functools.partial(jax_norm.rms_norm, activation=jnp.tanh),
}


def assert_loop_is_right(name, shape, step):
    """Runs `step(norm, i, array, scale)` in a loop that XLA records as a graph."""
    rng = np.random.default_rng(0)
    arrays = rng.normal(size=shape).astype(f32), rng.uniform(1, 2, shape[-1]).astype(f32)

    def loop(implementation, *arrays):
        norm = functools.partial(IN_A_LOOP[name], implementation=implementation)
        return jax.lax.fori_loop(0, 9, lambda i, arrays: step(norm, i, *arrays), arrays)

    expected = jax.jit(functools.partial(loop, "xla"))(*arrays)
    lowered = jax.jit(functools.partial(loop, "cuda")).lower(*arrays)
    for run in (lowered.compile(), lowered.compile(GRAPHS)):
        for _ in range(RUNS_TO_REPLAY_A_GRAPH):
            assert_close(run(*arrays), jax.device_get(expected), 1e-3)


@pytest.mark.parametrize("shape", [(2048, 1001), (2048, 66), (128, 33)], ids=str)
@pytest.mark.parametrize("name", IN_A_LOOP)
def test_a_slice_that_is_aligned_in_only_some_iterations(name, shape):
    def step(norm, i, array, scale):
        y, pull_back = jax.vjp(norm, jax.lax.dynamic_slice_in_dim(array, i, shape[0] // 2), scale)
        dx, dscale = pull_back(jax.lax.dynamic_slice_in_dim(array, 2 * i + 1, shape[0] // 2))
        return array, scale + jnp.sin(y * dx).mean(0) + dscale / shape[0]

    assert_loop_is_right(name, shape, step)


@pytest.mark.parametrize("shape", [(4096, 768), (256, 64)], ids=str)
@pytest.mark.parametrize("name", IN_A_LOOP)
def test_a_result_that_overlaps_its_operand_in_only_some_iterations(name, shape):
    rows = shape[0] // 4

    def step(norm, i, array, scale):
        y = norm(jax.lax.dynamic_slice_in_dim(array, rows, rows), scale)
        array = jax.lax.dynamic_update_slice_in_dim(array, y, i * rows // 3, 0)
        return array, scale + jnp.sin(array).mean(0) / 8

    assert_loop_is_right(name, shape, step)


@pytest.mark.parametrize("rows", [64, 4096])
def test_a_parameters_gradient_that_is_written_over_a_parameter(rows):
    def step(norm, i, array, scale):
        own = jax.lax.dynamic_slice_in_dim(array.ravel(), 1, scale.size)
        gradient = jax.grad(lambda s: jnp.sin(norm(x, s)).sum() / rows)(own)
        flat = jax.lax.dynamic_update_slice_in_dim(array.ravel(), gradient, i * 33, 0)
        return flat.reshape(array.shape), scale + jnp.sin(flat).mean()

    x = np.random.default_rng(1).normal(size=(rows, 128)).astype(f32)
    assert_loop_is_right("layer", (8, 128), step)
