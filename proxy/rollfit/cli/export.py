"""`rollfit export`: a store's records, or the policy's replies as data for fine-tuning."""

import math
import os
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import BinaryIO

import click

from rollfit.cli import flags
from rollfit.cli.files import output, run_flag, step_flag, store_flag
from rollfit.core import wire
from rollfit.core.errors import ConfigError
from rollfit.review.reading.stores import Stores


@click.command(cls=flags.Command)
@store_flag
@click.option(
    "--format",
    type=click.Choice(["messages", "tokens"]),
    help="the policy's replies, for fine-tuning (default: the records)",
)
@run_flag
@step_flag
@click.option("--min-reward", type=float, metavar="F", help="only rollouts with at least this")
@click.option(
    "--out", type=Path, metavar="FILE", help="X.parquet gets Parquet (default: standard output)"
)
def export(
    stores: list[Path],
    format: str | None,
    run: str | None,
    step: int | None,
    min_reward: float | None,
    out: Path | None,
) -> None:
    from rollfit.review.export.lines import Export  # here, so that --help does without numpy

    if min_reward is not None and math.isnan(min_reward):
        raise click.UsageError("--min-reward must be a number.")
    write = _writer(out, format)
    with Stores(stores) as opened:
        exported = Export(opened, format, run, step, min_reward)
        if out:
            with output(out, stores) as file:
                write(file, exported.lines())
        else:
            _print(exported.lines())
        for remark in exported.remarks():
            print(f"rollfit export: {remark}", file=sys.stderr)


def _writer(
    out: Path | None, format: str | None
) -> Callable[[BinaryIO, Iterable[wire.Json]], None]:
    if out is None or out.suffix.lower() != ".parquet":
        return _write_json_lines
    if format is None:
        raise click.UsageError("Parquet needs --format messages or --format tokens.")
    try:
        from rollfit.review.export.parquet import write_parquet
    except ImportError:
        raise ConfigError(
            "Parquet needs pyarrow 19 or later. Install rollfit[parquet], or give --out a .jsonl."
        ) from None
    return partial(write_parquet, format=format)


def _write_json_lines(file: BinaryIO, lines: Iterable[wire.Json]) -> None:
    for line in lines:
        file.write(wire.dumps(line, valid_unicode=True) + b"\n")
    file.flush()


def _print(lines: Iterable[wire.Json]) -> None:
    try:
        _write_json_lines(sys.stdout.buffer, lines)
    except BrokenPipeError:
        raise
    except OSError as error:
        # Python flushes standard output once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise ConfigError(
            f"Cannot write standard output ({error.strerror}), so the export is incomplete. Give "
            "--out a writable file."
        ) from None
