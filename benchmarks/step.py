"""What it costs to read a real-size step, against the targets.

scripts/python -m benchmarks.step [--repeats 3]
"""

import argparse
import signal
import socket
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmarks import page, process, step_store, table
from benchmarks.gateways import UnfairRunError, run_job
from benchmarks.runner import log
from tests.support import servers

Cost = dict[str, float]

# How each is read, and the name of its step.
_REPEATED = [
    ("batch", "tenth of batch"),
    ("batch", "batch"),
    ("batch", "short"),
    ("batch", "long"),
    ("command", "tenth of batch"),
    ("samples", "tenth of samples"),
]
_ONCE = [("samples", "samples"), ("command", "batch")]  # about a minute each


@dataclass(frozen=True)
class Sizes:
    batch: int = 512  # rollouts
    samples: int = 4096
    long: int = 32  # those that are also read at ten times the turns
    turns: int = 40
    growth: int = 800  # tokens a turn


class Step(NamedTuple):
    run: str | None
    number: int | None  # None for all steps of the run
    rollouts: int
    turns: int
    growth: int


class Gateway(NamedTuple):
    server: servers.Server
    store: Path


def _steps(sizes: Sizes) -> dict[str, Step]:
    usual = (sizes.turns, sizes.growth)
    long = (10 * sizes.turns, sizes.growth)
    counts = {
        "batch": sizes.batch,
        "tenth of batch": round(sizes.batch / 10),
        "tenth of samples": round(sizes.samples / 10),
        "short": sizes.long,
    }
    counts["rest"] = sizes.samples - sum(counts.values())
    steps = {name: Step(None, at, counts[name], *usual) for at, name in enumerate(counts)}
    return steps | {
        "samples": Step(None, None, sizes.samples, *usual),
        "long": Step("long", 10, sizes.long, *long),
        "one long": Step("long", 11, 1, *long),
        "one dense": Step("long", 12, 1, 10 * sizes.turns, sizes.growth // 10),
    }


def _write(store: Path, steps: list[Step]) -> None:
    for step in steps:
        if step.number is not None:
            step_store.write(store, *step)


@contextmanager
def gateway_on(store: Path) -> Iterator[Gateway]:
    with socket.socket() as upstream:  # which refuses every connection, since reading needs none
        upstream.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{upstream.getsockname()[1]}"
        with servers.rollfit(url, store, ready="/health") as server:
            yield Gateway(server, store)


def _read(gateway: Gateway, how: str, step: Step) -> Cost:
    """In a new process. `cpu_s` is its own and the gateway's."""
    log(f"{how}: {step.rollouts} rollouts of {step.turns} turns")
    widths = {"max_prompt_tokens": step.growth, "max_response_tokens": step.turns * step.growth}
    job = {"how": how, "run": step.run, "step": step.number, "widths": widths}
    job |= {"url": gateway.server.url, "store": str(gateway.store)}
    cpu_before = process.settled_cpu_seconds(gateway.server)
    memory_before = process.rss_megabytes(gateway.server)
    cost = run_job("step_reader", job)
    if cost["rows"] != step.rollouts:
        raise UnfairRunError(f"{step.rollouts} rollouts gave {cost['rows']} rows")
    cost["cpu_s"] += process.cpu_seconds(gateway.server) - cpu_before
    cost["grew_mb"] = process.peak_rss_megabytes(gateway.server) - memory_before
    return cost


def _read_first(store: Path, step: Step) -> Cost:
    """From a new gateway, whose peak no other read has raised."""
    with gateway_on(store) as gateway:
        return _read(gateway, "batch", step)


def _medians(repeats: list[dict[str, Cost]]) -> dict[str, Cost]:
    return {
        name: {key: statistics.median(each[name][key] for each in repeats) for key in cost}
        for name, cost in repeats[0].items()
    }


def measure(folder: Path, sizes: Sizes, repeats: int) -> dict[str, Cost]:
    steps = _steps(sizes)
    store = folder / "step.db"
    log("Writing the store.")
    _write(store, list(steps.values()))
    costs = {name: _read_first(store, steps[name]) for name in ("one dense", "one long")}
    with gateway_on(store) as gateway:

        def read_each(reads: list[tuple[str, str]]) -> dict[str, Cost]:
            return {f"{how}: {name}": _read(gateway, how, steps[name]) for how, name in reads}

        costs |= _medians([read_each(_REPEATED) for _ in range(repeats)])
        return costs | read_each(_ONCE)


def _verdicts(costs: dict[str, Cost], sizes: Sizes) -> Iterator[list[str]]:
    def row(title: str, amount: float, unit: str, bound: float) -> list[str]:
        verdict = "met" if amount < bound else "**missed**"
        return [title, f"{table.number(amount)} {unit}", f"< {table.number(bound)}", verdict]

    def cpu_row(title: str, large: str, small: str) -> list[str]:
        more, less = costs[large]["cpu_s"], costs[small]["cpu_s"]
        return row(title, more / less, f"times ({more:.3g} / {less:.3g} s)", 12)

    for how, name in [("batch", "`Client.batch`"), ("command", "`rollfit batch`")]:
        cost = costs[f"{how}: batch"]
        title = f"{name}, {sizes.batch} rollouts: peak, for {cost['arrays_mb']:,.0f} MB of arrays"
        yield row(title, cost["peak_mb"], "MB", 100 + 2 * cost["arrays_mb"])
    title = f"`Client.samples`, {sizes.samples:,} rollouts: peak"
    yield row(title, costs["samples: samples"]["peak_mb"], "MB", 3000)
    yield row("Moved for a rollout", costs["batch: batch"]["moved_mb"] / sizes.batch, "MB", 0.5)
    for how, name, size in [
        ("batch", "`Client.batch`", "batch"),
        ("command", "`rollfit batch`", "batch"),
        ("samples", "`Client.samples`", "samples"),
    ]:
        title = f"{name}: CPU for ten times the rollouts"
        yield cpu_row(title, f"{how}: {size}", f"{how}: tenth of {size}")
    yield cpu_row("`Client.batch`: CPU for ten times the turns", "batch: long", "batch: short")
    for name in ("one dense", "one long"):
        yield row(_growth_title(_steps(sizes)[name]), costs[name]["grew_mb"], "MB", 100)


def _growth_title(step: Step) -> str:
    return f"The gateway's growth: {step.turns} turns, to {step.turns * step.growth:,} tokens"


def tables(costs: dict[str, Cost], sizes: Sizes) -> str:
    header = ["Figure", "Measured", "Target", "Result"]
    return table.markdown(header, list(_verdicts(costs, sizes)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="default: 3")
    repeats = parser.parse_args().repeats
    if repeats < 1:
        parser.error("--repeats must be at least 1")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated"))  # so that servers are stopped
    sizes = Sizes()
    # Not in /tmp, which is often memory.
    with tempfile.TemporaryDirectory(dir=servers.environment("dev").parent) as scratch:
        costs = measure(Path(scratch), sizes, repeats)
    print(f"On {page.hardware()}.\n\n{tables(costs, sizes)}")


if __name__ == "__main__":
    main()
