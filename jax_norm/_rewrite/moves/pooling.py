"""Gives a batch, group or instance norm the pooling, or the sum over positions, that follows it."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jax_norm._region.from_jaxpr import FLOATS, have_one_context
from jax_norm._region.geometry import Channels, runs_on_rows
from jax_norm._region.index_maps import BLOCK
from jax_norm._region.program import Builder
from jax_norm._region.region import Computation, Region
from jax_norm._region.windows import POOLED, WindowAxis, Windows
from jax_norm._rewrite import steps
from jax_norm._rewrite.annotations import AnnotatedGraph
from jax_norm._rewrite.graph import Graph
from jax_norm._rewrite.steps import dtype, shape
from jax_norm._rewrite.translate import result_for

# A kernel computes an element again for each window that has it, and a thread takes a window.
_MAX_OVERLAP, _MAX_TAPS = 9, 64

_WORDS = {
    "reduce_window_max": "max pool",
    "reduce_window_sum": "average pool",
    "reduce_sum": "mean",
}


class _Pooling(NamedTuple):
    windows: Windows
    eqns: list[JaxprEqn]  # Any cast to a wider dtype, and then the reduction.


def take_pooling(graph: AnnotatedGraph, norm: JaxprEqn) -> JaxprEqn:
    """Returns the marker, which also gives the first pooling of one of its results, if it can."""
    region: Region = norm.params["region"]
    if not _may_pool(region):
        return norm
    for y, result in zip(norm.outvars, region.results, strict=True):
        for windows, eqns in _poolings_of(graph, norm, y) if shape(y) == region.shape else ():
            (pooled,), (label,) = eqns[-1].outvars, region.labels
            pairs = zip(norm.outvars, region.results, strict=True)
            results = {v: r for v, r in pairs if v is not y or graph.is_used_outside(y, eqns)}
            results[pooled] = result_for(pooled, POOLED)
            new = dataclasses.replace(
                region,
                computation=_with_pooled(region.computation, result.name, y, pooled, windows),
                results=tuple(results.values()),
                labels=(label._replace(fused=(*label.fused, _WORDS[eqns[-1].primitive.name])),),
            )
            new = new.without_unused_results()
            marker = norm.replace(outvars=[*results], params={"region": new})
            if graph.replace([norm, *eqns], [marker]):
                return marker
    return norm


def is_only_pooled(graph: Graph, y: Any) -> bool:
    """Returns whether only windows or sums read it, so that XLA alone would never write it."""
    users = graph.users(y)
    return not graph.is_used_outside(y, users) and all(u.primitive.name in _WORDS for u in users)


def _may_pool(region: Region) -> bool:
    """Returns whether x has channels-last images, and no smaller operand varies in one."""
    geometry, sizes = region.geometry, region.shape
    if runs_on_rows(geometry) or geometry.axes != (len(sizes) - 1,) or sizes[-1] % BLOCK:
        return False
    assert isinstance(geometry, Channels)
    first = geometry.mapped + 1
    smaller = (placed.shape for _, placed in region.operands if placed.shape != sizes)
    start = first - (geometry.group is None)  # Batch norm's samples count as positions.
    return first < len(sizes) - 1 and all(math.prod(other[start:-1]) == 1 for other in smaller)


def _poolings_of(graph: AnnotatedGraph, norm: JaxprEqn, y: Any) -> Iterator[_Pooling]:
    positions = range(norm.params["region"].geometry.mapped + 1, len(shape(y)) - 1)
    if dtype(y) not in FLOATS or graph.is_annotated(y) or steps.split_axes(y).keys() - {0}:
        return
    for user in [*graph.users(y)]:
        eqns, step = [user], steps.step_of(graph, user)
        if step and step.only_op() == "widen" and graph.has_one_use(user.outvars[0]):
            eqns += [] if graph.is_annotated(user.outvars[0]) else graph.users(user.outvars[0])
        windows = _windows_of(eqns[-1], positions)
        if windows and all(have_one_context(eqn, norm) for eqn in eqns):
            yield _Pooling(windows, eqns)


def _windows_of(eqn: JaxprEqn, positions: range) -> Windows | None:
    """Returns the windows of an equation that reduces along those axes alone, if they suit."""
    name, params = eqn.primitive.name, eqn.params
    if name not in _WORDS or steps.is_unsized(eqn.outvars[0]):
        return None
    sizes, counts = shape(eqn.invars[0]), shape(eqn.outvars[0])
    if name == "reduce_sum":
        count = math.prod(sizes[axis] for axis in positions)
        is_mean = sorted(params["axes"]) == [*positions] and count > 1
        return Windows.in_a_row(count, count) if is_mean else None
    if {*params["base_dilation"], *params["window_dilation"]} != {1}:
        return None
    befores = (before for before, _ in params["padding"])
    columns = sizes, params["window_dimensions"], params["window_strides"], befores, counts
    axes = [WindowAxis(*map(int, values)) for values in zip(*columns, strict=True)]
    if any(a != (a.size, 1, 1, 0, a.size) for i, a in enumerate(axes) if i not in positions):
        return None
    windows = Windows(tuple(axes[i] for i in positions), name == "reduce_window_max")
    is_small = math.prod(axis.overlap for axis in windows.axes) <= _MAX_OVERLAP
    suits = is_small and 1 < windows.taps <= _MAX_TAPS and all(map(_leaves_no_gap, windows.axes))
    return windows if suits else None


def _leaves_no_gap(axis: WindowAxis) -> bool:
    """Returns whether its windows can reach every position, and are no more than those."""
    to_cover = axis.windows + max(math.ceil(-axis.after / axis.stride), 0)
    return axis.stride <= axis.window and 0 <= axis.before < axis.window and to_cover <= axis.size


def _with_pooled(old: Computation, name: str, y: Any, pooled: Any, windows: Windows) -> Computation:
    """Returns the computation with one more result, which pools that one as it is written."""
    builder = Builder()
    values = builder.inline(old.program_with_inputs(), {})
    is_narrow = dtype(y) != old.arithmetic
    values[POOLED] = (
        builder.apply("narrow", values[name], param=dtype(y).name) if is_narrow else values[name]
    )
    program = builder.finish(values)
    dtypes = dict(old.dtypes) | {POOLED: dtype(pooled)}
    new = Computation.of(program, dtypes, old.inputs_among(dict(program.results)), old.arithmetic)
    return dataclasses.replace(new, windows=windows)
