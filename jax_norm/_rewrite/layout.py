"""Gives a norm the layout that XLA gives its neighbours."""

import dataclasses
import itertools
import os
import re
import weakref
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jax_norm._backends.row.tile import can_have_a_tile
from jax_norm._cost.regions import NOT_LAST
from jax_norm._region.arrays import Shape
from jax_norm._region.from_jaxpr import inner_jaxprs
from jax_norm._region.geometry import Geometry, Rows
from jax_norm._region.index_maps import turned
from jax_norm._region.moves import Move
from jax_norm._region.region import Region
from jax_norm._rewrite import steps
from jax_norm._rewrite.graph import Graph, all_eqns
from jax_norm._rewrite.moves.chain import is_on_one_device
from jax_norm._rewrite.steps import dtype
from jax_norm._runtime import compiler, extension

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

_LABELS = {-1: "channels-last layout", 1: "channels-first layout"}

_have_convolutions: weakref.WeakKeyDictionary[Graph, bool] = weakref.WeakKeyDictionary()


def as_convolutions_have_it(graph: Graph, region: Region, x: Any, y: Any) -> Region:
    """Returns a batch, group or instance norm with its channels where the convolutions have them.

    XLA then cancels the transposes. `x` and `y` are where the norm begins and ends in the graph.
    """
    geometry = region.geometry
    if isinstance(geometry, Rows) or geometry.channels_to or geometry.as_rows:
        return region
    rank = len(region.shape) - geometry.mapped
    if len(geometry.axes) != 1 or rank < 3 or not (convolution := _convolution_near(graph, x, y)):
        return region
    is_last = geometry.axes[0] == len(region.shape) - 1
    if _is_channels_last(convolution):
        target = None if is_last else -1
    else:
        target = 1 if is_last and rank == len(steps.shape(convolution.outvars[0])) else None
    return dataclasses.replace(region, geometry=dataclasses.replace(geometry, channels_to=target))


def move_channels_last(graph: Graph, eqn: JaxprEqn) -> None:
    """Gives a kernel to a row norm over one axis that is not the last, if that needs no copy.

    Between convolutions, as in ConvNeXt, XLA stores a channels-first image channels-last. Elsewhere
    the kernel may be able to turn its arrays.
    """
    region, (x, *_), (y, *_) = eqn.params["region"], eqn.invars, eqn.outvars
    is_norm = not region.is_softmax and "mask" not in region.operand_names
    if region.reason != f"no kernel for {NOT_LAST}" or not is_norm or len(region.geometry.axes) > 1:
        return
    shape, (axis,) = region.shape, region.geometry.axes
    moved = dataclasses.replace(region, geometry=Rows((axis,), True), reason=None)
    if is_stored_channels_last(graph, x, y):
        if axis != len(shape) - 3:
            return
    elif can_turn(shape, axis) and is_on_one_device(x) and not compiler.why_unavailable():
        wholes = [name for name, placed in region.operands if placed.shape == shape]
        wholes += [result.name for result in region.results]
        moved = dataclasses.replace(moved, moves=tuple((name, Move(shape)) for name in wholes))
    else:
        return
    graph.replace([eqn], [eqn.replace(params={"region": moved})])


def can_turn(shape: Shape, axis: int) -> bool:
    """Returns whether a row kernel can normalize that axis of an array where the array lies."""
    order = Rows((axis,), is_moved=True).order(len(shape))
    return can_have_a_tile(shape[axis]) and turned(Move(shape).transposed(order)) is not None


def is_stored_channels_last(graph: Graph, x: Any, y: Any) -> bool:
    """Returns whether a convolution near a norm makes XLA store its arrays channels-last."""
    convolution = _convolution_near(graph, x, y)
    return convolution is not None and _is_channels_last(convolution)


def label_of(geometry: Geometry) -> str | None:
    """Returns what `explain` says of a norm that transposes give another layout."""
    if isinstance(geometry, Rows):
        return _LABELS[-1] if geometry.is_moved else None
    return _LABELS[geometry.channels_to] if geometry.channels_to else None


def _is_channels_last(convolution: JaxprEqn) -> bool:
    """Applies the rule of XLA's layout assignment. Without an NVIDIA GPU, it assumes an H100."""
    image, (result,) = convolution.invars[0], convolution.outvars
    is_hopper = min(extension.local_capabilities(), default=90) >= 90
    # Older chips have no FP8 convolutions. Any other image is first widened to the result's dtype.
    is_float8 = jnp.issubdtype(dtype(image), jnp.floating) and dtype(image).itemsize == 1
    if jnp.issubdtype(dtype(image), jnp.integer) or (is_float8 and is_hopper):
        return True
    for flag, is_last in (("nchw", False), ("nhwc", True)):
        if re.search(rf"--xla_gpu_force_conv_{flag}(=true|=1)?(\s|$)", os.getenv("XLA_FLAGS", "")):
            return is_last
    spatial_axes, size = len(steps.shape(image)) - 2, dtype(result).itemsize
    if is_hopper:
        return spatial_axes <= 2 and size <= 4
    return spatial_axes == 2 and size <= 2


def _convolution_near(graph: Graph, x: Any, y: Any) -> JaxprEqn | None:
    """Returns a convolution that comes shortly before x or after y, if any does."""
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
    for candidate in itertools.chain([eqn], *map(all_eqns, inner_jaxprs(eqn))):
        if candidate.primitive.name == "conv_general_dilated":
            return candidate
    return None
