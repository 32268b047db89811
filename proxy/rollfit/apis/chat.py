"""OpenAI's chat completions and completions: upstream's own shapes, relayed byte for byte."""

from typing import Literal

from rollfit.core import sse
from rollfit.core.errors import HttpError
from rollfit.core.wire import Json, dumps

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def openai_error(error: HttpError) -> bytes:
    fallback = "invalid_request_error" if error.status < 500 else "server_error"
    kind = _ERROR_TYPES.get(error.status, fallback)
    fields = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    return dumps({"error": fields})


class _Stream:
    def __init__(self, wants_usage: bool) -> None:
        self._wants_usage = wants_usage

    def chunk(self, data: bytes) -> bytes:
        return sse.event(data)

    def usage(self, data: bytes) -> bytes:
        return sse.event(data) if self._wants_usage else b""

    def done(self) -> bytes:
        return sse.event(sse.DONE)

    def error(self, error: HttpError) -> bytes:
        return sse.event(openai_error(error)) + self.done()


class Native:
    def __init__(self, endpoint: Literal["chat", "completions"]) -> None:
        self.name: str = endpoint
        self.endpoint = endpoint

    def to_upstream(self, request: Json) -> Json:
        return request

    def reply(self, data: bytes, request: Json) -> bytes:
        return data

    def stream(self, request: Json) -> _Stream:
        options = request.get("stream_options")
        return _Stream(isinstance(options, dict) and bool(options.get("include_usage")))

    def error(self, error: HttpError) -> bytes:
        return openai_error(error)


CHAT = Native("chat")
COMPLETIONS = Native("completions")
