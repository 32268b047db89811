"""`rollfit report`: where a run's tokens went, and which rollouts are at fault."""

import argparse
from collections.abc import Iterable, Iterator
from pathlib import Path

from rollfit.cli.files import add_store_flag, named_stores, output
from rollfit.core.record import Call
from rollfit.report import page, terminal
from rollfit.report.summary import summarise
from rollfit.store.reader import Reader


def configure(parser: argparse.ArgumentParser) -> None:
    add_store_flag(parser)
    add = parser.add_argument
    add("--html", type=Path, metavar="OUT", help="also write a self-contained page")
    add("--mode", choices=["train", "val"], default="train", help="which calls (default: train)")


def run(args: argparse.Namespace) -> int:
    stores = named_stores(args)
    summary = summarise(_calls(stores), args.mode)
    if args.html:
        with output(args.html, stores, "--html") as file:
            file.write(page.render(summary).encode())
    print(terminal.render(summary))
    return 0


def _calls(stores: Iterable[Path]) -> Iterator[Call]:
    for store in stores:
        with Reader(store) as reader:
            for _, call in reader.calls(ids=False):
                yield call
