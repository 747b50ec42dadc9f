"""Draws what `anyattn bench --json` measured as SVG: anyattn, its peers and the card's ceiling, in TFLOP/s."""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from anyattn._bench.peers import is_ours
from anyattn._cli.tables import Row, number

PANELS = (("forward_tflops", "Forward"), ("step_tflops", "Forward and backward"))
NAMES = {
    "fa4": "FlashAttention 4",
    "ffpa": "FFPA",
    "cudnn": "cuDNN",
    "flash": "torch flash",
    "efficient": "torch efficient",
    "flex": "FlexAttention",
}
OURS, INK, FAINT = ("#d55e00", "#e69f00", "#f0c566"), "#222222", "#dddddd"
THEIRS = ("#0072b2", "#56b4e9", "#009e73", "#cc79a7", "#777777", "#b5b5b5", "#332288", "#999933")
LEFT, PANEL, GAP, TOP, BAR = 140, 340, 45, 88, 11


def timed_rows(reports: list[Row]) -> dict[str, dict[str, Row]]:
    """workload -> contender -> cell. A later report's workload replaces an earlier one's."""
    rows = {
        row["name"]: {cell["contender"]: cell for cell in row["results"] if "step_tflops" in cell}
        for report in reports
        for row in report["workloads"]
    }
    return {name: cells for name, cells in rows.items() if cells}


def draw(rows: dict[str, dict[str, Row]], device: str, ceiling: float) -> Element:
    contenders = list(dict.fromkeys(name for cells in rows.values() for name in cells))
    ours, theirs = ([name for name in contenders if is_ours(name) is side] for side in (True, False))
    colours = {**dict(zip(ours, OURS * len(ours))), **dict(zip(theirs, THEIRS * len(theirs)))}
    width, bottom = LEFT + 2 * (PANEL + GAP), TOP + BAR * sum(len(cells) + 1 for cells in rows.values())
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {bottom + 40}", width=str(width))
    svg.set("font-family", "sans-serif")

    def add(tag: str, text: str | None = None, **attributes: object) -> None:
        values = {name.replace("_", "-"): f"{v:.1f}" if type(v) is float else str(v) for name, v in attributes.items()}
        SubElement(svg, tag, values).text = text

    def label(text: str, x: float, y: float, size: int = 11, anchor: str = "start", **style: object) -> None:
        add("text", text, x=x, y=y, font_size=size, text_anchor=anchor, fill=INK, **style)

    add("rect", width="100%", height="100%", fill="white")
    label(f"Attention on {device}: TFLOP/s over the visible scores", 12, 22, 14, font_weight="bold")
    x = 12
    for name, colour in colours.items():
        add("rect", x=x, y=35, width=BAR, height=BAR, fill=colour)
        label(NAMES.get(name, name), x + 15, 45)
        x += 32 + 6 * len(NAMES.get(name, name))
    most = max(ceiling, *(cell[key] for cells in rows.values() for cell in cells.values() for key, _ in PANELS))
    power = 10 ** math.floor(math.log10(most))
    tick = power if most / power > 4 else power / 2
    for index, (key, title) in enumerate(PANELS):
        left, scale = LEFT + index * (PANEL + GAP), PANEL / most
        label(title, left, TOP - 14, 12, font_weight="bold")
        for n in range(int(most / tick) + 1):
            add("path", d=f"M{left + n * tick * scale:.1f} {TOP - 6}V{bottom}", stroke=FAINT)
            label(f"{n * tick:g}", left + n * tick * scale, bottom + 14, 10, "middle")
        add("path", d=f"M{left + ceiling * scale:.1f} {TOP - 10}V{bottom}", stroke=INK, stroke_dasharray="4 3")
        label(f"matrix product: {number(ceiling)}", left + ceiling * scale, TOP - 14, 10, "end")
        y = TOP
        for workload, cells in rows.items():
            if index == 0:
                label(workload, LEFT - 8, y + BAR * len(cells) / 2 + 3, anchor="end")
            for name, cell in cells.items():
                add("rect", x=left, y=y, width=cell[key] * scale, height=BAR - 1, fill=colours[name])
                label(number(cell[key]), left + cell[key] * scale + 3, y + BAR - 2, 9)
                y += BAR
            y += BAR
    label("A library has no bar where it was not run or cannot run.", LEFT, bottom + 32, 10)
    return svg


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="JSON files from one kind of card")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE.svg")
    arguments = parser.parse_args(argv)
    try:
        reports = [json.loads(path.read_bytes()) for path in arguments.results]
        rows, devices = timed_rows(reports), sorted({report["device"] for report in reports})
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"the results are not those of `anyattn bench --json`: {error!r}")
    if len(devices) > 1:
        parser.error(f"the results come from different devices: {', '.join(devices)}")
    if not rows:
        parser.error("the results hold no timed training step")
    svg = draw(rows, devices[0], max(report.get("product_tflops", 0) for report in reports))
    indent(svg, "")
    arguments.output.write_bytes(tostring(svg) + b"\n")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
