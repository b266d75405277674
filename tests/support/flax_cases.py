"""The layers and options on which linen and NNX are both tested."""

import numpy as np
import orbax.checkpoint as ocp
import pytest
from oracles.batch import bf16
from oracles.layers import MASK, X

GROUPS = dict(num_groups=2)
NORMS = [("BatchNorm", dict(use_running_average=False)), ("LayerNorm", {}), ("RMSNorm", {})]
NORMS += [("GroupNorm", GROUPS), ("InstanceNorm", {})]
COMMON = {
    "default": (X, {}, {}),
    "bf16-in": (X.astype(bf16), dict(epsilon=1e-3), {}),
    "bf16": (X.astype(bf16), dict(dtype=bf16, param_dtype=bf16), {}),
    "bf16-out": (X, dict(dtype=bf16), {}),
    "no-scale": (X, dict(use_scale=False), {}),
    "mask": (X, {}, dict(mask=MASK)),
    "epsilon-per-channel": (X, dict(epsilon=np.linspace(0.1, 1, 8, dtype=np.float32)), {}),
    "complex": (X + 1j * X[::-1], {}, {}),
}
OWN = [
    ("BatchNorm", dict(use_running_average=True, use_bias=False)),
    ("BatchNorm", dict(use_running_average=False, axis=0, momentum=0.5)),
    ("LayerNorm", dict(reduction_axes=(1, 2, 3))),
    ("LayerNorm", dict(reduction_axes=1, feature_axes=0, use_bias=False, epsilon=0.1)),
    ("LayerNorm", dict(use_scale=False, use_bias=False)),
    ("RMSNorm", dict(reduction_axes=(2, 3))),
    ("RMSNorm", dict(reduction_axes=(3, 2, -1), feature_axes=(3, -1))),
    ("GroupNorm", dict(num_groups=None, group_size=2)),
    ("InstanceNorm", dict(use_bias=False)),
]
norms = pytest.mark.parametrize(("name", "options"), NORMS, ids=[name for name, _ in NORMS])
falls_back = pytest.mark.filterwarnings("ignore:.*found no norm layer")


def nnx_jit(function):
    from flax import nnx

    try:
        return nnx.jit(function)
    except TypeError:
        pytest.skip("the oldest Flax's nnx.jit works with no jax that jax_norm supports")


def through_orbax(folder, tree, like):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "checkpoint", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "checkpoint", like)
