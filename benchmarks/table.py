"""The rows that a run can measure, their targets, and the tables in Markdown."""

import operator
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.gateways import GATEWAYS
from benchmarks.runner import Samples

_ALL = list(GATEWAYS)
_SIDES = ["rollfit", "direct"]
_RECORDING = [name for name, gateway in GATEWAYS.items() if gateway.recording_peer]

# row -> work -> contenders. These are the manual's.
PAGE_ROWS = {
    "whole-20k": {"whole 20k": _SIDES},
    "whole-64k": {"whole 64k": _SIDES},
    "whole-stream": {"whole stream": _SIDES},
    "whole-no-middleware": {"whole, no middleware": _SIDES},
    "8k": {"8k": _ALL},
    "64k": {"64k": _ALL},
    "stream": {"stream": [name for name in _ALL if GATEWAYS[name].streams]},
    "throughput": {"1000 agents": _ALL},
    "latency": {"256 agents": _ALL},
    "memory": {"long run": ["rollfit"]},
}
# The others show whether a change has made some kind of call dear.
ROWS = PAGE_ROWS | {
    "opened": {"8k": ["rollfit", "opened"], "1000 agents": ["router", "opened"]},
    "apis": {"64k": ["rollfit", "responses", "messages"]},
    "truncated": {"8k": ["rollfit", "window 4k"], "64k": ["rollfit", "window 32k"]},
    "prompt-scale": {"8k": ["rollfit"], "80k": ["rollfit"]},
    "store-scale": {"8k": ["1,000 records", "10,000 records"]},
    "disk": {"disk": ["rollfit"]},
}


class Figure(NamedTuple):
    work: str
    key: str
    title: str
    unit: str


CPU_8K = Figure("8k", "cpu_ms", "CPU per turn, 8k prompts", "ms")
CPU_64K = Figure("64k", "cpu_ms", "CPU per turn, 64k prompts", "ms")
CHUNK = Figure("stream", "chunk_us", "CPU per streamed chunk", "µs")
RATE = Figure("1000 agents", "calls_per_s", "1,000 agents: throughput", "calls/s")
MEMORY = Figure("1000 agents", "peak_mb", "1,000 agents: peak memory", "MB")
P50 = Figure("256 agents", "p50_ms", "256 agents: added latency, p50", "ms")
P99 = Figure("256 agents", "p99_ms", "256 agents: added latency, p99", "ms")
COMPARED = [CPU_8K, CPU_64K, CHUNK, RATE, MEMORY, P50, P99]

_ERRORS = Figure("1000 agents", "errors", "1,000 agents: errors", "")
_GROWTH = Figure("long run", "growth_percent", "", "%")
_CPU_80K = Figure("80k", "cpu_ms", "", "ms")
_STORE, _JSONL = (Figure("disk", key, "", "kB") for key in ("store_kb", "jsonl_kb"))


class Goal(NamedTuple):
    """`ours`, divided by the best of `peers` where there are any, against a bound."""

    title: str
    figure: Figure
    relation: str
    bound: float
    peers: list[str]
    ours: str = "rollfit"
    base: Figure | None = None  # what the peers are measured by, if not `figure`


_RELATIONS = {"≤": operator.le, "<": operator.lt, "≥": operator.ge}
_SELF, _FEW = ["rollfit"], ["1,000 records"]


def _whole_path(title: str, work: str, bound: float) -> Goal:
    return Goal(title, Figure(work, "cpu_ms", "", "ms"), "≤", bound, ["direct"])


GOALS = [
    _whole_path("The whole path's CPU per turn, to 20k / no gateway", "whole 20k", 0.5),
    _whole_path("The same, to 64k", "whole 64k", 0.3),
    _whole_path("The same, streamed, to 20k", "whole stream", 0.7),
    _whole_path("The same, to 20k, with no middleware", "whole, no middleware", 0.75),
    Goal("The gateway's CPU per turn, at 8k / best recording peer", CPU_8K, "≤", 0.35, _RECORDING),
    Goal("The same, at 64k", CPU_64K, "≤", 0.2, _RECORDING),
    Goal("1,000 agents: errors", _ERRORS, "≤", 0, []),
    Goal("1,000 agents: throughput / vllm-router", RATE, "≥", 0.45, ["router"]),
    Goal("1,000 agents: peak memory", MEMORY, "≤", 500, []),
    Goal("500,000 calls: change in memory over the last third", _GROWTH, "≤", 2, []),
    # Those of the rows that are not the manual's
    Goal("1,000 agents, opened: throughput / vllm-router", RATE, "≥", 0.45, ["router"], "opened"),
    Goal("1,000 agents, opened: peak memory", MEMORY, "≤", 500, [], "opened"),
    Goal("CPU at 8k: opened rollouts / others", CPU_8K, "≤", 1.15, _SELF, "opened"),
    Goal("CPU at 64k: Responses / chat", CPU_64K, "≤", 1.3, _SELF, "responses"),
    Goal("CPU at 64k: Messages / chat", CPU_64K, "≤", 1.3, _SELF, "messages"),
    Goal("CPU at 8k: cut to a 4k window / whole", CPU_8K, "≤", 2, _SELF, "window 4k"),
    Goal("CPU at 64k: cut to a 32k window / whole", CPU_64K, "≤", 2, _SELF, "window 32k"),
    Goal("CPU at 80k / at 8k", _CPU_80K, "≤", 12, _SELF, base=CPU_8K),
    Goal("CPU at 8k: 10,000 records stored / 1,000", CPU_8K, "≤", 1.5, _FEW, "10,000 records"),
    Goal("A 40-turn rollout: store / JSONL", _STORE, "≤", 1 / 20, _SELF, base=_JSONL),
]


