"""The files that calls name, such as images. Each is kept once, under the SHA-256 of its bytes.

That digest is also its checksum. `file_users` says which episodes need a file, each by the `seq`
of its first call, and a trigger in schema.py removes a file with the last of them. A lost file
leaves no marker, since the records that name it say that it is missing.
"""

import hashlib
import sqlite3
from collections.abc import Iterable, Mapping

from rollfit.store.damage import DamageError

INSERT_FILE = "INSERT INTO files VALUES (?, ?, ?)"
INSERT_USER = "INSERT OR IGNORE INTO file_users VALUES (?, ?)"


def add(
    db: sqlite3.Connection, user: int, named: Iterable[str], given: Mapping[str, bytes]
) -> None:
    """Keep the `given` files that the store lacks, and note that `user` needs those and `named`."""
    for name in given:
        if not has(db, name):
            data = given[name]  # only now, since it may have to be decoded
            db.execute(INSERT_FILE, (bytes.fromhex(name), len(data), data))
    db.executemany(INSERT_USER, [(user, bytes.fromhex(name)) for name in {*named, *given}])


def has(db: sqlite3.Connection, name: str) -> bool:
    query = "SELECT 1 FROM files WHERE digest = ?"
    return db.execute(query, (bytes.fromhex(name),)).fetchone() is not None


def read(db: sqlite3.Connection, name: str) -> bytes | None:
    """None if the store lacks it. Raises DamageError if it is garbled."""
    digest = bytes.fromhex(name)
    row = db.execute("SELECT data FROM files WHERE digest = ?", (digest,)).fetchone()
    if row is None:
        return None
    data: bytes = row[0]
    if not is_whole(digest, data):
        raise DamageError("a file does not match its SHA-256")
    return data


def is_whole(digest: bytes, data: object) -> bool:
    return isinstance(data, bytes) and hashlib.sha256(data).digest() == digest
