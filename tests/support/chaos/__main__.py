"""scripts/python -m tests.support.chaos [--calls N] [--agents N] [--seed N] [--rounds N] ..."""

import argparse
import json
import tempfile
from pathlib import Path

from tests.support.chaos import run

DEFAULTS = {"calls": 20_000, "agents": 256, "seed": 0, "rounds": 4, "timeout": 60}

parser = argparse.ArgumentParser()
for option, default in DEFAULTS.items():
    parser.add_argument(f"--{option}", type=int, default=default)
with tempfile.TemporaryDirectory() as scratch:
    print(json.dumps(run(Path(scratch), **vars(parser.parse_args())), indent=1, sort_keys=True))
