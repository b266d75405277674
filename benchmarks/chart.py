"""Draws docs/speed.svg from the table of single layers in docs/performance.md."""

import math
import pathlib

from benchmarks.cases import SUITE

DOCS = pathlib.Path(__file__).parent.parent / "docs"

# Each peer's colour and mark, around (0, 0). The last is drawn on top.
_MARKS = {
    "PyTorch eager": ("#8a8f98", "M-3.5-3.5l7 7m0-7l-7 7"),
    "Liger": ("#009e73", "M0-4l4 7h-8z"),
    "torch.compile": ("#e69f00", "M0-4l4 4l-4 4l-4-4z"),
    "Flax under XLA": ("#cc4778", "M-3-3h6v6h-6z"),
    "jax_norm": ("#0072b2", "M-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0"),
}
_LEFT, _TOP, _DOUBLING, _ROW = 270, 52, 130, 14  # In pixels.


def read_table() -> dict[str, dict[str, float]]:
    """Each case's microseconds with backward, by column."""
    lines = (DOCS / "performance.md").read_text().splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if "|" in line]
    columns = next(row for row in rows if row[:2] == ["case", "floor"])
    by_case = {row[0]: row for row in reversed(rows)}
    return {
        name: {
            column: float(cell.split("/")[1])
            for column, cell in zip(columns, by_case[name], strict=True)
            if "/" in cell
        }
        for name in map(str, SUITE)
    }


def draw() -> str:
    table = read_table()
    doublings = math.ceil(max(math.log2(max(t.values()) / t["floor"]) for t in table.values()))
    width, bottom = _LEFT + doublings * _DOUBLING + 20, _TOP + len(table) * _ROW
    parts = [f'<rect width="{width}" height="{bottom + 24}" fill="white"/>']
    parts += [_text(8, 18, "Forward and backward on an H100: time over the memory floor", "start")]
    for i, peer in enumerate(reversed(_MARKS)):
        parts += [_mark(peer, 14 + 115 * i, 34), _text(24 + 115 * i, 38, peer, "start")]
    for i in range(doublings + 1):
        x, colour = _LEFT + i * _DOUBLING, "#ddd" if i else "#222"
        parts += [f'<path d="M{x} {_TOP - 6}V{bottom}" stroke="{colour}"/>']
        parts += [_text(x, bottom + 14, f"{2**i}x" if i else "floor", "middle")]
    for i, (name, times) in enumerate(table.items()):
        y = _TOP + i * _ROW + 3
        parts += [f'<path d="M{_LEFT} {y}H{width - 20}" stroke="#eee"/>']
        parts += [_text(_LEFT - 10, y + 4, name, "end")]
        for peer in filter(times.__contains__, _MARKS):
            parts += [_mark(peer, _LEFT + _DOUBLING * math.log2(times[peer] / times["floor"]), y)]
    style = 'font-family="sans-serif" font-size="11" fill="#222"'
    size = f'width="{width}" height="{bottom + 24}"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>', *parts, "</svg>\n"]
    )


def _text(x: int, y: int, text: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>'


def _mark(peer: str, x: float, y: int) -> str:
    colour, path = _MARKS[peer]
    return (
        f'<path transform="translate({x:.1f} {y})" d="{path}" fill="{colour}" stroke="{colour}"/>'
    )


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(draw())
