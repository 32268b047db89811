"""How long `rollfit show` and each page of `rollfit view` take on a large store, and their memory.

scripts/python -m benchmarks.viewer [--steps 80 --rollouts 128 --turns 20] [--tasks 100000]
    [--store FILE]
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from benchmarks import page, process, table, viewer_store
from benchmarks.runner import log
from benchmarks.viewer_store import LONG, PLANTED, Shape
from tests.support import servers

_ROLLFIT = [sys.executable, "-m", "rollfit"]
_STILL_READING = 'id="reading"'
_SEARCH = f"/search?q={quote(PLANTED.lower())}"
# getrusage() would count this process's own peak into its child's.
_MEASURED = """import atexit, re, sys, rollfit.cli
status = lambda: open("/proc/self/status").read()
atexit.register(lambda: print(re.search(r"VmHWM:\\s+(\\d+)", status())[1], file=sys.stderr))
rollfit.cli.main()"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float  # of the process so far, with the tokenizer once that is loaded. 0: not known
    is_whole: bool = True  # False if the page said that it was still reading


def _pages(shape: Shape) -> dict[str, str]:
    step = shape.steps // 2
    return {
        "Steps, with the charts": "/",
        "A step": f"/step?step={step}",
        "A step, filtered and sorted": f"/step?step={step}&reason=judge&by=rollout&sort=tokens",
        "A rollout": f"/rollout?id=r{step}-4",
        f"{shape.long_turns} turns: the last page": f"/rollout?id={LONG}&page={shape.long_turns}",
        f"{shape.long_turns} turns: the last, whole": f"/rollout?id={LONG}&turn={shape.long_turns}",
        "Two rollouts side by side": f"/compare?step={step}&left=r{step}-3&right=r{step}-4",
        "A search, with its first hits": _SEARCH,
        "Tasks": "/tasks",
        "Unfinished rollouts": "/unfinished",
        "Calls with no rollout": "/calls",
    }


def _commands(shape: Shape) -> dict[str, list[str]]:
    return {
        "`show`, a step's list": [],
        "`show`, a rollout": [f"r{shape.steps // 2}-4"],
        f"`show`, {shape.long_turns} turns": [LONG],
        "`show --grep`, to the end": ["--grep", PLANTED],
    }


def _viewer(store: Path) -> servers.Server:
    port = servers.free_port()
    command = [*_ROLLFIT, "view", "--store", store, "--port", port]
    return servers.Server(command, port, ready="/favicon.ico")


def _get(viewer: servers.Server, path: str) -> Cost:
    cpu, started = process.cpu_seconds(viewer), time.perf_counter()
    html = servers.fetch(viewer.url + path)
    seconds = time.perf_counter() - started
    assert path != _SEARCH or 'class="hit"' in html
    cpu = process.cpu_seconds(viewer) - cpu
    return Cost(seconds, cpu, process.peak_rss_megabytes(viewer), _STILL_READING not in html)


def _until_whole(viewer: servers.Server, path: str, pause: float = 0.5) -> Cost:
    """Asks again after each `pause`, as the page does."""
    cpu, started = process.cpu_seconds(viewer), time.perf_counter()
    while not _get(viewer, path).is_whole:
        time.sleep(pause)
    seconds = time.perf_counter() - started
    return Cost(seconds, process.cpu_seconds(viewer) - cpu, process.peak_rss_megabytes(viewer))


def _first_hit(store: Path) -> Cost:
    """Until `show --grep` has printed a line."""
    command = [*_ROLLFIT, "show", "--store", str(store), "--grep", PLANTED]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        assert child.stdout and b"reward" in child.stdout.readline()
        seconds = time.perf_counter() - started
        child.kill()
        _, _, usage = os.wait4(child.pid, 0)
    return Cost(seconds, usage.ru_utime + usage.ru_stime, 0)


def _show(store: Path, arguments: list[str]) -> Cost:
    command = [sys.executable, "-c", _MEASURED, "show", "--store", store, *arguments]
    before, started = os.times(), time.perf_counter()
    ended = subprocess.run(command, capture_output=True, text=True, check=True)
    seconds, after = time.perf_counter() - started, os.times()
    assert "No tokenizer" not in ended.stdout
    cpu = sum(after[2:4]) - sum(before[2:4])
    return Cost(seconds, cpu, int(ended.stderr.split()[-1]) * 1024 / 1e6)


