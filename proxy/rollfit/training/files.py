"""Fetch the files that calls name, such as images, from where their rollout was read.

Rollouts and rows hold only that place: a gateway's URL, or a store's path. So they stay small, and
neither a file nor a key is pickled with them. Any process can fetch the files. It asks a gateway as
its own latest client of that gateway does, and without one, as a new `Client` would.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from rollfit.core.errors import ConfigError, StoreError
from rollfit.training.errors import GatewayError

if TYPE_CHECKING:
    from rollfit.training.client.connection import Connection

_latest: dict[str, "Connection"] = {}  # by the gateway's URL
# Copies of those, since rows outlive a client that is closed. No two processes share a socket.
_own: dict[tuple[int, str], "Connection"] = {}  # by the process and the URL


def fetch_as(connection: "Connection", url: str) -> None:
    """From now on, ask this gateway for files with that connection's key and its limits."""
    if _latest.get(url) is not connection:
        _latest[url] = connection
        _own.pop((os.getpid(), url), None)


def fetch(place: str | None, names: Iterable[str]) -> Iterator[bytes]:
    """Each file's bytes, one at a time. `place` is a rollout's `files_at`."""
    if place is None:
        raise ConfigError(
            "This rollout does not say where its files are. Read it with a Client, or set its "
            "files_at to its gateway's URL or its store's path."
        )
    if place.startswith(("http://", "https://")):
        return (_from_gateway(place, name) for name in names)
    return _from_store(place, names)


def _from_gateway(url: str, name: str) -> bytes:
    data = _connection_to(url).request("GET", f"{url}/rollfit/files/{name}", bytes)
    if hashlib.sha256(data).hexdigest() != name:
        raise GatewayError(f"{url} sent other bytes than those of the file {name}.")
    return data


def _connection_to(url: str) -> "Connection":
    from rollfit.training.client.connection import Connection  # its package imports this module

    key = (os.getpid(), url)
    connection = _own.get(key)
    if connection is None:
        latest = _latest.get(url)
        _own[key] = connection = latest.copy() if latest else Connection()
    return connection


def _from_store(path: str, names: Iterable[str]) -> Iterator[bytes]:
    from rollfit.store.reader import Reader  # a trainer that has a client never loads the store

    with Reader(path) as reader:
        for name in names:
            data = reader.file(name)
            if data is None:
                raise StoreError(f"The store {path} no longer has the file {name}.")
            yield data
