"""The flags by which `show` and `view` are given a tokenizer."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

_tokenizer = click.option(
    "--tokenizer", metavar="NAME", help="a hub id or a folder (default: the one the store names)"
)
_trust = click.option(
    "--trust-remote-code", is_flag=True, help="run the code in the repository of --tokenizer"
)


def tokenizer_flags(command: F) -> F:
    return _tokenizer(_trust(command))
