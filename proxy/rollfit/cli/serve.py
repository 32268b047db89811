"""`rollfit serve`: its flags are the fields of Settings."""

import logging
from collections.abc import Iterator
from typing import Any

import click

from rollfit.cli import flags
from rollfit.settings import Settings

_EPILOG = (
    "Every flag is also an environment variable: --max-model-len is ROLLFIT_MAX_MODEL_LEN. "
    "Give keys that way, since a command line is visible to other processes."
)
# By the last word of a field's name. Any other field shows its type.
_METAVARS = {
    "upstream": "URL",
    "endpoint": "URL",
    "host": "HOST",
    "tokenizer": "ID_OR_PATH",
    "template": "FILE",
    "store": "FILE",
    "kwargs": "JSON",
    "sampling": "JSON",
    "key": "KEY",
    "timeout": "SECONDS",
}


def _settings_flags() -> Iterator[click.Parameter]:
    for name, field in Settings.model_fields.items():
        last_word = name.rpartition("_")[2]
        yield flags.for_field(
            name,
            field.annotation,
            field.default,
            field.description or "",
            metavar=_METAVARS.get(last_word),
            parse_numbers=False,  # Settings reads a flag's text as it reads a variable's
        )


@click.command(cls=flags.Command, params=list(_settings_flags()), epilog=_EPILOG)
def serve(**fields: Any) -> None:
    settings = Settings.load(**flags.given(fields))
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("rollfit").setLevel(logging.INFO)
    from rollfit.server import process  # after the flags, so that a wrong one fails at once

    process.serve(settings)
