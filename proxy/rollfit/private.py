"""Files and folders that only their owner can read, as keys, records and logs must be."""

import contextlib
import os
import stat
from pathlib import Path


def opener(path: str | os.PathLike[str], flags: int) -> int:
    """For `open(path, mode, opener=private.opener)`. A file that exists is restricted too."""
    restrict(Path(path))
    return os.open(path, flags, 0o600)


def restrict(file: Path) -> None:
    """Take away what the group and others may do. A pipe or a device is left as it is."""
    # The file may be missing or another user's, and some file systems have no modes.
    with contextlib.suppress(OSError):
        mode = file.stat().st_mode
        if stat.S_ISREG(mode) and mode & 0o077:
            file.chmod(mode & 0o700)


def make_folder(path: Path) -> None:
    """With its parents. A folder that exists keeps its mode: it may be /tmp, or a team's."""
    for folder in reversed([path, *path.parents]):
        if not folder.is_dir():
            folder.mkdir(0o700, exist_ok=True)
