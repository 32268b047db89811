"""`rollfit report`: a run's rewards, where its tokens went, and which rollouts are at fault."""

import sys
from pathlib import Path

import click

from rollfit.cli import flags
from rollfit.cli.files import allow_any_character, output, run_flag, store_flag
from rollfit.core.record import Mode
from rollfit.review.reading.stores import Stores
from rollfit.review.report.output import read_report


@click.command(cls=flags.Command)
@store_flag
@run_flag
@click.option("--html", type=Path, metavar="OUT", help="also write a self-contained page")
@click.option(
    "--mode",
    type=click.Choice(["train", "val", "judge"]),
    default="train",
    help="which calls (default: train)",
)
def report(stores: list[Path], run: str | None, html: Path | None, mode: Mode) -> None:
    with Stores(stores) as opened:
        result = read_report(opened, mode, opened.run_named(run))
    if html:
        with output(html, stores, "--html") as file:
            file.write(result.as_page().encode())
    allow_any_character()
    print(result.as_text())
    for problem in result.problems:
        print(f"rollfit report: {problem}", file=sys.stderr)
