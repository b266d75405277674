"""Draws docs/speed.svg from the table of whole models in docs/performance.md."""

import math
import pathlib

DOCS = pathlib.Path(__file__).parent.parent / "docs"

_LINE, _LIMIT = "#0072b2", "#c9d1d9"
_LEFT, _TOP, _TENTH, _ROW = 130, 52, 72, 20  # In pixels.


def read_table() -> dict[str, tuple[float, float]]:
    """Each model's speedups with the line, and with no norms."""
    table = (DOCS / "performance.md").read_text().split("\n| model |")[1].split("\n\n")[0]
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in table.splitlines()[2:]]
    return {name: (float(line), float(limit)) for name, _, line, limit, *_ in rows}


def draw() -> str:
    table = read_table()
    tenths = math.ceil(10 * (max(map(max, table.values())) - 1))
    width, bottom = _LEFT + tenths * _TENTH + 40, _TOP + len(table) * _ROW
    parts = [f'<rect width="{width}" height="{bottom + 24}" fill="white"/>']
    parts += [_text(8, 18, "Whole models on an H100: speedup over XLA")]
    parts += [_bar(8, 34, 16, 8, _LINE), _text(30, 38, "with jax_norm.accelerate")]
    parts += [_bar(200, 34, 16, 16, _LIMIT), _text(222, 38, "with the norms deleted")]
    for i in range(tenths + 1):
        x, colour = _LEFT + i * _TENTH, "#eee" if i else "#222"
        parts += [f'<path d="M{x} {_TOP - 4}V{bottom}" stroke="{colour}"/>']
        parts += [_text(x, bottom + 14, f"{1 + i / 10:.1f}x", "middle")]
    for i, (name, speedups) in enumerate(table.items()):
        y = _TOP + i * _ROW + 8
        line, limit = (10 * _TENTH * (speedup - 1) for speedup in speedups)
        parts += [_text(_LEFT - 14, y + 4, name, "end")]
        parts += [_bar(_LEFT, y, limit, 16, _LIMIT), _bar(_LEFT, y, line, 8, _LINE)]
        parts += [_text(_LEFT + max(line, 0) + 4, y + 4, f"{speedups[0]:.2f}")]
    style = 'font-family="sans-serif" font-size="11" fill="#222"'
    size = f'width="{width}" height="{bottom + 24}"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>', *parts, "</svg>\n"]
    )


def _text(x: float, y: int, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{text}</text>'


def _bar(x: int, y: int, length: float, height: int, colour: str) -> str:
    return f'<path d="M{x} {y}h{length:.1f}" stroke="{colour}" stroke-width="{height}"/>'


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(draw())
