"""What `explain` returns."""

import collections
import dataclasses
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jax_norm._ops import marker
from jax_norm._ops.path import XLA_IS_FASTER
from jax_norm._primitive import extension, lowering, partitioning, primitive
from jax_norm._primitive.partitioning import Choice
from jax_norm._region.from_jaxpr import inner_jaxprs, name_of
from jax_norm._rewrite.graph import all_eqns
from jax_norm._rewrite.rewrite import CUSTOM_RULES, DIFFERENTIATED, HAS_OWN_RULES, Rewritten
from jax_norm._rewrite.shortcuts import has_shortcut

NEAR_MISS = "near miss"

# A row's place is the innermost call outside all of these modules. A model that is only stock
# layers has none, and gets the layer's own place.
_PLUMBING = ("jax", "jax_norm", "contextlib")
_FRAMEWORKS = ("flax", "haiku", "equinox", "keras")


class _Fields(NamedTuple):
    norm: str
    shape: tuple[int, ...]
    dtype: str  # x's.
    path: str  # "kernel" or "JAX".
    fused: tuple[str, ...]
    reason: str


class Row(_Fields):
    """Programs unpack a row, so its place in the user's code is no part of the tuple."""

    file: str = ""
    line: int = 0


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    rows: tuple[Row, ...]

    def __repr__(self) -> str:
        if not self.rows:
            return "No norm was found."
        table = [["count", *Row._fields[:-1], "where", "reason"]]
        for (row, file, line), count in collections.Counter(
            (row, row.file, row.line) for row in self.rows
        ).items():
            cells = [row.norm, "x".join(map(str, row.shape)), row.dtype, row.path]
            place = f"{os.path.basename(file)}:{line}" if file else "-"
            table.append([str(count), *cells, ", ".join(row.fused) or "-", place, row.reason])
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        return "\n".join([*lines, self._summary()])

    def _summary(self) -> str:
        norms = [row for row in self.rows if row.norm != NEAR_MISS]
        kernels, misses = sum(row.path == "kernel" for row in norms), len(self.rows) - len(norms)
        summary = f"{kernels} of {len(norms)} norms reached a kernel."
        summary += f" Near misses, which XLA runs as they are written: {misses}." * bool(misses)
        try:
            extension.require()
        except extension.Unavailable as error:
            return f"{summary}\nUntil this is mended, all take the JAX path: {error}"
        return summary


def choices_of_partitioner(rewritten: Rewritten, consts: Any, args: Any) -> list[Choice] | None:
    """What becomes of each kernel's call if the arrays are sharded, or else None."""
    arrays = consts, jax.tree.leaves(args)
    shardings = (getattr(array, "sharding", None) for array in jax.tree.leaves(arrays))
    if all(sharding is None or sharding.num_devices == 1 for sharding in shardings):
        return None

    def run(consts: Any, args: Any) -> Any:
        return jax.core.eval_jaxpr(rewritten.jaxpr, consts, *args)

    with partitioning.recording() as choices:
        jax.jit(run).lower(*arrays).compile()
    return choices


def of(rewritten: Rewritten, choices: list[Choice] | None) -> Report:
    rows = [
        _placed(fields, eqn)
        for eqn, is_hidden in _norms_in(rewritten.jaxpr)
        for fields in _rows_of(eqn, is_hidden, choices)
    ]
    for eqn, reason, name in rewritten.misses:
        y: Any = eqn.outvars[0].aval
        rows.append(
            _placed(_Fields(name or NEAR_MISS, y.shape, y.dtype.name, "JAX", (), reason), eqn)
        )
    return Report(tuple(rows))


def is_norm(eqn: JaxprEqn) -> bool:
    """Whether it is a marker, or the forward kernel of a norm that was differentiated before."""
    kernel = primitive.kernel_of(eqn)
    is_forward = kernel and kernel.writes_output and not eqn.params["call"].linear
    return eqn.primitive is marker.primitive or bool(is_forward)


def _norms_in(jaxpr: Any, is_hidden: bool = False) -> Iterator[tuple[JaxprEqn, bool]]:
    """Yields each call of a norm, and whether it is inside a function with its own derivative."""
    for eqn in jaxpr.eqns:
        if is_norm(eqn):
            yield eqn, is_hidden
        for inner in inner_jaxprs(eqn):
            if any(map(is_norm, all_eqns(inner))):
                yield from _norms_in(inner, is_hidden or name_of(eqn) in CUSTOM_RULES)


