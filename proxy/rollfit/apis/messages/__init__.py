"""Anthropic's Messages API, served as a chat."""

from collections.abc import Collection

from rollfit.apis.base import Translation
from rollfit.apis.messages.reply import MessageStream, error_body, message
from rollfit.apis.messages.request import to_chat
from rollfit.apis.translation.reply import PlainWriter
from rollfit.core.errors import HttpError
from rollfit.core.request import Form
from rollfit.core.wire import Json, dumps


class Messages:
    name = "messages"
    route = "messages"
    form: Form = "chat"
    history_field: str | None = "messages"
    relays_bytes = False
    id_headers: tuple[str, ...] = ("x-request-id", "request-id")

    def read(self, document: Json, engine_fields: Collection[str]) -> Translation:
        return to_chat(document, engine_fields)

    def plain(self, document: Json) -> PlainWriter:
        return PlainWriter(message)

    def stream(self, document: Json) -> MessageStream:
        return MessageStream()

    def error(self, error: HttpError) -> bytes:
        return dumps(error_body(error))


MESSAGES = Messages()
