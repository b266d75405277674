"""What `explain` returns."""

import dataclasses
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jax_norm._core import extension, marker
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
    path, reason = (
        ("JAX", norm.obstacle) if norm.obstacle else ("kernel", "; ".join(norm.left_alone))
    )
    row = Row(norm.name, x.shape, x.dtype.name, path, norm.fused, reason)
    inside = row._replace(fused=(), reason="it is the shortcut's norm in the row above")
    return [row, inside] if has_shortcut(norm) else [row]
