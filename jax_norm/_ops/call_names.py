"""The names of the custom calls.

Users list these names for `jax.export`. So a norm's calls are named after the built kernels of its
kind, even where a generated kernel or another kind's runs it. The call's `handler` attribute then
says which that is.
"""

from typing import Literal

from jax_norm._ops.cost import fits_a_block

# "split" is batch norm's pair of kernels, of which one reduces and one applies.
Kind = Literal["row", "batch", "batch_inference", "group", "split"]


def kind_of_group_norm(group: int, inner: int) -> Kind:
    return "group" if fits_a_block(group, inner) else "split"


def name_of_call(kind: Kind, is_backward: bool, only_reduces: bool = False) -> str:
    if kind == "split" and only_reduces:
        names = "batch_stats", "batch_backward_reduce"
    elif kind == "split":
        names = "batch_apply", "batch_backward_apply"
    elif kind == "batch_inference":
        names = "batch_apply", "batch_backward"
    else:
        names = f"{kind}_forward", f"{kind}_backward"
    return f"jax_norm_{names[is_backward]}"
