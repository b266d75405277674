"""Describes each norm of a rewritten jaxpr. It asks the lowering which path the norm takes."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import jax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jax_norm._cost.decision import SMALL_CALL
from jax_norm._primitive import folded, lowering, marker, primitive
from jax_norm._primitive.partitioning import Verdict
from jax_norm._region.from_jaxpr import inner_jaxprs, name_of
from jax_norm._region.geometry import Channels, Rows
from jax_norm._region.region import Region
from jax_norm._rewrite import annotations, layout, steps
from jax_norm._rewrite.explain.places import Place, line_of
from jax_norm._rewrite.explain.report import NEAR_MISS, Row
from jax_norm._rewrite.graph import Graph, all_eqns
from jax_norm._rewrite.rewrite import (
    CUSTOM_RULES,
    DIFFERENTIATED,
    HAS_OWN_RULES,
    Rewritten,
    is_norm,
)
from jax_norm._rewrite.weigh import estimate_of
from jax_norm._rewrite.words import WORDS, word_for
from jax_norm._runtime import compiler

_FOLDED = "it is in the weights of the {} before it, unless a gradient passes through it"


class _Path(NamedTuple):
    """A row's path and reason, and the share of x that one device has."""

    path: str
    reason: str
    share: float = 1.0


def rows_of(rewritten: Rewritten, place: Place, verdicts: list[Verdict]) -> Iterator[Row]:
    """Yields the rows of the norms that were taken, and then those of the others."""
    yield from _rows_in(rewritten.jaxpr, place, verdicts, is_hidden=False)
    for eqn, reason, name in rewritten.misses:
        row = _row(eqn, place, name or NEAR_MISS, eqn.outvars[0], "JAX")
        yield dataclasses.replace(row, reason=reason)


def _rows_in(jaxpr: Any, place: Place, verdicts: list[Verdict], is_hidden: bool) -> Iterator[Row]:
    """Yields the jaxpr's rows. It `is_hidden` inside a function with its own derivative."""
    graph, place = Graph(jaxpr.eqns, jaxpr.outvars), place.through(jaxpr)
    for eqn in jaxpr.eqns:
        if eqn.primitive is folded.primitive:
            row = _row(eqn, place, "batch_norm_inference", eqn.outvars[0], "folded")
            yield dataclasses.replace(row, reason=_FOLDED.format(_product_in(eqn)))
        elif eqn.primitive is marker.primitive:
            region = eqn.params["region"]
            yield from _rows_of_marker(graph, eqn, region, place, verdicts, is_hidden)
        elif is_norm(eqn):
            path, reason, _ = _path([eqn], [DIFFERENTIATED], verdicts)
            row = _row(eqn, place, "differentiated norm", eqn.invars[0], path)
            yield dataclasses.replace(row, reason=reason)
        for inner in inner_jaxprs(eqn):
            if any(map(is_norm, all_eqns(inner))):
                hides = is_hidden or name_of(eqn) in CUSTOM_RULES
                yield from _rows_in(inner, place.inside(eqn, inner), verdicts, hides)


def _rows_of_marker(
    graph: Graph,
    eqn: JaxprEqn,
    region: Region,
    place: Place,
    verdicts: list[Verdict],
    is_hidden: bool,
) -> Iterator[Row]:
    mesh = cast(ShapedArray, eqn.invars[0].aval).sharding.mesh
    if region.reason:
        path, reason, share = _Path("JAX", region.reason)
    elif mesh.manual_axes and any(mesh.shape[name] > 1 for name in mesh.auto_axes):
        path, reason, share = _Path("JAX", "no kernel for a shard_map that leaves Auto axes")
    else:
        remarks = [*[HAS_OWN_RULES] * is_hidden, *region.remarks, region.warning]
        path, reason, share = _path(
            _expand(eqn, region), remarks, [] if mesh.manual_axes else verdicts
        )
    (name, fused), *others = region.labels
    row = dataclasses.replace(
        _row(eqn, place, name, eqn.invars[0], path),
        shape=_normalized_shape(region),
        fused=fused + tuple(filter(None, [layout.label_of(region.geometry)])),
        reason=reason,
        ends_at=_readers(graph, eqn, region) if path == "kernel" else (),
        needs_gradient=SMALL_CALL in reason,
        saving=_saving(eqn, share) * place.repeats if path == "kernel" else 0.0,
    )
    yield row
    inside = "the shortcut's norm" if isinstance(region.geometry, Channels) else "the second norm"
    for name, fused in others:
        reason = f"it is {inside} in the row above"
        yield dataclasses.replace(row, norm=name, fused=fused, reason=reason, module="", saving=0.0)


