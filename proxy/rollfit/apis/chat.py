"""OpenAI's chat completions and completions: passed on as they are, in both directions."""

from collections.abc import Collection

from rollfit.apis.base import Translation
from rollfit.core.errors import HttpError
from rollfit.core.reply import Chunk, Reply
from rollfit.core.request import Form
from rollfit.core.wire import SSE_DONE, SSE_KEEP_ALIVE, Json, dumps, sse_event

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def openai_error(error: HttpError) -> bytes:
    fallback = "invalid_request_error" if error.status < 500 else "server_error"
    kind = _ERROR_TYPES.get(error.status, fallback)
    fields = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    return dumps({"error": fields})


class _PlainRelay:
    def chunk(self, chunk: Chunk) -> bytes:
        return chunk.data

    def end(self, reply: Reply) -> bytes:
        return b""


class _StreamRelay:
    def __init__(self, wants_usage: bool) -> None:
        self._wants_usage = wants_usage

    def chunk(self, chunk: Chunk) -> bytes:
        if chunk.is_only_usage and not self._wants_usage:
            return b""  # only the gateway asked for the usage
        return sse_event(chunk.data)

    def end(self, reply: Reply) -> bytes:
        return sse_event(SSE_DONE)

    def ping(self) -> bytes:
        return SSE_KEEP_ALIVE

    def error(self, error: HttpError) -> bytes:
        return sse_event(openai_error(error)) + sse_event(SSE_DONE)


class _Relayed:
    """An API that servers speak themselves, and that so needs no translation."""

    relays_bytes = True
    id_headers: tuple[str, ...] = ("x-request-id",)

    def __init__(self, form: Form, route: str) -> None:
        self.name: str = form
        self.route = route
        self.form = form
        self.history_field = "messages" if form == "chat" else None

    def read(self, document: Json, engine_fields: Collection[str]) -> Translation:
        return Translation(document)

    def plain(self, document: Json) -> _PlainRelay:
        return _PlainRelay()

    def stream(self, document: Json) -> _StreamRelay:
        options = document.get("stream_options")
        return _StreamRelay(isinstance(options, dict) and bool(options.get("include_usage")))

    def error(self, error: HttpError) -> bytes:
        return openai_error(error)


CHAT = _Relayed("chat", "chat/completions")
COMPLETIONS = _Relayed("completions", "completions")
