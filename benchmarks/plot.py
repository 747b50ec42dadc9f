"""Draws the ratios in the tables of docs/speed.md as SVG: anyattn's speed over the fastest peer's, losses included.

Each `##` section that has a column called "Ratio" becomes a group, and a row's first cell is its label. A ratio is the
step's if a column whose name starts with "Step" is to its left, and otherwise the forward's. An empty cell has no bar.
"""

from __future__ import annotations

import argparse
import itertools
import math
import re
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

Row = tuple[str, dict[str, float]]  # a label, and the ratio of each pass

DOCS = Path(__file__).parents[1] / "docs"
LEFT_OUT = ("Other cards", "The Triton kernels alone")  # these are not the kernels that a user of this card gets
COLOURS, INK, FAINT = {"forward": "#0072b2", "step": "#d55e00"}, "#222222", "#dddddd"
LABEL, PANEL, MARGIN, TOP, LINE, BAR, LONGEST = 170, 230, 34, 76, 20, 8, 28


def groups(text: str) -> dict[str, list[Row]]:
    found: dict[str, list[Row]] = {}
    for title, body in re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", text + "\n", re.MULTILINE):
        for table in re.findall(r"(?:^\|.*\n)+", body, re.MULTILINE) if title not in LEFT_OUT else ():
            names, _, *lines = (
                [cell.strip(" *").replace("`", "") for cell in line.strip()[1:-1].split("|")]
                for line in table.splitlines()
            )
            columns = {
                "step" if any(name.startswith("Step") for name in names[:n]) else "forward": n
                for n in range(len(names))
                if names[n] == "Ratio"
            }
            for cells in lines if columns else ():
                if len(cells) != len(names) or not all(
                    re.fullmatch(r"(\d+\.?\d*)?", cells[n]) for n in columns.values()
                ):
                    raise ValueError(f"{cells[0]!r} under {title!r} must have a number or nothing under each Ratio")
                if ratios := {name: float(cells[n]) for name, n in columns.items() if cells[n]}:
                    found.setdefault(title, []).append((cells[0], ratios))
    return found


def draw(found: dict[str, list[Row]], card: str) -> Element:
    """Two columns of groups. Each bar starts at 1, on a logarithmic scale."""
    ends = [0, *itertools.accumulate(len(rows) + 1 for rows in found.values())]
    cut = min(range(len(ends)), key=lambda n: (max(ends[n], ends[-1] - ends[n]), -n))
    width, bottom = 2 * (LABEL + PANEL + MARGIN), TOP + LINE * max(ends[cut], ends[-1] - ends[cut])
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {bottom + 10}", width=str(width))
    svg.set("font-family", "sans-serif")

    def add(tag: str, text: str | None = None, **attributes: object) -> None:
        values = {name.replace("_", "-"): f"{v:.1f}" if type(v) is float else str(v) for name, v in attributes.items()}
        SubElement(svg, tag, values).text = text

    def label(text: str, x: float, y: float, size: int = 11, anchor: str = "start", **style: object) -> None:
        add("text", text, x=x, y=y, font_size=size, text_anchor=anchor, fill=INK, **style)

    add("rect", width="100%", height="100%", fill="white")
    label(f"anyattn's speed over the fastest other library's, on an {card}", 12, 22, 14, font_weight="bold")
    for x, colour, name in zip((12, 84), COLOURS.values(), ("Forward", "Forward and backward")):
        add("rect", x=x, y=34, width=11, height=11, fill=colour)
        label(name, x + 15, 44)
    label("A bar to the left of 1 is a loss. The scale is logarithmic.", 240, 44)
    powers = [math.log2(ratio) for rows in found.values() for _, ratios in rows for ratio in ratios.values()]
    low, high = min(-1, min(powers) - 0.5), max(1, *powers)  # the figure of a loss needs room too
    unit = PANEL / (high - low)
    for left, titles in ((0, list(found)[:cut]), (width // 2, list(found)[cut:])):
        one, y = left + LABEL - low * unit, TOP
        for power in range(math.ceil(low), math.floor(high) + 1) if titles else ():
            add("path", d=f"M{one + power * unit:.1f} {TOP - 4}V{bottom}", stroke=FAINT if power else INK)
            label(f"{2**power:g}x", one + power * unit, TOP - 8, 10, "middle")
        for title in titles:
            label(title, left + 12, y + 14, 12, font_weight="bold")
            y += LINE
            for name, ratios in found[title]:
                label(name if len(name) <= LONGEST else name[: LONGEST - 1] + "…", left + 12, y + 13)
                for n, (kind, ratio) in enumerate(ratios.items()):
                    end, top = one + math.log2(ratio) * unit, y + LINE / 2 + BAR * (n - len(ratios) / 2)
                    length = max(abs(end - one), 1.0)
                    add("rect", x=min(one, end), y=top, width=length, height=BAR - 1, fill=COLOURS[kind])
                    if ratio < 1:
                        label(f"{ratio:.2f}", end - 3, top + BAR - 1, 9, "end", font_weight="bold")
                    else:
                        label(f"{ratio:.2f}", end + 3, top + BAR - 1, 9)
                y += LINE
    return svg


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", nargs="?", type=Path, default=DOCS / "speed.md", help="(docs/speed.md)")
    parser.add_argument("--output", type=Path, default=DOCS / "speed.svg", metavar="FILE", help="(docs/speed.svg)")
    arguments = parser.parse_args(argv)
    try:
        text = arguments.page.read_text(encoding="utf-8")
        found, card = groups(text), re.search(r"GPU figures are from an\s+(\w+)", text)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not found or not card:
        parser.error(
            f'{arguments.page} needs a table with a column "Ratio", and the words "GPU figures are from an CARD"'
        )
    svg = draw(found, card[1])
    indent(svg, "")
    arguments.output.write_bytes(tostring(svg) + b"\n")
    print("\n".join(f"{title}: {len(rows)} rows" for title, rows in found.items()))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
