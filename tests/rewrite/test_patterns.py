"""`fuse` takes what it should, leaves what it should, and changes nothing but rounding."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax.nn import relu, silu
from oracles.batch import assert_close, bf16, custom_calls, f32, lower_for_cuda
from support.fuse_cases import (
    RNG,
    R,
    S,
    X,
    assert_same,
    batch,
    block,
    frozen,
    fused_by,
    group,
    layer,
    projected,
)
from support.regions import is_generated

import jax_norm
from jax_norm import explain, fuse
from jax_norm._runtime import compiler, extension


@jax.custom_jvp
def straight_through(x):
    return jnp.maximum(x, 0)


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), *tangents))


def with_statistics_between(x, r, s):
    y, moments = jax_norm.batch_norm(x, s)
    running = 0.9 * moments.mean
    return relu(y + r * 2), running


def needing_its_statistics(x, r, s):
    y, moments = jax_norm.batch_norm(x, s)
    return y + r * moments.mean


def stream(x, r, s):
    total = x + r
    early = jnp.cos(total)
    return layer(total, s), total, early


def shared(x, r, s):
    y = batch(x, s)
    return relu(y), y


def by_hand(x, r, s):
    y = group(x, s)
    return y * jax.nn.sigmoid(y)


def projections(x, r, s):
    y = layer(x, s)
    return [y.astype(bf16)[k] for k in (1, 2, 3)]


def scaled_by_the_shortcut(x, r, s):
    shortcut, moments = jax_norm.batch_norm(r, s)
    return relu(jax_norm.batch_norm(x, moments.var)[0] + shortcut)


TAKEN = {
    "shortcut": (projected, ["add relu shortcut's norm", ""]),
    "shortcut, fused twice": (fuse(projected), ["add relu shortcut's norm", ""]),
    "shortcut with no parameters": (
        lambda x, r, s: relu(jax_norm.batch_norm(r)[0] + batch(x, s)),
        ["add relu shortcut's norm", ""],
    ),
    "shortcut with another epsilon": (
        lambda x, r, s: relu(batch(x, s) + batch(r, s, epsilon=1)),
        ["add relu", ""],
    ),
    "shortcut with another use": (
        lambda x, r, s: (relu(batch(x, s) + (y := batch(r, s))), y),
        ["add relu", ""],
    ),
    "shortcut whose statistics are the scale": (scaled_by_the_shortcut, ["add relu", ""]),
    "bias": (lambda x, r, s: layer(r + (x + s), s), ["add bias"]),
    "bias first": (lambda x, r, s: layer((s.reshape(1, 1, 8) + x) + r, s), ["add bias"]),
    "vmap of a bias": (jax.vmap(lambda x, r, s: layer(r + (x + s), s), (0, 0, None)), ["add bias"]),
    "mapped bias": (jax.vmap(lambda x, r, s: layer(r + (x + r[0]), s), (0, 0, None)), ["add"]),
    "bias with another use": (lambda x, r, s: (layer(r + (t := x + s), s), t), ["add"]),
    "bias of a scaled branch": (
        lambda x, r, s: jax_norm.add_rms_norm(x + s, r + s, layer_scale=s),
        ["add"],
    ),
    "bias of the stream": (lambda x, r, s: jax_norm.add_rms_norm(x, r + s, layer_scale=s), ["add"]),
    "broadcast before": (lambda x, r, s: layer(x + r[:1], s), ["add"]),
    "two axes": (lambda x, r, s: jax_norm.layer_norm(x + r, axis=(1, 2)), ["add"]),
    "the sum as the scale": (lambda x, r, s: jax_norm.layer_norm(t := x[0, 0] + s, t), ["add"]),
    "relu": (lambda x, r, s: relu(batch(x, s)), ["relu"]),
    "silu": (lambda x, r, s: silu(group(x, s)), ["silu"]),
    "silu by hand": (by_hand, ["silu"]),
    "add": (lambda x, r, s: relu(r + batch(x, s)), ["add relu"]),
    "inference": (lambda x, r, s: silu(frozen(x, s) + r), ["add silu"]),
    "statistics": (with_statistics_between, ["mul add relu"]),
    "another use": (shared, ["relu"]),
    "maximum": (lambda x, r, s: jnp.maximum(batch(x, 0 * s), 0), ["max"]),
    "other derivative": (lambda x, r, s: straight_through(batch(x, s)), ["straight_through"]),
    "broadcast after": (lambda x, r, s: batch(x, s) + s, ["add"]),
    "itself": (lambda x, r, s: (y := batch(x, s)) + y, ["add"]),
    "add after the activation": (lambda x, r, s: batch(x, s, activation="relu") + r, ["add"]),
    "mask": (lambda x, r, s: relu(batch(x, s, mask=r > 0)), ["gt relu"]),
    "stream": (stream, ["add"]),
    "rms": (lambda x, r, s: silu(jax_norm.rms_norm(x + r, s)), ["add silu"]),
    "two on one sum": (
        lambda x, r, s: (layer(t := x + r, s), layer(t, -s)),
        ["add", ""],
    ),
    "vmap": (jax.vmap(lambda x, r, s: relu(layer(x + r, s)), (0, 0, None)), ["add relu"]),
    "vmap of batch": (jax.vmap(lambda x, r, s: relu(batch(x, s) + r), (0, 0, None)), ["add relu"]),
    "vmap's own axis": (
        jax.vmap(lambda x, r, s: relu(batch(x, s, axis_name="i")), (0, 0, None), axis_name="i"),
        ["relu"],
    ),
}
CASTS = {
    "both sides": (
        lambda x, r, s: relu(batch(x.astype(bf16).astype(f32), s)).astype(bf16),
        ["cast relu"],
    ),
    "into a sum": (lambda x, r, s: layer(r + x.astype(bf16)[::-1], s), ["add cast"]),
    "not a last one that widens": (
        lambda x, r, s: relu(batch(x.astype(bf16), s)).astype(f32),
        ["cast relu"],
    ),
    "projections": (projections, ["cast"]),
}
LEFT = {
    "cycle": (needing_its_statistics, "needs its result"),
    "scale from the sum": (lambda x, r, s: layer(t := x + r, t[0, 0]), "needs its result"),
}


@pytest.mark.parametrize("name", TAKEN | CASTS)
def test_taken(name):
    function, expected = (TAKEN | CASTS)[name]
    assert sorted(fused_by(function, X, R, S)) == sorted(expected)
    assert_same(function, X, R, S, tolerance=5e-2 if name in CASTS else 2e-5)


@pytest.mark.parametrize("name", LEFT)
def test_left_alone(name):
    function, reason = LEFT[name]
    (row,) = explain(function, X, R, S).rows
    assert not row.fused and reason in row.reason
    assert_same(function, X, R, S)


def test_the_program_is_the_hand_fused_one():
    def by_hand(x, r, s):
        return batch(x, s, residual=r, activation="relu")

    for wrap in (lambda f: f, lambda f: jax.grad(lambda *args: f(*args).sum(), (0, 1, 2))):
        assert custom_calls(wrap(fuse(block)), X, R, S) == custom_calls(wrap(by_hand), X, R, S)


def test_a_shortcuts_output_and_gradient_stay_on_chip():
    gradient = jax.grad(lambda *args: fuse(projected)(*args)[0].sum(), (0, 1, 2))
    calls = custom_calls(gradient, X, R, S)
    assert [name for name, _, _ in calls] == ["forward", "forward", "backward", "backward"]
    assert all(
        "gate" in operands and "dresidual" not in results for _, operands, results in calls[2:]
    )


def test_arguments_and_results_of_any_kind():
    def model(inputs, *, train, mutable):
        y = relu(batch(inputs["x"], inputs["s"])) if train else inputs["x"]
        return {"y": y, "names": mutable, "count": 3, "none": None}

    arguments = dict(inputs={"x": X, "s": S}, train=True, mutable=["batch_stats"])
    actual, expected = fuse(model)(**arguments), model(**arguments)
    assert_close(actual.pop("y"), expected.pop("y"))
    assert actual == expected


def test_effects_keep_their_order():
    seen = []

    def function(x, r, s):
        y, moments = jax_norm.batch_norm(x, s)
        jax.debug.callback(lambda _: seen.append("first"), moments.mean, ordered=True)
        jax.debug.callback(lambda: seen.append("second"), ordered=True)
        return relu(y)

    jax.jit(fuse(function))(X, R, S)
    jax.effects_barrier()
    assert seen == ["first", "second"]


@pytest.mark.parametrize("lone", [False, True])
@pytest.mark.parametrize("norm", ["batch", "group"])
def test_a_norm_between_convolutions_is_channels_last(norm, lone):
    x, kernel = RNG.normal(size=(3, 8, 5, 7)).astype(f32), RNG.normal(size=(8, 8, 1, 1)).astype(f32)

    def model(x, kernel, s):
        def conv(x):
            return jax.lax.conv(x.reshape(-1, 8, 5, 7), kernel, (1, 1), "SAME").reshape(x.shape)

        axis = x.ndim - 3
        if norm == "group":
            return conv(silu(group(conv(x), s, feature_axis=axis)))
        return conv(relu(batch(conv(x), s, feature_axes=axis, axis_name="i" if lone else None) + x))

    function = jax.vmap(model, (0, None, None), axis_name="i") if lone else model
    assert "channels-last" in fused_by(function, x, kernel, S)[0]
    assert re.search(
        r"@jax_norm.* : \(tensor<[\dx]*x8x1xf32>", lower_for_cuda(fuse(function), x, kernel, S)
    )
    assert_same(function, x, kernel, S, tolerance=1e-4)
    assert fused_by(lambda x: batch(x, S, feature_axes=1), x) == [""]


def test_errors_still_name_the_argument():
    with pytest.raises(ValueError, match="scale must have the shape"):
        fuse(batch)(X, S[:3])
    with pytest.raises(TypeError, match="fn must be callable"):
        fuse(X)


@pytest.mark.parametrize(
    ("spatial", "dtype", "chip", "flag", "is_moved"),
    [
        ("HW", f32, 90, "", False),
        ("HW", f32, 80, "", True),
        ("HW", bf16, 80, "", False),
        ("W", bf16, 80, "", True),
        ("DHW", f32, 90, "", True),
        ("DHW", f32, 90, "--xla_gpu_force_conv_nhwc=true", False),
        ("DHW", f32, 90, "--xla_gpu_force_conv_nhwc=false", True),
        ("HW", f32, 90, "--xla_gpu_force_conv_nchw", True),
    ],
)
@pytest.mark.parametrize("norm", [block, lambda x, r, s: relu(group(x, s))], ids=["batch", "group"])
def test_a_norm_is_channels_first_where_xla_stores_convolutions_so(
    monkeypatch, norm, spatial, dtype, chip, flag, is_moved
):
    def function(x, s):
        numbers, ones = (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"), (1,) * len(spatial)
        weights = (jnp.eye(8, dtype=x.dtype) + 0.1).reshape(*ones, 8, 8)
        return norm(
            jax.lax.conv_general_dilated(x, weights, ones, "SAME", None, None, numbers), x, s
        )

    extension.require()  # It keeps what it finds out about the real devices.
    monkeypatch.setattr(extension, "local_capabilities", lambda: {chip})
    monkeypatch.setenv("XLA_FLAGS", flag)
    x = X.reshape(4, *[2, 3, 1][: len(spatial) - 1], -1, 8).astype(dtype)
    (row,) = explain(function, x, S).rows
    assert ("channels-first layout" in row.fused) == is_moved
    if is_moved and dtype == f32:
        assert_same(function, x, S)


@pytest.mark.parametrize("name", [name for name in TAKEN if name != "mask"])
def test_without_nvrtc_a_built_kernel_still_takes_all_that_it_covers(monkeypatch, name):
    function, expected = TAKEN[name]

    def with_more(*arrays):
        return jax.tree.map(lambda y: jnp.tanh(y) * 3, function(*arrays))

    generates = is_generated(fuse(function), X, R, S)
    monkeypatch.setattr(compiler, "why_unavailable", lambda: "There is no NVRTC.")
    assert not is_generated(fuse(with_more), X, R, S)
    assert generates or sorted(fused_by(with_more, X, R, S)) == sorted(expected)
