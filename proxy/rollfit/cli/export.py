"""`rollfit export`: a store as JSON lines, one for each call and one for each finished rollout."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

from msgspec.structs import asdict

from rollfit.cli.files import add_step_flag, add_store_flag, named_stores, output
from rollfit.core import wire
from rollfit.store.reader import Reader


def configure(parser: argparse.ArgumentParser) -> None:
    add_store_flag(parser)
    add_step_flag(parser)
    parser.add_argument("--out", type=Path, metavar="FILE", help="(default: standard output)")


def run(args: argparse.Namespace) -> int:
    stores, lines = named_stores(args), 0
    with output(args.out, stores) if args.out else nullcontext(sys.stdout.buffer) as file:
        for store in stores:
            with Reader(store) as reader:
                for line in _lines(reader, args.step):
                    file.write(wire.dumps(line) + b"\n")
                    lines += 1
        file.flush()
    if not lines:
        cause = "no call is recorded" if args.step is None else "no rollout finished in that step"
        print(f"rollfit export: nothing to write: {cause}.", file=sys.stderr)
    return 0


def _lines(reader: Reader, step: int | None) -> Iterator[wire.Json]:
    # Rollouts first, each after its own calls, so that on a live store none names a missing call.
    written: set[str] = set()
    for _, rollout in reader.rollouts(step):
        yield from ({"type": "call", **asdict(call)} for call in rollout.calls)
        ids = [call.id for call in rollout.calls]
        yield {"type": "rollout", **asdict(rollout), "calls": ids}
        written.update(ids)
    if step is None:
        for _, call in reader.calls():
            if call.id not in written:
                yield {"type": "call", **asdict(call)}
