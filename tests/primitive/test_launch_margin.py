"""The attributes that tell the slab handlers how many multiprocessors to leave free."""

import re
import types

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracles.batch import f32, lower_for_cuda

import jax_norm
from jax_norm._runtime import extension

VARIABLE = "JAX_NORM_LAUNCH_MARGIN"
X = np.ones((4, 16, 8), f32)
NORMS = {
    "batch": lambda x: jax_norm.batch_norm(x)[0],
    "group": lambda x: jax_norm.group_norm(x, num_groups=2),
    "layer": jax_norm.layer_norm,
}
slab_norms = pytest.mark.parametrize("name", ["batch", "group"])


@pytest.fixture(autouse=True)
def no_margin(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)


def pretend_gpus(monkeypatch, *multiprocessors):
    gpus = [
        types.SimpleNamespace(core_count=count, compute_capability="9.0")
        for count in multiprocessors
    ]
    extension.require()  # It keeps what it finds out about the real devices.
    monkeypatch.setattr(extension, "local_gpus", lambda: gpus)


def attributes(name, wrap=lambda step: step, x=X):
    """The margin's attributes, which all calls of a norm and its gradient must agree on."""
    step = jax.grad(lambda x: (NORMS[name](x) ** 2).sum())
    calls = re.findall(r"custom_call @jax_norm.*", lower_for_cuda(wrap(step), x))
    assert len(calls) >= 2
    (found,) = {tuple(re.findall(r"(?:margin|several_devices) = [^,}]*", call)) for call in calls}
    return list(found)


@slab_norms
@pytest.mark.parametrize(
    ("value", "expected"),
    [(None, []), ("", []), ("0", ["margin = 0 : i32"]), ("3", ["margin = 3 : i32"])],
)
def test_one_device(monkeypatch, name, value, expected):
    if value is not None:
        monkeypatch.setenv(VARIABLE, value)
    assert attributes(name) == expected


@slab_norms
@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize("how", ["shard_map", "pmap"])
def test_several_devices(monkeypatch, name, devices, how):
    monkeypatch.setenv(VARIABLE, "2")
    cpus = jax.devices("cpu")[:devices]
    mesh = jax.make_mesh((devices,), ("a",), (AxisType.Auto,), devices=cpus)
    x = jax.device_put(X, NamedSharding(mesh, P("a")))
    if how == "shard_map":
        found = attributes(name, jax.shard_map(mesh=mesh, in_specs=P("a"), out_specs=P("a")), x)
    else:
        found = attributes(name, lambda f: jax.pmap(f, devices=cpus), np.stack([X] * devices))
    assert found == ["margin = 2 : i32", *["several_devices = true"] * (devices > 1)]


@slab_norms
def test_under_sharded_jit_the_margin_is_part_of_the_caches_key(monkeypatch, name):
    """The calls themselves are made while compiling, so tests/compiled checks their attributes."""
    mesh = jax.make_mesh((4,), ("a",), (AxisType.Auto,), devices=jax.devices("cpu"))
    x, keys = jax.device_put(X, NamedSharding(mesh, P("a"))), []
    for value in "223":
        monkeypatch.setenv(VARIABLE, value)
        keys.append(re.findall(r'"jax_norm_(\w{64})"', lower_for_cuda(lambda x: NORMS[name](x), x)))
    assert keys[0] == keys[1] != keys[2]


def test_the_row_kernels_take_no_margin(monkeypatch):
    monkeypatch.setenv(VARIABLE, "3")
    assert attributes("layer", lambda f: jax.pmap(f, devices=jax.devices("cpu"))) == []


@pytest.mark.parametrize("value", ["-1", "1.5", "three", "1e1", "1_0", "\N{SUPERSCRIPT TWO}"])
def test_a_value_that_is_no_whole_number(monkeypatch, value):
    monkeypatch.setenv(VARIABLE, value)
    with pytest.raises(ValueError, match=f"{VARIABLE} must be a whole number"):
        attributes("batch")


@pytest.mark.parametrize("value", [str(2**31), str(2**32 + 1), "9" * 5000], ids=len)
def test_a_huge_value(monkeypatch, value):
    monkeypatch.setenv(VARIABLE, value)
    with pytest.raises(ValueError, match=f"{VARIABLE} must leave at least one"):
        attributes("batch")


def test_the_smallest_gpu_must_keep_a_multiprocessor(monkeypatch):
    pretend_gpus(monkeypatch, 132, 14)
    monkeypatch.setenv(VARIABLE, "13")
    assert attributes("batch") == ["margin = 13 : i32"]
    monkeypatch.setenv(VARIABLE, "14")
    with pytest.raises(ValueError, match=f"{VARIABLE} must leave at least one of this GPU's 14"):
        attributes("batch")


@pytest.mark.gpu
def test_a_margin_of_the_whole_gpu(monkeypatch):
    monkeypatch.setenv(VARIABLE, str(jax.devices("gpu")[0].core_count))
    with pytest.raises(ValueError, match=f"{VARIABLE} must leave at least one of this GPU's"):
        jax.jit(lambda x: jax_norm.batch_norm(x, implementation="cuda"))(X)
