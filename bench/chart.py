"""Draws the README's chart from the `results.json` that `make bench` writes."""

import argparse
import json
import pathlib
import re
from html import escape

WIDTH, LEFT, ROW, TOP = 860, 430, 24, 34


def rows(results: pathlib.Path, wanted: str) -> list[tuple[str, float]]:
    """Each label with its speed ratio, at the machine's best level."""
    timed = json.loads(results.read_text())["levels"][0]["rows"]
    bars = ((f"{it['work']} ({it['peer']})", it["ratio"]) for it in timed if it["ratio"])
    return [it for it in bars if re.search(wanted, it[0])]


def draw(bars: list[tuple[str, float]]) -> str:
    height = TOP + ROW * len(bars) + 10
    scale = (WIDTH - LEFT - 60) / max(1, *(it[1] for it in bars))
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}"'
        ' font-family="sans-serif" font-size="13">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        f'<text x="{LEFT + scale:.0f}" y="18" text-anchor="middle">the peer\'s speed</text>',
    ]
    for at, (label, ratio) in enumerate(bars):
        y, end = TOP + ROW * at, LEFT + ratio * scale
        colour = "#2a6fdb" if ratio >= 1 else "#c8553d"
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 13}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{end - LEFT:.0f}" height="17" fill="{colour}"/>',
            f'<text x="{max(end, LEFT + scale) + 6:.0f}" y="{y + 13}">{ratio:.2f}x</text>',
        ]
    line = f'<path d="M{LEFT + scale:.0f} 24V{height - 8}" stroke="black" stroke-dasharray="4"/>'
    return "\n".join([*parts, line, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=pathlib.Path, nargs="+")
    parser.add_argument("--rows", default="", help="a regular expression for the labels to draw")
    parser.add_argument("--output", type=pathlib.Path, required=True)
    args = parser.parse_args()
    if not (bars := [it for path in args.results for it in rows(path, args.rows)]):
        parser.error("no row with a peer has such a label")
    args.output.write_text(draw(bars))


if __name__ == "__main__":
    main()
