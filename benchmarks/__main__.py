"""Measure rollfit and its peers in one run, and hold rollfit to its targets."""

import argparse
import dataclasses
import gc
import json
import resource
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import model, page, table, upstream
from benchmarks.gateways import GATEWAYS
from benchmarks.runner import WORKS, Runner, log
from benchmarks.works import Turns
from tests.support.servers import ROOT, environment


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    for flag, names in [("--rows", list(table.ROWS)), ("--gateways", list(GATEWAYS))]:
        summary = f"of {', '.join(names)}"
        parser.add_argument(flag, nargs="+", choices=names, metavar="NAME", help=summary)
    parser.set_defaults(rows=list(table.PAGE_ROWS), gateways=list(GATEWAYS))
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="default: 3")
    parser.add_argument(
        "--seconds", type=float, default=Turns.seconds, help="for each CPU figure (default: 2)"
    )
    parser.add_argument("--write", action="store_true", help="update docs/measurements.md")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save every sample")
    parser.add_argument("--profile", type=Path, metavar="DIR", help="save py-spy's stacks")
    options = parser.parse_args()
    whole = set(options.rows) == set(table.PAGE_ROWS) and set(options.gateways) == set(GATEWAYS)
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if options.write and (not whole or options.repeats < 3 or options.profile):
        parser.error("--write needs the default rows and gateways, 3 repeats or more, no --profile")
    if options.write and options.seconds != Turns.seconds:
        parser.error("--write needs the default --seconds, which the page states")
    options.plan = table.plan(options.rows, options.gateways)
    if not options.plan:
        parser.error("none of these gateways takes part in these rows")
    return options


def main() -> None:
    options, started = _options(), time.monotonic()
    # Stop the servers on SIGTERM too. A thousand agents need more files than the usual soft limit.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated"))
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 16_384), most))
    for name in options.gateways:
        environment(GATEWAYS[name].pins)
    works = {
        name: dataclasses.replace(work, seconds=options.seconds)
        if isinstance(work, Turns)
        else work
        for name, work in WORKS.items()
    }
    # Beside the environments, not in /tmp, which is often memory and would make commits free.
    with tempfile.TemporaryDirectory(dir=environment("dev").parent) as scratch:
        built = model.build(Path(scratch, "model"))
        gc.freeze()  # a full collection of transformers' objects would show as a gateway's latency
        with upstream.server(built) as server:
            runner = Runner(built, server, Path(scratch), options.profile)
            samples = runner.run(options.plan, options.repeats, works)
    log(f"Took {time.monotonic() - started:.0f} s.\n")
    print(f"Median of {options.repeats} on {page.hardware()}.\n\n{table.tables(samples)}")
    if options.json:
        options.json.write_text(json.dumps(samples, indent=1))
    if options.write:
        page.write(ROOT / "docs/measurements.md", samples, options.repeats)


if __name__ == "__main__":
    main()
