"""What the gateway needs from a wire shape."""

from typing import Literal, Protocol

from rollfit.core.errors import HttpError
from rollfit.core.wire import Json


class StreamWriter(Protocol):
    """Turns one upstream stream into the bytes for the client. Any method may return b""."""

    def chunk(self, data: bytes) -> bytes:
        """`data` is one upstream chunk as valid JSON."""

    def usage(self, data: bytes) -> bytes:
        """The chunk with `usage` and no choices, which the gateway always asks for."""

    def done(self) -> bytes:
        """The stream ended well, and its record is committed."""

    def error(self, error: HttpError) -> bytes:
        """The stream broke after it had begun. Nothing follows."""


class Api(Protocol):
    """A pure translation. A placeholder passes through it like any upstream reply."""

    name: str
    endpoint: Literal["chat", "completions"]

    def to_upstream(self, request: Json) -> Json:
        """The body for `endpoint`, leaving `request` as it is. Raises HttpError (400)."""

    def reply(self, data: bytes, request: Json) -> bytes:
        """The client's reply, from upstream's plain one."""

    def stream(self, request: Json) -> StreamWriter: ...

    def error(self, error: HttpError) -> bytes:
        """The body of an error reply."""