def _median(costs: list[Cost]) -> Cost:
    seconds, cpu, peaks, wholes = zip(*costs, strict=True)
    return Cost(statistics.median(seconds), statistics.median(cpu), max(peaks), all(wholes))


def measure(store: Path, shape: Shape, repeats: int = 3) -> Iterator[tuple[str, str, Cost]]:
    """Cold is a new viewer's first page. Warm is once it has read every step."""
    pages = _pages(shape)
    for name, path in pages.items():
        log(name)
        with _viewer(store) as viewer:
            yield name, "cold", _get(viewer, path)
    log("Waiting until a search has ended.")
    with _viewer(store) as viewer:
        yield "A search, to the end", "cold", _until_whole(viewer, _SEARCH)
    log("Waiting until the viewer has read every step.")
    started = time.perf_counter()
    with _viewer(store) as viewer:
        _until_whole(viewer, "/", pause=1)
        seconds = time.perf_counter() - started
        reading = Cost(seconds, process.cpu_seconds(viewer), process.peak_rss_megabytes(viewer))
        for name, path in pages.items():
            _until_whole(viewer, path)
            yield name, "warm", _median([_get(viewer, path) for _ in range(repeats)])
    yield "From the viewer's start until the charts are whole", "cold", reading
    for name, arguments in _commands(shape).items():
        log(name)
        yield name, "cold", _median([_show(store, arguments) for _ in range(repeats)])
    first_hits = [_first_hit(store) for _ in range(repeats)]
    yield "`show --grep`, to its first hit", "cold", _median(first_hits)


def measure_tasks(store: Path, tasks: int) -> Iterator[tuple[str, str, Cost]]:
    """On the store that `write_tasks` has written."""
    log(f"{tasks:,} tasks")
    with _viewer(store) as viewer:
        yield f"{tasks:,} tasks", "cold", _get(viewer, "/tasks")
        whole = _until_whole(viewer, "/tasks", pause=1)
        yield f"{tasks:,} tasks", "warm", _get(viewer, "/tasks?show=never&sort=last&page=2")
        yield f"{tasks:,} tasks, until all are listed", "cold", whole


def results(costs: list[tuple[str, str, Cost]]) -> str:
    rows: dict[str, dict[str, Cost]] = {}
    for name, state, cost in costs:
        rows.setdefault(name, {})[state] = cost

    def cell(cost: Cost | None) -> str:
        if cost is None:
            return ""
        note = "" if cost.is_whole else ", still reading"
        return f"{cost.seconds:.2f} ({cost.cpu_seconds:.2f}){note}"

    def peak(by_state: dict[str, Cost]) -> str:
        most = max(cost.peak_mb for cost in by_state.values())
        return f"{most:.0f}" if most else ""

    cells = [[name, cell(it["cold"]), cell(it.get("warm")), peak(it)] for name, it in rows.items()]
    return table.markdown(["", "Cold, s (CPU s)", "Warm, s (CPU s)", "Peak, MB"], cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in [("steps", 80), ("rollouts", 128), ("turns", 20), ("long-turns", 400)]:
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--tasks", type=int, default=100_000, help="in a second store")
    parser.add_argument("--store", type=Path, help="keep the store here, and use it if it exists")
    given = parser.parse_args()
    shape = Shape(given.steps, given.rollouts, given.turns, given.long_turns)
    if min(*shape, given.tasks) < 1 or shape.rollouts < 5:
        parser.error("every size must be at least 1, and --rollouts at least 5")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated"))  # so that servers are stopped
    # Not in /tmp, which is often memory.
    with tempfile.TemporaryDirectory(dir=servers.environment("dev").parent) as scratch:
        store = given.store or Path(scratch, "viewer.db")
        if not store.exists():
            log("Writing the store.")
            log(f"It has {viewer_store.write(store, shape):,} calls.")
        size = store.stat().st_size / 1e6
        many_tasks = store.with_name(f"{store.stem}-{given.tasks}-tasks.db")
        if not many_tasks.exists():
            viewer_store.write_tasks(many_tasks, given.tasks)
        costs = [*measure(store, shape), *measure_tasks(many_tasks, given.tasks)]
    print(f"{shape}, {size:,.0f} MB, on {page.hardware()}.\n\n{results(costs)}")


if __name__ == "__main__":
    main()
