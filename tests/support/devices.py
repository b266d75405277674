"""GPUs to plan for, and ways to run a step on the one that is here."""

import contextlib

import jax
from oracles.batch import pull_back

from jax_norm import _native

DEVICES = {  # Multiprocessors, shared memory a block, L2, clusters.
    "A100": (108, 163 << 10, 40 << 20, False),
    "A10": (72, 99 << 10, 6 << 20, False),
    "L4": (58, 99 << 10, 48 << 20, False),
    "RTX5070": (48, 99 << 10, 48 << 20, True),
    "H100": (132, 227 << 10, 50 << 20, True),
    "B200": (148, 227 << 10, 126 << 20, True),
    "slice": (14, 163 << 10, 5 << 20, False),
    "future": (400, 227 << 10, 200 << 20, True),
}

# For each kind of row plan, a width and a small device that lead to it.
KINDS = {
    "lanes": (40, (2, 227, True)),
    "warp": (500, (2, 227, True)),
    "block": (2000, (2, 227, True)),
    "cluster": (12_000, (16, 227, True)),
    "streamed for want of clusters": (12_000, (16, 163, False)),
    "streamed": (140_000, (16, 227, True)),
}

GRAPHS = {
    "xla_gpu_graph_min_graph_size": 1,
    "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION",
}
RUNS_TO_REPLAY_A_GRAPH = 6  # XLA records a graph only on the third run.


_usual = None  # What the planners see outside `pretending`.


def plan_for(name):
    """A10 stands for sm_86, L4 for sm_89 and RTX5070 for sm_120. None is the real GPU."""
    global _usual
    _usual = name and _native.Device(*DEVICES[name])
    _native.pretend_device(_usual)


def small_device(multiprocessors, shared_kib, has_clusters=False, has_cooperative_launch=True):
    l2_bytes = 2 * multiprocessors * shared_kib * 1024
    return _native.Device(
        multiprocessors, shared_kib * 1024, l2_bytes, has_clusters, has_cooperative_launch
    )


@contextlib.contextmanager
def pretending(*properties):
    """On a small device, small arrays overflow shared memory and take several rounds."""
    device = small_device(*properties)
    _native.pretend_device(device)
    try:
        yield device
    finally:
        _native.pretend_device(_usual)


def compiled_step(function, inputs, given, compiler_options=None):
    arrays = jax.device_put((inputs, given))
    step = jax.jit(lambda *arrays: pull_back(function, *arrays))
    step = step.lower(*arrays).compile(compiler_options)
    return lambda: step(*arrays)


def repeated(function, inputs, given):
    """Outputs and gradients, of which 20 more runs, with and without graphs, gave the same bits."""
    plain = compiled_step(function, inputs, given, {"xla_gpu_enable_command_buffer": ""})
    first = plain()
    for run in [plain, compiled_step(function, inputs, given, GRAPHS)] * 10:
        assert jax.tree.all(jax.tree.map(lambda a, b: (a == b).all(), run(), first))
    return first