def plan(rows: list[str], gateways: list[str]) -> dict[str, list[str]]:
    """Each work with its contenders. Rows that need the same measurement share it."""
    works: dict[str, list[str]] = {}
    for row in rows:
        for work, contenders in ROWS[row].items():
            for contender in contenders:
                chosen = (contender if contender in GATEWAYS else "rollfit") in gateways
                if chosen and contender not in works.setdefault(work, []):
                    works[work].append(contender)
    return works


def _values(samples: Samples, work: str, contender: str, key: str) -> list[float]:
    return [sample[key] for sample in samples.get(work, {}).get(contender, []) if key in sample]


def value(samples: Samples, figure: Figure, contender: str) -> float | None:
    """The median of the repeats; errors are summed, since a median could hide them."""
    values = _values(samples, figure.work, contender, figure.key)
    return (sum if figure.key == "errors" else statistics.median)(values) if values else None


def number(amount: float) -> str:
    return f"{amount:,.0f}" if amount >= 100 else f"{amount:.3g}"


def shown(samples: Samples, figure: Figure, contender: str) -> str:
    """The figure as text: a bound, where calls were abandoned."""
    amount = value(samples, figure, contender)
    if amount is None:
        return "-"
    if any(_values(samples, figure.work, contender, "abandoned")):
        return f"{'≤' if figure is RATE else '≥'} {number(amount)}"
    return number(amount)


def _cell(samples: Samples, figure: Figure, contender: str) -> str:
    text = shown(samples, figure, contender)
    errors = sum(_values(samples, figure.work, contender, "errors"))
    return f"{text} ({errors:,} errors)" if errors else text


def markdown(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _comparison(samples: Samples) -> Iterator[str]:
    figures = [figure for figure in COMPARED if GATEWAYS.keys() & samples.get(figure.work, {})]
    names = [name for name in GATEWAYS if any(name in samples[figure.work] for figure in figures)]
    rows = [
        [f"{figure.title} ({figure.unit})", *(_cell(samples, figure, name) for name in names)]
        for figure in figures
    ]
    if names:
        yield markdown(["The gateway alone", *(GATEWAYS[name].label for name in names)], rows)
    if any(cell[0] in "≤≥" for row in rows for cell in row):
        yield "≤ and ≥: calls were still open at the deadline, and count as answered then."


def _verdict(samples: Samples, goal: Goal) -> list[str] | None:
    ours = value(samples, goal.figure, goal.ours)
    measured = (value(samples, goal.base or goal.figure, peer) for peer in goal.peers)
    bases = [amount for amount in measured if amount is not None]
    if ours is None or (goal.peers and not bases):
        return None
    result, text, ratio = ours, number(ours), ""
    if bases:
        best = max(bases) if goal.relation == "≥" else min(bases)
        result = ours / best if best else float("inf")
        text, ratio = f"{text} / {number(best)}", f"{result:.3g}"
    cells = [goal.title, f"{text} {goal.figure.unit}".strip(), ratio]
    failed = any(
        any(_values(samples, goal.figure.work, goal.ours, key)) for key in ("errors", "abandoned")
    )
    met = _RELATIONS[goal.relation](result, goal.bound) and not failed
    target = f"{goal.relation} {goal.bound:.3g}"
    verdict = "met" if met else "**missed**"
    return [*cells, target, verdict]


def tables(samples: Samples) -> str:
    """rollfit against each target that the samples can decide, then all gateways side by side."""
    parts = []
    if verdicts := [row for goal in GOALS if (row := _verdict(samples, goal))]:
        parts.append(markdown(["Work", "Measured", "Ratio", "Target", "Result"], verdicts))
    return "\n\n".join([*parts, *_comparison(samples)])
