"""The CPU time and the peak memory of `rollfit export`, on two stores of different sizes.

scripts/python -m benchmarks.export [--rollouts 1000 10000]
"""

import argparse
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from msgspec import json

from rollfit.core.record import Call, Choice, Rollout
from rollfit.store import lifecycle, schema
from rollfit.store.tables import NewCall
from tests.support.filling import Filler

TURNS, PAGE, REPLY = 4, 200, 50  # the last two in tokens
EXPORTS = [(None, "jsonl")]
EXPORTS += [(each, kind) for each in ("tokens", "messages") for kind in ("jsonl", "parquet")]
_MEASURED = """import atexit, time, rollfit.cli
atexit.register(lambda: print(time.process_time(), open("/proc/self/status").read()))
rollfit.cli.main()"""


def write(store: Path, rollouts: int) -> None:
    """All in one step, and opened with no model, so that the whole step is searched for one."""
    with closing(sqlite3.connect(store, isolation_level=None)) as db:
        schema.prepare(db, store)
        tables = Filler(db)
        db.execute("BEGIN")
        for number in range(rollouts):
            ids: list[int] = []
            messages = []
            for turn in range(TURNS):
                ids += range(number + turn, number + turn + PAGE)
                messages.append({"role": "user", "content": f"Page {number}. " * (PAGE // 4)})
                reply = Choice(token_ids=[turn] * REPLY, text="Next. " * (REPLY // 2))
                name = f"r{number}"
                call = Call(id=f"{name}-{turn}", rollout_id=name, model="policy", choices=[reply])
                tables.insert(NewCall(call, json.encode(ids), json.encode({"messages": messages})))
                ids += reply.token_ids or ()
                messages.append({"role": "assistant", "content": reply.text or ""})
            lifecycle.finish(tables, Rollout(rollout_id=f"r{number}", step=0, reward=1.0))
        db.execute("COMMIT")


def measure(store: Path, format: str | None, kind: str) -> str:
    command = [sys.executable, "-c", _MEASURED, "export", "--store", str(store)]
    command += ["--out", str(store.with_suffix(f".{kind}"))]
    command += ["--format", format] if format else []
    seconds, status = subprocess.check_output(command, text=True).split(maxsplit=1)
    megabytes = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return f"{megabytes:4.0f} MB {float(seconds):5.1f} s of CPU"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, nargs="+", default=[1_000, 10_000])
    for rollouts in parser.parse_args().rollouts:
        with tempfile.TemporaryDirectory() as scratch:
            write(store := Path(scratch, "s.db"), rollouts)
            for format, kind in EXPORTS:
                name = f"{format or 'records'}.{kind}"
                print(
                    f"{rollouts:>7} rollouts {name:<17}{measure(store, format, kind)}", flush=True
                )


if __name__ == "__main__":
    main()
