"""Keep the machine's other users out of the viewer, as the store's mode keeps them out of the file.

Linux lists the owner of every socket, so this takes no key. `ssh -L` connects as the user who has
logged in. A visitor who is not listed, as on another system, is let in.
"""

import os
from contextlib import suppress
from pathlib import Path

_TABLES = ("/proc/net/tcp", "/proc/net/tcp6")
_ROOT = 0  # who can read the store anyway, and forwards ports for containers


def is_another_user(visitors_port: int, own_port: int) -> bool:
    """Whether the visitor's end of a connection over loopback is another user's."""
    ends = (f"{visitors_port:04X}", f"{own_port:04X}")
    for table in _TABLES:
        with suppress(OSError), Path(table).open() as rows:
            for row in rows:
                _, local, remote, _, _, _, _, owner, *_ = row.split()
                if (local[-4:], remote[-4:]) == ends and int(owner) not in (os.getuid(), _ROOT):
                    return True
    return False
