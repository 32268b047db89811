"""Which run an eval plays in: that of the same eval if it was interrupted, and else a new one.

An eval that came to its end is not taken up again, unless its run is named. New weights under an
old name, or a prompt in a file of the agent's, change nothing that rollfit can see. So its rollouts
could be given out as those of a model or an agent that never played them.

What a run has played is in its store. Only its name is kept here, in a file that is removed once
the eval has ended.
"""

import fcntl
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from rollfit import private
from rollfit.core.errors import ConfigError
from rollfit.evaluation.setup import digest_of


class Run(NamedTuple):
    name: str
    note: Path  # the file that has the name of this eval's unfinished run

    def end(self) -> None:
        """From now on, the same eval starts a new run."""
        if self.note.exists() and self.note.read_text() == self.name:
            self.note.unlink()


@contextmanager
def held_run(folder: Path, identity: object, named: str | None) -> Iterator[Run]:
    """`identity` is equal for evals that are the same. `named` is the run that the user chose."""
    note = folder / f".unfinished-eval-{digest_of(identity)}"
    with ExitStack() as stack:
        try:
            private.make_folder(folder)
            name = named or _noted_run(note)
            stack.enter_context(_locked(folder / f".playing-{digest_of(name)}", name))
        except OSError as error:
            raise ConfigError(
                f"Cannot write in {folder} ({error.strerror}). Give --store-dir a folder on a "
                "local disk."
            ) from None
        yield Run(name, note)


def _noted_run(note: Path) -> str:
    if note.exists() and (run := note.read_text()):
        return run
    run = f"eval-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    note.write_text(run)
    return run


@contextmanager
def _locked(path: Path, run: str) -> Iterator[None]:
    """A second eval would take the first one's open rollouts for leftovers, and discard them."""
    with open(path, "w", opener=private.opener) as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # an agent's children do not get it
        except (BlockingIOError, PermissionError):
            raise ConfigError(
                f"Another `rollfit eval` is playing run {run!r}. Wait for it, or give this one "
                "another name with --run."
            ) from None
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
