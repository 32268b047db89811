"""rollfit's memory over many calls, of rollouts that it has never seen.

scripts/python -m benchmarks.memory [--calls 100000]
"""

import argparse
import itertools
import tempfile
from pathlib import Path

from benchmarks import model, process, upstream
from benchmarks.gateways import Rollfit, UnfairRunError
from benchmarks.load import Load
from benchmarks.rollouts import rollouts

TURNS, AGENTS, READINGS = 4, 64, 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    per_reading = parser.parse_args().calls // READINGS // TURNS
    with tempfile.TemporaryDirectory() as scratch:
        built = model.build(Path(scratch, "model"))
        endless = rollouts(built, "r", first_prompt=0, turns=TURNS)
        with upstream.server(built) as server:
            gateway, calls = Rollfit(server.url, Path(scratch)), 0
            with gateway.server:
                for _ in range(READINGS):
                    load = Load(AGENTS, deadline=1800)
                    result = load.run(gateway.target, itertools.islice(endless, per_reading))
                    if result.errors or result.abandoned:
                        raise UnfairRunError(f"calls failed: {dict(result.errors)}")
                    calls += result.calls
                    megabytes = process.rss_megabytes(gateway.server)
                    print(f"{calls:>7} calls {megabytes:5.0f} MB", flush=True)


if __name__ == "__main__":
    main()
