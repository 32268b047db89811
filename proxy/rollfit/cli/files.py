"""The stores that a command reads, and the file that it writes."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from io import TextIOWrapper
from pathlib import Path
from typing import BinaryIO

import click

from rollfit import environment, private
from rollfit.core.errors import ConfigError
from rollfit.store.reader import Reader
from rollfit.store.repair.pages import STORE_SUFFIXES


def _stores(_context: click.Context, _flag: click.Parameter, named: Sequence[Path]) -> list[Path]:
    """Each store once, however often it was named."""
    if not named:
        # Not click's `envvar`, which would split the path at its spaces.
        return [Path(environment.variable("ROLLFIT_STORE") or "rollfit.db")]
    by_file = {store.resolve(): store for store in named}
    return list(by_file.values())


def _step(text: str) -> int:
    with suppress(ValueError):
        step = int(text)
        if abs(step) < 2**63:
            return step
    raise click.BadParameter("must be a whole number of at most 64 bits.")


store_flag = click.option(
    "--store",
    "stores",
    type=Path,
    multiple=True,
    callback=_stores,
    metavar="FILE",
    help="repeat it for several gateways (default: $ROLLFIT_STORE, else rollfit.db)",
)
run_flag = click.option(
    "--run", metavar="NAME", help="only this run's, or with '' those that have none"
)
step_flag = click.option("--step", type=_step, metavar="N", help="only this step's rollouts")


def say_losses(command: str, reader: Reader) -> None:
    """Say what damage to the store has cost. That is known only once all has been read."""
    for line in reader.losses.lines():
        print(f"rollfit {command}: {line}", file=sys.stderr)


def allow_any_character() -> None:
    """Print an escape for a character that the terminal's encoding lacks, instead of failing."""
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@contextmanager
def output(path: Path, stores: Sequence[Path], flag: str = "--out") -> Iterator[BinaryIO]:
    """A file that appears whole or not at all, so that no trainer reads half of it.

    Like the store that it comes from, only its owner can read it.
    """
    target = path.resolve()
    for store in stores:
        if str(target) in [f"{store.resolve()}{suffix}" for suffix in STORE_SUFFIXES]:
            raise ConfigError(
                f"{flag} names the store, which it would overwrite. Name another file."
            )
    try:
        if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
            with path.open("wb") as file:
                yield file
        else:
            with _replacing(target) as file:
                yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        problem = f"Cannot write {path} ({error.strerror}). Give {flag} a writable file."
        raise ConfigError(problem) from None


@contextmanager
def _replacing(target: Path) -> Iterator[BinaryIO]:
    partial = target.with_name(f".rollfit-{os.getpid()}.part")
    try:
        with open(partial, "wb", opener=private.opener) as file:
            yield file
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