def _saving(eqn: JaxprEqn, share: float) -> float:
    """Returns the microseconds that a marker's kernels save a device with that share of x."""
    kernels, xla = estimate_of(eqn, share)
    return max(xla - kernels, 0.0)


def _product_in(eqn: JaxprEqn) -> str:
    """Returns the word for the product that a fold's equation starts with."""
    return WORDS[eqn.params["fold"].product.primitive.name]


def _normalized_shape(region: Region) -> tuple[int, ...]:
    geometry, shape = region.geometry, region.shape
    is_row = isinstance(geometry, Rows) and geometry.first_axis(shape) is not None
    return steps.rows_shape(region) if is_row else shape


def _readers(graph: Graph, eqn: JaxprEqn, region: Region) -> tuple[str, ...]:
    """Names the equations that read the last of its largest results, past any reshapes."""
    nodes = dict(region.computation.program.results)
    results = (
        pair for pair in zip(eqn.outvars, region.results, strict=True) if pair[1].name in nodes
    )
    y, _ = max(results, key=lambda pair: (steps.size(pair[0]), nodes[pair[1].name]))
    values, words = [y], []
    for var in values:
        users = graph.users(var)
        words += ["the end of its function"] * graph.is_used_outside(var, users)
        for user in users:
            if annotations.is_annotation(user) or steps.is_reshape(graph, user):
                values.append(user.outvars[0])
            elif user.primitive is folded.primitive:
                words.append(_product_in(user))
            else:
                words.append("another norm" if is_norm(user) else word_for(user))
    return tuple(dict.fromkeys(words))


def _path(eqns: list[JaxprEqn], remarks: list[str | None], verdicts: list[Verdict]) -> _Path:
    """Returns that of a norm that is these equations."""
    share = 1.0
    for eqn in (eqn for eqn in eqns if eqn.primitive is primitive.primitive):
        call, types = eqn.params["call"], [cast(ShapedArray, var.aval) for var in eqn.invars]
        backend, x = type(call.task.backend), call.type_of_x(types)
        if backend.is_generated and (unavailable := compiler.why_unavailable()):
            return _Path("JAX", unavailable)
        if obstacle := lowering.obstacle(call, types):
            return _Path("JAX", f"no kernel for {obstacle}")
        shards = [v.shard for v in verdicts if (v.backend, v.shape) == (backend, x.shape)]
        if shards and not any(shards):
            return _Path(
                "JAX", "no kernel for its sharding, which is uneven or splits what must be whole"
            )
        if not all(shards):
            remarks = [*remarks, "some norms of this shape have a sharding that no kernel takes"]
        shard = ShapedArray(next(filter(None, shards), x.shape), x.dtype)
        reason, share = lowering.reason_for_xla(call, shard), shard.size / math.prod(x.shape)
        if reason not in (None, SMALL_CALL):
            return _Path("JAX", str(reason))
        remarks = [*remarks, reason]
    return _Path("kernel", "; ".join(filter(None, remarks)), share)


def _expand(eqn: JaxprEqn, region: Region) -> list[JaxprEqn]:
    """Returns the equations that a marker stands for."""
    if isinstance(region.geometry, Channels):  # Its axis is unbound here, and changes no shape.
        alone = dataclasses.replace(region.geometry, axis_names=(), axis_index_groups=None)
        region = dataclasses.replace(region, geometry=alone)
    types = [jax.ShapeDtypeStruct(steps.shape(var), steps.dtype(var)) for var in eqn.invars]
    return list(all_eqns(marker.trace_what_is_used(region, types)[0]))


def _row(eqn: JaxprEqn, place: Place, norm: str, x: Any, path: str) -> Row:
    (file, line), module = line_of(eqn), place.module_of(eqn)
    return Row(norm, steps.shape(x), steps.dtype(x).name, path, file=file, line=line, module=module)
