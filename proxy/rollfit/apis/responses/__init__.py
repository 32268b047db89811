"""OpenAI's Responses API, served as a chat."""

from collections.abc import Collection

from rollfit.apis.base import Translation
from rollfit.apis.chat import openai_error
from rollfit.apis.responses.reply import in_own_terms, plain_response
from rollfit.apis.responses.request import to_chat
from rollfit.apis.responses.stream import ResponseStream
from rollfit.apis.translation.reply import PlainWriter
from rollfit.core.errors import HttpError
from rollfit.core.request import Form
from rollfit.core.wire import Json


class Responses:
    name = "responses"
    route = "responses"
    form: Form = "chat"
    history_field: str | None = "input"
    relays_bytes = False
    id_headers: tuple[str, ...] = ("x-request-id",)

    def read(self, document: Json, engine_fields: Collection[str]) -> Translation:
        return to_chat(document, engine_fields)

    def plain(self, document: Json) -> PlainWriter:
        return PlainWriter(lambda reply: plain_response(reply, document))

    def stream(self, document: Json) -> ResponseStream:
        return ResponseStream(document)

    def error(self, error: HttpError) -> bytes:
        return openai_error(in_own_terms(error))


RESPONSES = Responses()
