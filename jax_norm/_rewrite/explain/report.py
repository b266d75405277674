"""What `explain` returns, and how that is shown in a terminal and in a notebook."""

import dataclasses
import html
import os
import re
import shutil
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

NEAR_MISS = "near miss"

_COLUMNS = ("count", "norm", "shape", "dtype", "path", "saves")
_DETAILS = ("where", "fused", "ends at", "reason")
_NUMBER = re.compile(r"(\d+)")


@dataclasses.dataclass(frozen=True)
class Row:
    """One norm.

    Attributes:
      shape: That of x. Where a row norm or a softmax has several last axes, they count as one.
      dtype: That of x.
      path: "kernel", "JAX", or "folded" into the weights of the product before it.
      fused: The neighbours that its kernel has taken.
      reason: Why it takes the JAX path, or why it has not taken more.
      file: With `line`, where the user's code calls it.
      module: The path of the module that calls it, or else of its scale among the arguments.
      ends_at: What reads its kernel's result.
      needs_gradient: Whether it takes its kernel only if it is differentiated.
      saving: The microseconds that the cost model expects its kernels to save, forward and
        backward, on each device.
    """

    norm: str
    shape: tuple[int, ...]
    dtype: str
    path: str
    fused: tuple[str, ...] = ()
    reason: str = ""
    file: str = ""
    line: int = 0
    module: str = ""
    ends_at: tuple[str, ...] = ()
    needs_gradient: bool = False
    saving: float = 0.0


class _Entry(NamedTuple):
    """The text for some rows, under the headings `_COLUMNS` and `_DETAILS`."""

    cells: tuple[str, ...]
    details: tuple[str, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """`remark` says what keeps all norms from their kernels, if anything does."""

    rows: tuple[Row, ...]
    remark: str = ""

    def __repr__(self) -> str:
        width, entries = shutil.get_terminal_size().columns, [*_entries(self.rows)]
        table = [_Entry(_COLUMNS, ()), *entries] if entries else []
        widths = [max(map(len, column)) for column in zip(*(e.cells for e in table), strict=True)]
        lines = []
        for cells, details in table:
            lines.append("  ".join(map(str.ljust, cells, widths)).rstrip())
            indent = " " * (widths[0] + 2)
            for name, text in zip(_DETAILS, details, strict=False):
                lines += textwrap.wrap(
                    text,
                    width,
                    initial_indent=f"{indent}{name}: ",
                    subsequent_indent=indent + " " * len(f"{name}: "),
                )
        summary = (line for sentence in self._summary() for line in textwrap.wrap(sentence, width))
        return "\n".join([*lines, *summary])

    def _repr_html_(self) -> str:
        def line(tag: str, texts: Sequence[str]) -> str:
            cells = (f'<{tag} style="text-align: left">{html.escape(t)}</{tag}>' for t in texts)
            return f"<tr>{''.join(cells)}</tr>"

        body = "".join(line("td", cells + details) for cells, details in _entries(self.rows))
        table = f"<table>{line('th', _COLUMNS + _DETAILS)}{body}</table>" if body else ""
        return f"{table}<p>{'<br>'.join(map(html.escape, self._summary()))}</p>"

    def _summary(self) -> Iterator[str]:
        norms = [row for row in self.rows if row.norm != NEAR_MISS]
        kernels = [row for row in norms if row.path == "kernel"]
        always = sum(not row.needs_gradient for row in kernels)
        folded = sum(row.path == "folded" for row in norms)
        if norms:
            yield f"With a gradient, {len(kernels)} of {len(norms)} norms reached a kernel."
            yield f"Without one, {always} did" + (f", and {folded} folded." if folded else ".")
            if kernels:
                saving = _duration(sum(row.saving for row in kernels))
                yield f"The kernels save an estimated {saving} in a training step."
        elif not self.remark:
            yield "No norm was found."
            yield "If you use a framework's own accelerate, which takes more, explain its result."
        if misses := len(self.rows) - len(norms):
            yield f"Near misses, which XLA runs as they are written: {misses}."
        if self.remark:
            yield self.remark


def _entries(rows: Sequence[Row]) -> Iterator[_Entry]:
    """Yields one entry for all rows that differ only in the numbers in their modules' paths."""
    groups: dict[Row, list[str]] = {}
    for row in rows:
        key = dataclasses.replace(row, module=_NUMBER.sub("0", row.module))
        groups.setdefault(key, []).append(row.module)
    for row, modules in groups.items():
        path = "kernel with a gradient" if row.needs_gradient else row.path
        file = row.file and f"{os.path.basename(row.file)}:{row.line}"
        saves = _duration(row.saving * len(modules)) if row.saving else ""
        lists = [_pattern(modules), file], row.fused, row.ends_at
        yield _Entry(
            (str(len(modules)), row.norm, "x".join(map(str, row.shape)), row.dtype, path, saves),
            (*(", ".join(filter(None, words)) for words in lists), row.reason),
        )


def _duration(microseconds: float) -> str:
    return f"{microseconds:.0f} us" if microseconds < 1000 else f"{microseconds / 1000:.1f} ms"


def _pattern(modules: Sequence[str]) -> str:
    """Returns the paths as one, with a star for each number in which they differ."""
    columns = zip(*map(_NUMBER.split, modules), strict=True)
    return "".join(parts[0] if len({*parts}) == 1 else "*" for parts in columns)
