"""What the gateway needs from an API.

A `document` is a request's JSON as the agent wrote it. An API is a pure translation: it does not
know which engine serves a call, and a placeholder passes through it like any other reply.
"""

from collections.abc import Collection
from typing import NamedTuple, Protocol

from rollfit.core.errors import HttpError
from rollfit.core.record import Note
from rollfit.core.reply import Chunk, Reply
from rollfit.core.request import Form
from rollfit.core.wire import Json


class Translation(NamedTuple):
    body: Json  # of the model request
    notes: tuple[Note, ...] = ()  # what had to be adapted or left out


class ReplyWriter(Protocol):
    """Turns one reply into the bytes for the agent. Any method may return b""."""

    def chunk(self, chunk: Chunk) -> bytes:
        """A plain reply comes as one chunk."""

    def end(self, reply: Reply) -> bytes:
        """What follows the last chunk. `reply` is their sum."""


class StreamWriter(ReplyWriter, Protocol):
    def ping(self) -> bytes:
        """A sign of life that adds nothing to the reply. It may come before the first chunk."""

    def error(self, error: HttpError) -> bytes:
        """The stream broke after it had begun. Nothing follows."""


class Api(Protocol):
    name: str  # in the record
    route: str  # under a base URL
    form: Form  # of the model request that it reads
    history_field: str | None  # of a request: the list that grows from turn to turn
    relays_bytes: bool  # its replies are upstream's own, and not made from what was decoded
    id_headers: tuple[str, ...]  # the reply headers from which its clients take the call's id

    def read(self, document: Json, engine_fields: Collection[str]) -> Translation:
        """Translate a request, and leave `document` as it is. Raises HttpError (400).

        `engine_fields`, such as `top_k`, are no part of any API, and must be passed on.
        """

    def plain(self, document: Json) -> ReplyWriter: ...

    def stream(self, document: Json) -> StreamWriter: ...

    def error(self, error: HttpError) -> bytes:
        """The body of an error reply."""
