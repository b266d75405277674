"""Softmaxes and losses under JAX's transformations, and on several devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracles import as_written
from support.softmaxes import LOSSES, WEIGHTS, draw, loss, wide

import jax_norm

CASES = {name: (WEIGHTS | LOSSES)[name][1:] for name in ("shared bias", "Optax", "smoothing")}


def gradient(f):
    return jax.grad(lambda *arrays: jnp.sin(f(*arrays)).sum())


TRANSFORMS = {
    "jvp": lambda f: lambda x, other: jax.jvp(lambda x: f(x, other), (x,), (jnp.cos(x),)),
    "second derivative": gradient,
    "forward over reverse": lambda f: TRANSFORMS["jvp"](gradient(f)),
    "vmap of x": lambda f: lambda x, other: jax.vmap(f, (0, None))(jnp.stack([x, -x]), other),
    "vmap of an inner axis": lambda f: (
        lambda x, o: jax.vmap(f, (1, None))(jnp.stack([x, -x], 1), o)
    ),
    "accelerate": jax_norm.accelerate,
    "vmap of the other": lambda f: lambda x, o: jax.vmap(f, (None, 0))(x, jnp.stack([o, o[::-1]])),
    "vmap of grad": lambda f: TRANSFORMS["vmap of x"](gradient(f)),
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda x, other: jax.lax.map(lambda x: f(x, other), jnp.stack([x, -x])),
}


@pytest.mark.parametrize("transform", [name for name in TRANSFORMS if name != "accelerate"])
@pytest.mark.parametrize("name", CASES)
def test_around(name, transform, platform):
    function, letters = CASES[name]
    as_written.check(function, *draw(letters), wrap=TRANSFORMS[transform])


@pytest.mark.parametrize("transform", ["vmap of x", "checkpoint", "scan", "accelerate"])
@pytest.mark.parametrize("name", CASES)
def test_inside(name, transform, platform):
    function, arrays = TRANSFORMS[transform](jax.jit(CASES[name][0])), draw(CASES[name][1])
    assert [row.path for row in jax_norm.explain(function, *arrays).rows] == ["kernel"]
    exact = CASES[name][0] if transform == "accelerate" else None  # Float64 runs on the CPU.
    as_written.check(function, *arrays, exact=exact)


def test_an_export_is_plain_jax():
    arrays = draw("l")
    exported = jax.export.export(jax.jit(jax_norm.accelerate(loss)), platforms=("cpu", "cuda"))(
        *arrays
    )
    assert "custom_call" not in exported.mlir_module()
    np.testing.assert_allclose(exported.call(*arrays), loss(*arrays), rtol=1e-5)


def test_symbolic_shapes_run_as_written():
    x, labels = draw("l")
    shapes = jax.export.symbolic_args_specs((x, labels), ("b, t, v", "b, t"))
    for function in (loss, jax_norm.cross_entropy):
        exported = jax.export.export(
            jax.jit(jax_norm.accelerate(lambda x, n, f=function: f(jax_norm.rms_norm(x), n)))
        )(*shapes)
        np.testing.assert_allclose(
            exported.call(x, labels), loss(jax_norm.rms_norm(x), labels), rtol=1e-5
        )


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("a", "b"), (kind, kind), devices=jax.devices("cpu"))


def sharded(arrays, mesh, spec):
    def one(array):
        has_batch = array.shape[0] == arrays[0].shape[0]
        axes = spec[: array.ndim] if has_batch else spec[1:]
        return jax.device_put(array, NamedSharding(mesh, P(*axes)))

    return [*map(one, arrays)]


SPECS = {
    "batch and heads": ("a", "b", None, None),
    "queries": (None, None, ("a", "b"), None),
    "classes": ("a", None, None, "b"),
}
SHAPE = 2, 6, 4, 40


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("split", SPECS)
@pytest.mark.parametrize("name", ["shared bias", "Optax", "one-hot"])
def test_sharded(name, split, kind):
    _, function, letters = (WEIGHTS | LOSSES)[name]
    if (name, split, kind) == ("Optax", "classes", AxisType.Explicit):
        function = lambda x, labels: jax.nn.logsumexp(x, -1)  # noqa: E731  JAX refuses that gather.
    plain, mesh = draw(letters, SHAPE), mesh_of(kind)
    expected = function(*plain), gradient(function)(*plain)
    with jax.set_mesh(mesh):
        arrays, ours = sharded(plain, mesh, SPECS[split]), jax_norm.accelerate(function)
        paths = [row.path for row in jax_norm.explain(function, *arrays).rows]
        assert paths == ["JAX" if split == "classes" else "kernel"]
        assert jax.typeof(jax.jit(ours)(*arrays)) == jax.typeof(jax.jit(function)(*arrays))
        actual = jax.jit(lambda *arrays: (ours(*arrays), gradient(ours)(*arrays)))(*arrays)
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-5)


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("name", ["Optax", "one-hot", "mask"])
def test_shard_map(name, is_inside):
    _, function, letters = (WEIGHTS | LOSSES)[name]
    specs = P("a", "b"), P() if name == "mask" else P("a", "b")

    def mapped(f):
        return jax.shard_map(f, mesh=mesh_of(AxisType.Auto), in_specs=specs, out_specs=P("a", "b"))

    arrays = draw(letters, SHAPE)
    assert [row.path for row in jax_norm.explain(mapped(function), *arrays).rows] == ["kernel"]
    if is_inside:
        as_written.check(mapped(function), *arrays)
    else:
        as_written.check(function, *arrays, wrap=mapped)


def test_a_constraint_on_the_logits_stays():
    constraint = NamedSharding(mesh_of(AxisType.Auto), P("a", "b"))

    def function(x, labels):
        return loss(jax.lax.with_sharding_constraint(wide(x) * 2, constraint), labels)

    arrays = draw("l", SHAPE)
    text = str(jax.make_jaxpr(jax_norm.accelerate(function))(*arrays))
    assert "sharding_constraint" in text and "Region(cross_entropy" in text
    as_written.check(function, *arrays)
