"""Normalization for JAX at the speed of the GPU's memory."""

from jax_norm._ops.batch import ops as _batch
from jax_norm._ops.batch.running import update_running_stats
from jax_norm._ops.group import ops as _group
from jax_norm._ops.moments import Moments
from jax_norm._ops.row import ops as _row
from jax_norm._primitive import extension as _extension
from jax_norm._rewrite.api import accelerate, explain, fuse
from jax_norm._rewrite.arguments import with_generated_forms as _with_generated_forms
from jax_norm._rewrite.comparison import compare

batch_norm = _with_generated_forms(_batch.batch_norm)
batch_norm_inference = _with_generated_forms(_batch.batch_norm_inference)
group_norm = _with_generated_forms(_group.group_norm)
instance_norm = _with_generated_forms(_group.instance_norm)
layer_norm = _with_generated_forms(_row.layer_norm)
rms_norm = _with_generated_forms(_row.rms_norm)
add_layer_norm = _with_generated_forms(_row.add_layer_norm)
add_rms_norm = _with_generated_forms(_row.add_rms_norm)

__all__ = [
    "Moments",
    "accelerate",
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "batch_norm_inference",
    "compare",
    "explain",
    "fuse",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "rms_norm",
    "update_running_stats",
]

# Pickles name the public path, so that they outlive the private one.
Moments.__module__ = __name__

# At import, so that a program that was lowered in another process finds its custom calls.
_extension.register()