def _rows_of(eqn: JaxprEqn, is_hidden: bool, choices: list[Choice] | None) -> list[_Fields]:
    x: Any = eqn.invars[0].aval
    if eqn.primitive is not marker.primitive:
        path, reason = _path([eqn], [DIFFERENTIATED], choices)
        return [_Fields(eqn.primitive.name, x.shape, x.dtype.name, path, (), reason)]
    norm, mesh = eqn.params["norm"], x.sharding.mesh
    if norm.obstacle:
        path, reason = "JAX", norm.obstacle
    elif mesh.manual_axes and any(mesh.shape[name] > 1 for name in mesh.auto_axes):
        path, reason = "JAX", "no kernel for a shard_map that leaves Auto axes"
    else:
        hidden = [HAS_OWN_RULES] * is_hidden
        remarks = [*hidden, *norm.left_alone, norm.warning]
        path, reason = _path(_expand(eqn), remarks, None if mesh.manual_axes else choices)
    (name, fused), *others = _names(norm)
    row = _Fields(name, x.shape, x.dtype.name, path, fused, reason)
    inside = "the shortcut's norm" if has_shortcut(norm) else "the second norm"
    reason = f"it is {inside} in the row above"
    return [row, *(row._replace(norm=name, fused=fused, reason=reason) for name, fused in others)]


def _names(norm: marker.Norm) -> Sequence[tuple[str, tuple[str, ...]]]:
    """Each norm in the marker, with what is fused into it."""
    if norm.op.is_generated:
        return norm.option("region").norms
    return [(norm.op.name, norm.fused), *[(norm.op.name, ())] * has_shortcut(norm)]


def _path(
    eqns: list[JaxprEqn], remarks: list[str | None], choices: list[Choice] | None
) -> tuple[str, str]:
    """The path and the reason for a norm that consists of these equations. It asks the lowering."""
    calls = [(kernel, eqn) for eqn in eqns if (kernel := primitive.kernel_of(eqn))]
    if not calls:
        return "JAX", "no kernel could be generated for it"
    for kernel, eqn in calls:
        types: Any = tuple(var.aval for var in eqn.invars)
        call, x = eqn.params["call"], types[0]
        if obstacle := lowering.obstacle(kernel, call, types):
            return "JAX", f"no kernel for {obstacle}"
        shards = [shard for own, shape, shard in choices or () if (own, shape) == (kernel, x.shape)]
        if shards and not any(shards):
            return "JAX", "no kernel for its sharding, which is uneven or splits what must be whole"
        if not all(shards):
            remarks = [*remarks, "some norms of this shape have a sharding that no kernel takes"]
        x = ShapedArray(next(filter(None, shards), x.shape), x.dtype)
        if lowering.for_xla(kernel, call, x):
            if kernel.is_cliff(call.options, x):
                return "JAX", XLA_IS_FASTER
            remarks = [*remarks, "without a gradient, XLA takes so small a call"]
    return "kernel", "; ".join(filter(None, remarks))


def _expand(eqn: JaxprEqn) -> list[JaxprEqn]:
    """The equations that a marker stands for."""
    norm = eqn.params["norm"]
    if norm.option("axis_name") is not None:  # It is unbound here, and changes no shape.
        norm = norm.with_options(axis_name=None, axis_index_groups=None)
    types: Any = [var.aval for var in eqn.invars]
    jaxpr, _ = marker.trace_what_is_used(
        norm, [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in types]
    )
    return list(all_eqns(jaxpr))


def _placed(fields: _Fields, eqn: JaxprEqn) -> Row:
    row = Row(*fields)
    traceback: Any = eqn.source_info.traceback
    frames = [f for f in (traceback.frames if traceback else []) if not _is_in(f, _PLUMBING)]
    if frames:
        frame = next((f for f in frames if not _is_in(f, _FRAMEWORKS)), frames[0])
        row.file, row.line = frame.file_name, frame.line_num
    return row


def _is_in(frame: Any, modules: Sequence[str]) -> bool:
    files = (str(sys.modules[name].__file__) for name in modules if name in sys.modules)
    return frame.file_name.startswith(tuple(file.removesuffix("__init__.py") for file in files))
