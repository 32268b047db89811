"""`rollfit report`: a run's rewards, where its tokens went, and which rollouts are at fault."""

import sys
from collections.abc import Iterator
from io import TextIOWrapper
from pathlib import Path

import click

from rollfit.cli import flags
from rollfit.cli.files import output, store_flag
from rollfit.core.record import Call, Mode
from rollfit.report import page, terminal
from rollfit.report.scratch import once_each
from rollfit.report.summary import summarise
from rollfit.review.steps import read_all
from rollfit.review.stores import Stores


@click.command(cls=flags.Command)
@store_flag
@click.option("--html", type=Path, metavar="OUT", help="also write a self-contained page")
@click.option(
    "--mode",
    type=click.Choice(["train", "val", "judge"]),
    default="train",
    help="which calls (default: train)",
)
def report(stores: list[Path], html: Path | None, mode: Mode) -> None:
    with Stores(stores) as opened:
        calls = _calls(opened)
        summary = summarise(once_each(calls) if len(stores) > 1 else calls, mode)
        steps, failures = read_all(opened)
        losses = [*opened.losses(), *failures]
    if html:
        with output(html, stores, "--html") as file:
            file.write(page.render(summary, steps, losses).encode())
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    print(terminal.render(summary, steps))
    for loss in losses:
        print(f"rollfit report: {loss}", file=sys.stderr)


def _calls(stores: Stores) -> Iterator[Call]:
    for browser in stores.browsers:
        for _, call in browser.calls(ids=False):
            if not call.discarded:  # its ids may be those of a later episode
                yield call
