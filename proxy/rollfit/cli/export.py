"""`rollfit export`: a store as JSON lines, one for each call and one for each finished rollout."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import click
from msgspec.structs import asdict

from rollfit.cli import flags
from rollfit.cli.files import output, say_losses, step_flag, store_flag
from rollfit.core import wire
from rollfit.core.errors import ConfigError
from rollfit.store.reader import Reader


@click.command(cls=flags.Command)
@store_flag
@step_flag
@click.option("--out", type=Path, metavar="FILE", help="(default: standard output)")
def export(stores: list[Path], step: int | None, out: Path | None) -> None:
    if out:
        with output(out, stores) as file:
            lines = _write(file, stores, step)
    else:
        lines = _print(stores, step)
    if lines:
        return
    cause = "no call is recorded"
    if step is not None:
        cause = "no rollout finished in that step"
    print(f"rollfit export: nothing to write: {cause}.", file=sys.stderr)


def _print(stores: list[Path], step: int | None) -> int:
    try:
        return _write(sys.stdout.buffer, stores, step)
    except BrokenPipeError:
        raise
    except OSError as error:
        # Python flushes standard output once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise ConfigError(
            f"Cannot write standard output ({error.strerror}), so the export is incomplete. Give "
            "--out a writable file."
        ) from None


def _write(file: BinaryIO, stores: list[Path], step: int | None) -> int:
    """Returns the number of lines."""
    lines = 0
    for store in stores:
        with Reader(store) as reader:
            for line in _lines(reader, step):
                file.write(wire.dumps(line) + b"\n")
                lines += 1
            say_losses("export", reader)
    file.flush()
    return lines


def _lines(reader: Reader, step: int | None) -> Iterator[wire.Json]:
    # Rollouts first, each after its own calls, so that on a live store none names a missing call.
    written: set[str] = set()
    for cursor, rollout in reader.rollouts(step, discarded=step is None):
        for call in rollout.calls:
            yield {"type": "call", **asdict(call)}
        ids = [call.id for call in rollout.calls]
        lost = reader.losses.turns.get(cursor, 0)
        yield {"type": "rollout", **asdict(rollout), "calls": ids, "lost_calls": lost}
        written.update(ids)
    if step is None:
        for _, call in reader.calls():
            if call.id not in written:
                yield {"type": "call", **asdict(call)}
