"""`fuse` takes what it should, leaves what it should, and changes nothing but rounding."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import relu, silu
from jax.sharding import AxisType, PartitionSpec
from oracle import assert_close, bf16, custom_calls, f32, lower_for_cuda

import jax_norm
from jax_norm import explain, fuse

RNG = np.random.default_rng(0)
X, R = RNG.normal(size=(2, 4, 6, 8)).astype(f32)
S = RNG.normal(size=8).astype(f32)


def batch(x, s, **options):
    return jax_norm.batch_norm(x, s, s / 3, **options)[0]


def layer(x, s, **options):
    return jax_norm.layer_norm(x, s, s / 3, **options)


def group(x, s, **options):
    return jax_norm.group_norm(x, s, s / 3, num_groups=2, **options)


def frozen(x, s, **options):
    return jax_norm.batch_norm_inference(x, s / 2, s * s + 1, s, s / 3, **options)


def values_and_gradients(function, *args):
    def loss(*args):
        outputs = jax.tree.leaves(function(*args))
        return sum(jnp.sin(y.astype(f32) + i).sum() for i, y in enumerate(outputs)), outputs

    return jax.jit(jax.grad(loss, range(len(args)), has_aux=True))(*args)


def assert_same(function, *args, tolerance=2e-5, wrap=lambda f: f):
    actual, expected = (values_and_gradients(wrap(f), *args) for f in (fuse(function), function))
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.dtype == e.dtype
        assert_close(a, e, tolerance)


def fused_by(function, *args):
    return [" ".join(row.fused) for row in explain(function, *args).rows]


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
    return [y.astype(bf16) * k for k in (1, 2, 3)]


def projected(x, r, s, **options):
    y, moments = jax_norm.batch_norm(x, s, s / 3, **options)
    shortcut, others = jax_norm.batch_norm(r, 1 - s, s * s, **options)
    running = 0.9 * others.mean
    return relu(y + shortcut), moments.var, running, others.var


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
        ["bias"],
    ),
    "bias of the stream": (lambda x, r, s: jax_norm.add_rms_norm(x, r + s, layer_scale=s), [""]),
    "relu": (lambda x, r, s: relu(batch(x, s)), ["relu"]),
    "silu": (lambda x, r, s: silu(group(x, s)), ["silu"]),
    "silu by hand": (by_hand, ["silu"]),
    "add": (lambda x, r, s: relu(r + batch(x, s)), ["add relu"]),
    "inference": (lambda x, r, s: silu(frozen(x, s) + r), ["add silu"]),
    "statistics": (with_statistics_between, ["add relu"]),
    "stream": (stream, ["add"]),
    "rms": (lambda x, r, s: silu(jax_norm.rms_norm(x + r, s)), ["add silu"]),
    "two on one sum": (lambda x, r, s: (layer(t := x + r, s), layer(t, -s)), ["add", ""]),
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
        ["cast cast relu cast"],
    ),
    "into a sum": (lambda x, r, s: layer(r + jnp.tanh(x.astype(bf16)), s), ["add cast"]),
    "not a last one that widens": (
        lambda x, r, s: relu(batch(x.astype(bf16), s)).astype(f32),
        ["cast relu"],
    ),
    "projections": (projections, ["cast"]),
}
LEFT = {
    "another use": (shared, "another use"),
    "maximum": (lambda x, r, s: jnp.maximum(batch(x, 0 * s), 0), "slope"),
    "other derivative": (lambda x, r, s: straight_through(batch(x, s)), ""),
    "broadcast after": (lambda x, r, s: batch(x, s) + s, "broadcasts"),
    "broadcast before": (lambda x, r, s: layer(x + r[:1], s), "broadcasts"),
    "itself": (lambda x, r, s: (y := batch(x, s)) + y, "another use"),
    "cycle": (needing_its_statistics, "needs its result"),
    "scale from the sum": (lambda x, r, s: layer(t := x + r, t[0, 0]), "needs its result"),
    "the sum as the scale": (
        lambda x, r, s: jax_norm.layer_norm(t := x[0, 0] + s, t),
        "needs its result",
    ),
    "two axes": (lambda x, r, s: jax_norm.layer_norm(x + r, axis=(1, 2)), "last axis"),
    "add after the activation": (lambda x, r, s: batch(x, s, activation="relu") + r, ""),
    "mask": (lambda x, r, s: relu(batch(x, s, mask=r > 0)), "no kernel for a mask"),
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


def block(x, r, s):
    return relu(batch(x, s) + r)


def sharded(function):
    mesh = jax.make_mesh((2,), ("i",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    rows = PartitionSpec("i")
    return jax.shard_map(
        function, mesh=mesh, in_specs=(rows, rows, PartitionSpec()), out_specs=rows
    )


def synced(x, r, s):
    return relu(batch(x, s, axis_name="i") + r)


@pytest.mark.parametrize(
    "function",
    [
        jax.jit(block),
        jax.checkpoint(block),
        lambda x, r, s: jax.lax.scan(lambda x, _: (block(x, r, s), None), x, length=2)[0],
        lambda x, r, s: jax.lax.cond(s[0] < 1e9, block, lambda x, r, s: x, x, r, s),
        sharded(synced),
        fuse(block),
    ],
    ids=["jit", "remat", "scan", "cond", "shard_map", "fuse"],
)
def test_it_looks_inside(function):
    jax.jit(function)(X, R, S)  # What jit has cached must not hide the norm.
    assert fused_by(function, X, R, S) == ["add relu"]
    assert "residual" in custom_calls(fuse(function), X, R, S)[-1][1]
    assert_same(function, X, R, S)
    assert "jax_norm[" not in str(jax.make_jaxpr(jax.jit(block))(X, R, S))


@pytest.mark.parametrize(
    ("function", "wrap"),
    [
        (block, lambda f: jax.vmap(f, (1, 1, None))),
        (block, lambda f: lambda x, r, s: jax.vmap(f, (None, None, 0))(x, r, jnp.stack([s, -s]))),
        (block, jax.checkpoint),
        (block, lambda f: lambda x, r, s: jax.jvp(f, (x, r, s), (r, x, s))),
        (synced, lambda f: jax.vmap(f, (0, 0, None), axis_name="i")),
        (synced, lambda f: lambda x, r, s: jax.vmap(f, axis_name="i")(x, r, r[:, 0])),
        (synced, sharded),
    ],
    ids=[
        "vmap",
        "vmap-scale",
        "remat",
        "jvp",
        "vmap-axis",
        "vmap-axis-scale",
        "shard_map",
    ],
)
def test_it_composes(function, wrap):
    assert_same(function, X, R, S, wrap=wrap)


def test_pmap():
    def step(function):
        gradient = jax.grad(lambda *args: jnp.sin(function(*args)).sum(), (0, 1, 2))
        return jax.pmap(gradient, "i", in_axes=(0, 0, None), backend="cpu")(X, R, S)

    assert_close(step(fuse(synced)), step(synced), 2e-5)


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


@pytest.mark.parametrize(
    ("axis_name", "wrap"),
    [
        (None, jax.checkpoint),
        (None, lambda f: lambda x, r, s: jax.jvp(f, (x, r, s), (r, x, s))),
        (None, lambda f: jax.vmap(f, (1, 1, None))),
        (None, lambda f: lambda x, r, s: f(x, jax.lax.stop_gradient(r), s)[::3]),
        ("i", lambda f: jax.vmap(f, (0, 0, None), axis_name="i")),
        ("i", lambda f: lambda x, r, s: jax.vmap(f, axis_name="i")(x, r, r[:, 0])),
        ("i", lambda f: sharded(lambda *args: f(*args)[0])),
    ],
    ids=["remat", "jvp", "vmap", "partly", "vmap-axis", "vmap-axis-scale", "shard_map"],
)
def test_a_shortcut_composes(axis_name, wrap):
    assert_same(lambda *args: projected(*args, axis_name=axis_name), X, R, S, wrap=wrap)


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


def random_block(seed):
    """Steps take earlier values, most often the last, so that patterns both form and break."""
    rng = np.random.default_rng(seed)
    steps = [
        *[lambda a, b, s, norm=norm: norm(a, s) for norm in (batch, batch, layer, group, frozen)],
        lambda a, b, s: jax_norm.rms_norm(a, s),
        lambda a, b, s: jax_norm.add_layer_norm(a, b, s)[0],
        lambda a, b, s: a * jax_norm.batch_norm(b)[1].var,
        *[lambda a, b, s: a + b, lambda a, b, s: b + a] * 2,
        *[lambda a, b, s: relu(a), lambda a, b, s: silu(a)] * 2,
        lambda a, b, s: a + s,
        lambda a, b, s: layer(b + (a + s), s),
        lambda a, b, s: relu(batch(a, s) + batch(b, -s)),
        lambda a, b, s: jnp.maximum(a, 0),
        lambda a, b, s: a * jax.nn.sigmoid(a),
        lambda a, b, s: jax.jit(block)(a, b, s),
    ]
    program = [
        (
            steps[rng.integers(len(steps))],
            -1 if rng.random() < 0.8 else rng.integers(i),
            rng.integers(i),
        )
        for i in range(2, 12)
    ]
    returned = [-1, rng.integers(12)]

    def function(x, r, s):
        values = [x, r]
        for step, a, b in program:
            values.append(step(values[a], values[b], s))
        return [values[i] for i in returned]

    return function


@pytest.mark.parametrize("seed", range(40))
def test_random_blocks(seed):
    with jax.enable_checks():
        assert_same(random_block(seed), X, R, S, tolerance=1e-3)


def test_random_blocks_have_something_to_fuse():
    assert sum(any(fused_by(random_block(seed), X, R, S)) for seed in range(20)) >= 10


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(10))
def test_random_blocks_on_the_kernels(seed):
    function = random_block(seed)
    assert "jax_norm_" in jax.jit(fuse(function)).lower(X, R, S).compile().as_text()
    assert_same(function, X, R, S, tolerance=1e-3)


def test_explain_prints_a_table():
    def model(x, s):
        return layer(relu(batch(x, s)), s, implementation="xla")

    lines = str(explain(model, jax.ShapeDtypeStruct((32, 8), bf16), s=S)).splitlines()
    assert [line.split() for line in lines[:3]] == [
        ["norm", "shape", "dtype", "path", "fused", "reason"],
        ["batch_norm", "32x8", "bfloat16", "kernel", "relu"],
        ["layer_norm", "32x8", "bfloat16", "JAX", "-", "implementation='xla'"],
    ]
    assert "No norm" in str(explain(jnp.sin, X))
    assert "put grad around fuse" in str(explain(jax.grad(lambda x: block(x, R, S).sum()), X))


def test_errors_still_name_the_argument():
    with pytest.raises(ValueError, match="scale must have the shape"):
        fuse(batch)(X, S[:3])
    with pytest.raises(TypeError, match="fn must be callable"):
        fuse(X)
