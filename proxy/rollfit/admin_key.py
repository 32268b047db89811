"""The key for /rollfit/, when the user has not chosen one.

A gateway makes a key for its port, and keeps it in the user's state folder. A client reads that
file only for that port of this machine, so a mistyped URL is never sent the key.
"""

import functools
import re
import secrets
import socket
from pathlib import Path
from urllib.parse import urlsplit

from rollfit import environment, private

_KEY = re.compile(rb"[0-9a-f]{64}")


def file(port: int) -> Path:
    """Raises OSError if the user has no home."""
    state = Path(environment.variable("XDG_STATE_HOME") or "")
    if not state.is_absolute():
        try:
            state = Path.home() / ".local/state"
        except RuntimeError:
            raise FileNotFoundError("this user has no home folder") from None
    return state / "rollfit" / f"{port}.key"


def make(port: int) -> str:
    """The key of the gateway on this port, the same at every start. Raises OSError."""
    path = file(port)
    if path.exists():
        private.restrict(path)
        if key := _read(path):
            return key
    private.make_folder(path.parent)
    # Machines that share a home may get here at once. Each appends a key, and all take the first.
    with open(path, "a", opener=private.opener) as out:
        out.write(f"{secrets.token_hex(32)}\n")
    if key := _read(path):
        return key
    raise OSError(f"{path} did not keep what was written to it")


def find(url: str) -> str | None:
    """The key that this user's gateway at `url` has made, if there is one."""
    parts = urlsplit(url)
    try:
        key = _read(file(parts.port or {"http": 80, "https": 443}[parts.scheme]))
        return key if key and _is_this_machine(parts.hostname or "") else None
    except (OSError, UnicodeError):  # no such file, or no such host
        return None


def _read(path: Path) -> str | None:
    found = _KEY.search(path.read_bytes())
    return found[0].decode() if found else None


@functools.lru_cache(maxsize=256)
def _is_this_machine(host: str) -> bool:
    """Only an address of this machine can be bound. Raises OSError if the name is unknown."""
    is_own = False
    for family, kind, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.bind(address)
        except OSError:
            if address[0] != "::1":  # which `localhost` names even where IPv6 is off
                return False
        else:
            is_own = True
    return is_own
