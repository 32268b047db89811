"""OpenAI's Responses API, served as chat completions."""

from typing import Literal

from rollfit.apis.chat import openai_error
from rollfit.apis.responses.reply import in_own_terms, response
from rollfit.apis.responses.request import to_chat
from rollfit.apis.responses.stream import ResponseStream
from rollfit.apis.translation.turn import Turn
from rollfit.core.errors import HttpError
from rollfit.core.wire import Json, dumps


class Responses:
    name = "responses"
    endpoint: Literal["chat", "completions"] = "chat"

    def to_upstream(self, request: Json) -> Json:
        return to_chat(request)

    def reply(self, data: bytes, request: Json) -> bytes:
        return dumps(response(Turn.of(data), request))

    def stream(self, request: Json) -> ResponseStream:
        return ResponseStream(request)

    def error(self, error: HttpError) -> bytes:
        return openai_error(in_own_terms(error))


RESPONSES = Responses()
