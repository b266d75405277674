"""The programs that 0.1.0 saved with `jax.export`, each with its float64 oracle.

The saved files fix these shapes, dtypes and options, so a case must never change.
"""

import dataclasses
import pathlib

import jax
from oracles.batch import Case, bf16, f16, f32
from oracles.group import UNET, GroupCase
from oracles.row import EVERYTHING, RowCase, normalized

import jax_norm

FOLDER = pathlib.Path(__file__).parent / "programs" / "0.1.0"
TARGETS = {
    *(f"jax_norm_batch_{name}" for name in ("forward", "stats", "apply")),
    *(f"jax_norm_batch_{name}" for name in ("backward", "backward_reduce", "backward_apply")),
    *(f"jax_norm_{family}_{way}" for family in ("group", "row") for way in ("forward", "backward")),
}


@dataclasses.dataclass(frozen=True)
class SyncedCase(Case):
    """The first axis is mapped, and its elements share their statistics through `axis_name`."""

    def function(self, implementation):
        norm = super().function(implementation, axis_name="samples")
        in_axes = {"x": 0, "residual": 0, "scale": None, "bias": None}
        out_axes = {"y": 0, "mean": None, "var": None}
        return jax.vmap(norm, (in_axes,), out_axes, axis_name="samples")


@dataclasses.dataclass(frozen=True)
class ShortcutCase(Case):
    """The residual has a batch norm of its own, which `fuse` joins with the main one."""

    parameters: tuple = ("scale", "bias", "residual_scale", "residual_bias")

    def function(self, implementation):
        main = super().function(implementation)

        @jax_norm.fuse
        def run(inputs):
            arrays = [inputs[name] for name in ("residual", "residual_scale", "residual_bias")]
            residual, _ = jax_norm.batch_norm(
                *arrays, feature_axes=self.axes, implementation=implementation
            )
            return main({n: inputs[n] for n in ("x", "scale", "bias")} | {"residual": residual})

        return run

    def expect(self, inputs, mask=True):
        main = {name: array.astype(float) for name, array in inputs.items()}
        scale, bias = main.pop("residual_scale"), main.pop("residual_bias")
        n, through_norm = normalized(main["residual"], self.reduced, mask, True, self.epsilon)
        outputs, given, gradients = super().expect(main | {"residual": n * scale + bias}, mask)
        g = gradients["residual"]
        gradients["residual"] = through_norm(g * scale)
        gradients["residual_scale"] = (g * n).sum(self.reduced)
        gradients["residual_bias"] = g.sum(self.reduced)
        return outputs, given, gradients


ADD_RELU = dict(activation="relu", residual=True)
CASES = {
    "batch_flat_gate": Case((6, 5, 24), dtype=bf16, **ADD_RELU),
    "batch_tiled_gate": Case((128, 128), **ADD_RELU),
    "batch_channels_first": Case((6, 8, 7, 7), (1,), activation="silu", residual=True),
    "batch_inference": Case((6, 5, 24), frozen=True, **ADD_RELU),
    "batch_shortcut": ShortcutCase((6, 5, 24), **ADD_RELU),
    "batch_synced": SyncedCase((2, 128, 128), **ADD_RELU),
    "group": GroupCase((2, 20, 16), groups=2, arrays=UNET, activation="silu"),
    "group_wider_than_a_block": GroupCase((2, 6, 320), groups=2),
    "instance_channels_first": GroupCase((2, 6, 5, 5), dtype=f16, axis=1),
    "layer": RowCase((4, 6, 96), dtype=bf16, out_dtype=f32, activation="silu"),
    "layer_on_a_cluster": RowCase((3, 12_000)),
    "rms_streamed": RowCase((2, 140_000), "rms", arrays=("scale",), scale_offset=1),
    "add_layer_dropout": RowCase(
        (4, 6, 96), arrays=("scale", "bias", "residual", "pre_bias"), rate=0.25
    ),
    "add_rms_everything": RowCase(
        (4, 6, 96), "rms", arrays=EVERYTHING, rate=0.1, parallel_rate=0.3
    ),
}
