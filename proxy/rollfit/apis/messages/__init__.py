"""Anthropic's Messages API, served as chat completions."""

from typing import Literal

from rollfit.apis.messages.reply import error_body, message
from rollfit.apis.messages.request import to_chat
from rollfit.apis.messages.stream import MessageStream
from rollfit.apis.translation.turn import Turn
from rollfit.core.errors import HttpError
from rollfit.core.wire import Json, dumps


class Messages:
    name = "messages"
    endpoint: Literal["chat", "completions"] = "chat"

    def to_upstream(self, request: Json) -> Json:
        return to_chat(request)

    def reply(self, data: bytes, request: Json) -> bytes:
        return dumps(message(Turn.of(data)))

    def stream(self, request: Json) -> MessageStream:
        return MessageStream()

    def error(self, error: HttpError) -> bytes:
        return dumps(error_body(error))


MESSAGES = Messages()
