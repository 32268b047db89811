"""`rollfit view`: the stores as web pages, on loopback."""

from pathlib import Path

import click

from rollfit.cli import flags
from rollfit.cli.files import store_flag
from rollfit.review.reading.detokenizing import Detokenizers
from rollfit.review.reading.stores import Stores
from rollfit.review.viewer.app import serve


@click.command(cls=flags.Command)
@store_flag
@flags.tokenizer_flags
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8077,
    metavar="N",
    help="on 127.0.0.1; 0 takes a free one (default: 8077)",
)
def view(stores: list[Path], tokenizer: str | None, trust_remote_code: bool, port: int) -> None:
    # Addresses name a store by its place, which so does not depend on the order of the flags.
    with Stores(sorted(stores)) as opened:
        serve(opened, Detokenizers(tokenizer, trust_remote_code), port)
