"""What `explain` returns."""

import dataclasses
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from jax_norm._core import extension, marker, primitive
from jax_norm._fuse.graph import all_eqns
from jax_norm._fuse.shortcuts import has_shortcut


class Row(NamedTuple):
    norm: str
    shape: tuple[int, ...]
    dtype: str  # x's.
    path: str  # "kernel" or "JAX".
    fused: tuple[str, ...]
    reason: str


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    rows: tuple[Row, ...]

    def __repr__(self) -> str:
        if not self.rows:
            return "No norm of jax_norm's was called. For stock layers, use accelerate."
        table = [[*Row._fields]] + [
            [norm, "x".join(map(str, shape)), dtype, path, ", ".join(fused) or "-", reason]
            for norm, shape, dtype, path, fused, reason in self.rows
        ]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        try:
            extension.require()
        except extension.Unavailable as error:
            lines.append(f"Until this is mended, all take the JAX path: {error}")
        return "\n".join(lines)


def describe(eqn: JaxprEqn) -> list[Row]:
    x: Any = eqn.invars[0].aval
    if eqn.primitive is not marker.primitive:
        reason = "it was differentiated first: put grad around fuse"
        return [Row(eqn.primitive.name, x.shape, x.dtype.name, "kernel", (), reason)]
    norm = eqn.params["norm"]
    reasons = [
        *norm.left_alone,
        *["without a gradient, XLA takes so small a call"] * _is_small(eqn),
    ]
    path, reason = ("JAX", norm.obstacle) if norm.obstacle else ("kernel", "; ".join(reasons))
    row = Row(norm.name, x.shape, x.dtype.name, path, norm.fused, reason)
    inside = row._replace(fused=(), reason="it is the shortcut's norm in the row above")
    return [row, inside] if has_shortcut(norm) else [row]


def _is_small(eqn: JaxprEqn) -> bool:
    norm = eqn.params["norm"]
    if norm.name == "batch_norm":  # Never small, and its axis_name is unbound here.
        return False
    types: Any = [var.aval for var in eqn.invars]
    jaxpr, _ = marker.trace_what_is_used(
        norm, [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in types]
    )
    return any(map(primitive.is_left_to_xla, all_eqns(jaxpr)))
