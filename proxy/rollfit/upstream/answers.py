"""What comes back from a replica: a response, or an error that says whose fault it was."""

import os
import ssl
from collections.abc import AsyncIterator, Mapping
from typing import NamedTuple

import httpx

from rollfit.core.errors import RollfitError
from rollfit.core.wire import dumps
from rollfit.upstream.transport import Body, OutOfFilesError

TRANSPORT_ERRORS = (httpx.RequestError, OSError)


class Answer(NamedTuple):
    """A response that has been read whole."""

    url: str
    status: int
    retry_after: str | None
    data: bytes


class UpstreamError(RollfitError):
    """A request got no whole answer from the model's server."""


class UnreachableError(UpstreamError):
    """No connection was made, so the server never saw the request."""


class ConnectionLostError(UpstreamError):
    """The connection broke before any answer.

    The server may have been closing it as idle, or may have died of the request.
    """


class SentLateError(ConnectionLostError):
    """A new connection broke, after rollfit had been too busy to write to it for a while."""


class InterceptedError(UpstreamError):
    """Something in front of the server, such as a proxy, answered in its place."""

    def __init__(self, message: str, answer: Answer) -> None:
        super().__init__(message)
        self.answer = answer


class Response:
    """A response whose status has arrived, and whose body is still to be read."""

    def __init__(self, url: str, response: httpx.Response) -> None:
        self.url = url
        self.status = response.status_code
        self._response = response

    async def pieces(self) -> AsyncIterator[bytes]:
        """The body as it arrives, decompressed if need be."""
        try:
            async for piece in self._response.aiter_bytes():
                yield piece
        except TRANSPORT_ERRORS as error:
            message = f"{self.url} broke off its reply ({_kind(error)}). See its log."
            raise UpstreamError(message) from None

    async def linger(self, seconds: float) -> None:
        """Let the next piece grow for so long."""
        if isinstance(self._response.stream, Body):
            await self._response.stream.linger(seconds)

    async def read(self) -> Answer:
        data = b"".join([piece async for piece in self.pieces()])
        if self.status == 200:
            return Answer(self.url, self.status, None, data)
        headers = self._response.headers
        answer = Answer(self.url, self.status, headers.get("retry-after"), data)
        if self._response.is_redirect:
            raise _redirected(answer, headers.get("location", ""))
        if self.status == 400 and data.lstrip().startswith(b"<"):
            raise _refused_by_a_proxy(answer)
        return answer


def _redirected(answer: Answer, location: str) -> InterceptedError:
    """To follow a redirect would take the key and the prompt to a place that nobody chose."""
    place = location.partition("?")[0][:200]  # a query may hold a key
    message = (
        f"{answer.url} answered {answer.status}, a redirect to {place!r}, which rollfit does not "
        "follow. Give --upstream the address at which the server itself answers."
    )
    return InterceptedError(message, answer)


def _refused_by_a_proxy(answer: Answer) -> InterceptedError:
    """No model's server refuses with a web page, so this 400 is not the agent's fault."""
    message = (
        f"{answer.url} answered 400 with an HTML page, as a proxy does. Check the "
        "scheme and the port of --upstream, and see the log of what is in front of the server."
    )
    return InterceptedError(message, answer)


def no_answer(url: str, error: BaseException, *, was_sent_late: bool) -> UpstreamError:
    """What it means that the transport raised `error` before any status arrived."""
    if isinstance(error, OutOfFilesError):
        return UpstreamError(
            f"rollfit has no file descriptor left for a connection to {url}. Each call "
            "takes two: raise the hard limit of `ulimit -n`, or lower --max-in-flight."
        )
    if isinstance(error, httpx.LocalProtocolError):
        return UpstreamError(
            "A header for upstream holds a line break or another control character. "
            "Check --upstream-key."
        )
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
        return UnreachableError(
            f"No reply from {url} ({_kind(error)}). Check that the server runs, and "
            "check --upstream."
        )
    if was_sent_late:
        return SentLateError(
            f"{url} closed a new connection while rollfit was too busy to write to it. "
            "Give rollfit more CPU, or lower --max-in-flight."
        )
    return ConnectionLostError(
        f"No reply from {url}, which closed the connection ({_kind(error)}). See its log."
    )


def _kind(error: BaseException) -> str:
    """Such as "Connection refused". A library's own message may quote headers, and so keys."""
    cause = error.__cause__ or error
    if isinstance(cause, OSError) and not isinstance(cause, ssl.SSLError):
        number = cause.errno or 0
        if number > 0:
            return os.strerror(number)
    return type(cause).__name__


# The keys that go upstream with a request must not come back in an error.

_KEY_HEADERS = ("authorization", "x-api-key")
_SHORTEST_KEY = 6  # below this it is a stand-in such as EMPTY, and may well be a word


def key_headers(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: headers[name] for name in _KEY_HEADERS if name in headers}


def without_keys(data: bytes, headers: Mapping[str, str]) -> bytes:
    """Some servers quote the key that they refuse."""
    for value in key_headers(headers).values():
        key = value.rpartition(" ")[2]
        if len(key) >= _SHORTEST_KEY:
            as_in_json = dumps(key)[1:-1]
            data = data.replace(key.encode("latin-1"), b"[key]")
            data = data.replace(as_in_json, b"[key]")
    return data
