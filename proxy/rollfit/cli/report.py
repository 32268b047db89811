"""`rollfit report`: where a run's tokens went, and which rollouts are at fault."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import click

from rollfit.cli import flags
from rollfit.cli.files import output, store_flag
from rollfit.core.record import Call, Mode
from rollfit.report import page, terminal
from rollfit.report.summary import summarise
from rollfit.store.reader import Reader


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
    summary = summarise(_calls(stores), mode)
    if html:
        with output(html, stores, "--html") as file:
            file.write(page.render(summary).encode())
    print(terminal.render(summary))


def _calls(stores: Iterable[Path]) -> Iterator[Call]:
    for store in stores:
        with Reader(store) as reader:
            for _, call in reader.calls(ids=False):
                if not call.discarded:  # its ids may be those of a later episode
                    yield call
