"""Rewrite the measured part of docs/measurements.md, and its chart."""

import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

from benchmarks import table
from benchmarks.gateways import GATEWAYS
from benchmarks.runner import Samples

_START, _END = "<!-- written by scripts/bench --write -->", "<!-- end -->"
_CHARTED = [table.CPU_8K, table.CPU_64K, table.CHUNK, table.RATE]
_PANEL, _LABEL, _BAR, _LINE = 400, 120, 210, 22  # pixels
_PANEL_HEIGHT = _LINE * (len(GATEWAYS) + 2)


def hardware() -> str:
    name = re.search(r"^model name\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.M)
    cores, processor = len(os.sched_getaffinity(0)), name[1] if name else platform.machine()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{cores} cores of {processor}, {memory:.0f} GiB, Linux, Python {platform.python_version()}"
    )


def _panel(samples: Samples, figure: table.Figure) -> Iterator[str]:
    amounts = {name: table.value(samples, figure, name) for name in GATEWAYS}
    longest = max(filter(None, amounts.values()), default=1)
    better = "higher" if figure is table.RATE else "lower"
    title = f"{figure.title} ({figure.unit}, {better} is better)"
    yield f'<text x="12" y="{_LINE}" font-weight="bold">{title}</text>'
    for line, (name, amount) in enumerate(amounts.items(), 2):
        y, width = line * _LINE, (amount or 0) / longest * _BAR
        colour = "#1f6feb" if name == "rollfit" else "#afb8c1"
        shown = "not supported" if amount is None else table.shown(samples, figure, name)
        yield f'<text x="{_LABEL - 8}" y="{y}" text-anchor="end">{GATEWAYS[name].label}</text>'
        yield f'<rect x="{_LABEL}" y="{y - 12}" width="{width:.1f}" height="15" fill="{colour}"/>'
        yield f'<text x="{_LABEL + width + 6:.1f}" y="{y}">{shown}</text>'


def chart(samples: Samples) -> str:
    size = f'width="{2 * _PANEL}" height="{2 * _PANEL_HEIGHT}"'
    style = 'font-family="sans-serif" font-size="12" fill="#1f2328"'
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>']
    lines.append(f'<rect {size} fill="#fff"/>')
    for at, figure in enumerate(_CHARTED):
        place = f"translate({at % 2 * _PANEL} {at // 2 * _PANEL_HEIGHT})"
        lines += [f'<g transform="{place}">', *_panel(samples, figure), "</g>"]
    return "\n".join([*lines, "</svg>\n"])


def write(page: Path, samples: Samples, repeats: int) -> None:
    before, rest = page.read_text().split(_START)
    _, after = rest.split(_END)
    picture = page.with_suffix(".svg")
    picture.write_text(chart(samples))
    parts = [
        _START,
        f"![CPU per turn and per chunk, and throughput, of each gateway]({picture.name})",
        f"Median of {repeats} on {hardware()}.",
        table.tables(samples),
        _END,
    ]
    page.write_text(before + "\n\n".join(parts) + after)
