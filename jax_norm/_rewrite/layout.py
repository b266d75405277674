"""Gives a norm the layout that XLA gives its neighbours."""

import dataclasses
import os
import re
import weakref
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jax_norm._ops.marker import Norm
from jax_norm._ops.row.request import NOT_LAST
from jax_norm._primitive import extension
from jax_norm._region.from_jaxpr import inner_jaxprs
from jax_norm._rewrite import steps
from jax_norm._rewrite.graph import Graph, all_eqns

# XLA gives these the layout of their neighbours. Up to _REACH of them may lie between a norm and a
# convolution.
_KEEPS_LAYOUT = frozenset(
    [
        "add",
        "sub",
        "mul",
        "div",
        "max",
        "min",
        "neg",
        "tanh",
        "logistic",
        "select_n",
        "convert_element_type",
        "custom_jvp_call",
        "jit",
        "reshape",
        "squeeze",
        "broadcast_in_dim",
        "transpose",
        "concatenate",
        "pad",
        "reduce_window_max",
        "reduce_window_sum",
        "jax_norm",
    ]
)
_REACH = 8

LABELS = {-1: "channels-last layout", 1: "channels-first layout"}

_have_convolutions: weakref.WeakKeyDictionary[Graph, bool] = weakref.WeakKeyDictionary()


def channels_to(graph: Graph, eqn: JaxprEqn, x: Any, y: Any) -> int | None:
    """The axis that a marker's channels should move to, to lie where the convolutions have them.

    XLA then cancels the transposes. `x` and `y` are where the norm begins and ends in the graph.
    """
    norm = eqn.params["norm"]
    axes = norm.op.feature_option and norm.option(norm.op.feature_option)
    rank = len(steps.shape(eqn.invars[0])) - sum("x" in mapped for mapped in norm.maps)
    if axes is None or np.size(axes) != 1 or rank < 3 or norm.channels_to:
        return None
    axis, convolution = np.ravel(axes)[0] % rank, _convolution_near(graph, x, y)
    if convolution is None:
        return None
    if _is_channels_last(convolution):
        return None if axis == rank - 1 else -1
    has_batch_axis = rank == len(steps.shape(convolution.outvars[0]))
    return 1 if axis == rank - 1 and has_batch_axis else None


def as_rows(graph: Graph, eqn: JaxprEqn) -> None:
    """Gives a kernel to a row norm over the channels of a channels-first image, as in ConvNeXt.

    Between convolutions, XLA stores that image channels-last.
    """
    norm, (x, *_), (y, *_) = eqn.params["norm"], eqn.invars, eqn.outvars
    if (
        norm.obstacle != f"no kernel for {NOT_LAST}"
        or norm.op not in steps.CENTERED
        or "mask" in norm.operands
    ):
        return
    own, axes = steps.normalized_axes(eqn)
    if axes == (len(own) - 3,) and is_stored_channels_last(graph, x, y):
        new = dataclasses.replace(transposed(norm, -1), obstacle=None)
        graph.replace([eqn], [eqn.replace(params={"norm": new})])


def is_stored_channels_last(graph: Graph, x: Any, y: Any) -> bool:
    """Whether a convolution near a norm makes XLA store its arrays so, whatever their shapes."""
    convolution = _convolution_near(graph, x, y)
    return convolution is not None and _is_channels_last(convolution)


def transposed(norm: Norm, target: int) -> Norm:
    return dataclasses.replace(norm, channels_to=target, fused=(*norm.fused, LABELS[target]))


def _is_channels_last(convolution: JaxprEqn) -> bool:
    """The rule of XLA's layout assignment for NVIDIA GPUs. Without one, it assumes an H100."""
    for flag, is_last in (("nchw", False), ("nhwc", True)):
        if re.search(rf"--xla_gpu_force_conv_{flag}(=true|=1)?(\s|$)", os.getenv("XLA_FLAGS", "")):
            return is_last
    image = convolution.invars[0]
    spatial_axes, size = len(steps.shape(image)) - 2, steps.dtype(image).itemsize
    if min(extension.local_capabilities(), default=90) >= 90:
        return spatial_axes <= 2 and size <= 4
    return spatial_axes == 2 and size == 2


def _convolution_near(graph: Graph, x: Any, y: Any) -> JaxprEqn | None:
    """One that comes shortly before x or after y."""
    if graph not in _have_convolutions:
        _have_convolutions[graph] = any(map(_convolution_in, graph.eqns()))
    if not _have_convolutions[graph]:
        return None
    size = x.aval.size
    before, after = [x], [y]
    for _ in range(_REACH):
        sources = [eqn for var in before if (eqn := graph.producer(var)) is not None]
        users = [eqn for var in after for eqn in graph.users(var)]
        if found := next(filter(None, map(_convolution_in, sources + users)), None):
            return found
        before = [
            v
            for e in _passing(sources)
            for v in e.invars
            if np.prod(getattr(v.aval, "shape", ())) * 16 >= size
        ]
        after = [eqn.outvars[0] for eqn in _passing(users)]
    return None


def _passing(eqns: list[JaxprEqn]) -> list[JaxprEqn]:
    return list({id(eqn): eqn for eqn in eqns if eqn.primitive.name in _KEEPS_LAYOUT}.values())


def _convolution_in(eqn: JaxprEqn) -> JaxprEqn | None:
    inner = (e for jaxpr in inner_jaxprs(eqn) for e in all_eqns(jaxpr))
    convolutions = (e for e in (eqn, *inner) if e.primitive.name == "conv_general_dilated")
    return next(convolutions, None)
