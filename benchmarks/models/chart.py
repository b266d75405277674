"""Draws docs/speed.svg from the tables of whole models in docs/performance.md."""

import argparse
import math
import pathlib

DOCS = pathlib.Path(__file__).parents[2] / "docs"

_COLOUR = "#0072b2"
_LEFT, _TOP, _TENTH, _ROW = 130, 34, 72, 20  # In pixels.


def read_table() -> dict[str, float]:
    """Returns each model's speedup."""
    tables = (DOCS / "performance.md").read_text().split("\n| model |")[1:]
    lines = (line for table in tables for line in table.split("\n\n")[0].splitlines()[2:])
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in lines]
    return {name: float(speedup) for name, _, speedup, *_ in rows}


def draw() -> str:
    table = read_table()
    tenths = math.ceil(10 * (max(table.values()) - 1))
    width, bottom = _LEFT + tenths * _TENTH + 40, _TOP + len(table) * _ROW
    parts = [f'<rect width="{width}" height="{bottom + 24}" fill="white"/>']
    parts += [_text(8, 18, "Whole models on an H200: speedup over XLA with jax_norm.accelerate")]
    for i in range(tenths + 1):
        x, colour = _LEFT + i * _TENTH, "#eee" if i else "#222"
        parts += [f'<path d="M{x} {_TOP - 4}V{bottom}" stroke="{colour}"/>']
        parts += [_text(x, bottom + 14, f"{1 + i / 10:.1f}x", "middle")]
    for i, (name, speedup) in enumerate(table.items()):
        y, length = _TOP + i * _ROW + 8, 10 * _TENTH * (speedup - 1)
        parts += [_text(_LEFT - 14, y + 4, name, "end")]
        parts += [f'<path d="M{_LEFT} {y}h{length:.1f}" stroke="{_COLOUR}" stroke-width="12"/>']
        parts += [_text(_LEFT + max(length, 0) + 4, y + 4, f"{speedup:.2f}")]
    style = 'font-family="sans-serif" font-size="11" fill="#222"'
    size = f'width="{width}" height="{bottom + 24}"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>', *parts, "</svg>\n"]
    )


def _text(x: float, y: int, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{text}</text>'


def main(_: argparse.Namespace) -> None:
    (DOCS / "speed.svg").write_text(draw())
