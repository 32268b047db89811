"""The stores that a command reads, and the file that it writes."""

import argparse
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from rollfit.core.errors import ConfigError


def add_store_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--store",
        action="append",
        type=Path,
        metavar="FILE",
        help="repeat it for several gateways (default: $ROLLFIT_STORE, else rollfit.db)",
    )


def add_step_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--step", type=_step, metavar="N", help="only this step's rollouts")


def named_stores(args: argparse.Namespace) -> list[Path]:
    """Each store once, however often it was named."""
    named = args.store or [Path(os.environ.get("ROLLFIT_STORE") or "rollfit.db")]
    return list({store.resolve(): store for store in named}.values())


@contextmanager
def output(path: Path, stores: Sequence[Path], flag: str = "--out") -> Iterator[BinaryIO]:
    """A file that appears whole or not at all, so that no trainer reads half of it."""
    target = path.resolve()
    if any(str(target) == f"{s.resolve()}{end}" for s in stores for end in ("", "-wal", "-shm")):
        raise ConfigError(f"{flag} names the store, which it would overwrite. Name another file.")
    try:
        if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
            with path.open("wb") as file:
                yield file
            return
        draft = target.with_name(f".rollfit-{os.getpid()}.part")
        try:
            with draft.open("wb") as file:
                yield file
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        problem = f"Cannot write {path} ({error.strerror}). Give {flag} a writable file."
        raise ConfigError(problem) from None


def _step(text: str) -> int:
    try:
        if abs(step := int(text)) < 2**63:
            return step
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("must be a whole number of at most 64 bits")
