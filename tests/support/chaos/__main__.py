"""scripts/python -m tests.support.chaos [--calls 20000] [--agents 500] [--seed 0] [--rounds 4]"""

import argparse
import json
import tempfile
from pathlib import Path

from tests.support.chaos import run

parser = argparse.ArgumentParser()
for option, default in {"calls": 20_000, "agents": 500, "seed": 0, "rounds": 4}.items():
    parser.add_argument(f"--{option}", type=int, default=default)
with tempfile.TemporaryDirectory() as scratch:
    print(json.dumps(run(Path(scratch), **vars(parser.parse_args())), indent=1, sort_keys=True))
