"""A turn, as the Responses API's events."""

import itertools
from typing import Any

from rollfit.apis.responses import reply
from rollfit.apis.translation.turn import Passage, ToolCall, TurnStream
from rollfit.core import sse
from rollfit.core.errors import HttpError
from rollfit.core.wire import Json, dumps

_EVENTS = {"text": "response.output_text", "reasoning": "response.reasoning_text"}


class ResponseStream(TurnStream):
    keep_alive = b": keep-alive\n\n"

    def __init__(self, request: Json) -> None:
        super().__init__()
        self._request = request
        self._numbers = itertools.count()
        self._logprobs_sent = 0

    def _event(self, kind: str, **fields: Any) -> bytes:
        body = {"type": kind, "sequence_number": next(self._numbers), **fields}
        return sse.event(dumps(body), kind)

    def _place(self, index: int, passage: Passage) -> Json:
        item_id = reply.item_id(self.turn, index, passage)
        return {"item_id": item_id, "output_index": index, "content_index": 0}

    def begin(self) -> bytes:
        shell = reply.shell(self.turn, self._request)
        created = self._event("response.created", response=shell)
        return created + self._event("response.in_progress", response=shell)

    def open(self, index: int, passage: Passage) -> bytes:
        item = reply.passage_item(self.turn, index, passage, {})
        (part,) = item["content"]
        item |= {"status": "in_progress", "content": []}
        item.pop("encrypted_content", None)
        added = self._event("response.output_item.added", output_index=index, item=item)
        place = self._place(index, passage)
        return added + self._event("response.content_part.added", **place, part=part)

    def grow(self, index: int, addition: Passage) -> bytes:
        fields = {**self._place(index, addition), "delta": addition.text}
        if addition.kind == "text":
            unsent = self.turn.logprobs[self._logprobs_sent :]
            self._logprobs_sent += len(unsent)
            fields["logprobs"] = reply.logprobs(unsent, self._request)
        return self._event(f"{_EVENTS[addition.kind]}.delta", **fields)

    def close(self, index: int, passage: Passage) -> bytes:
        item = reply.passage_item(self.turn, index, passage, self._request)
        (part,) = item["content"]
        place = self._place(index, passage)
        whole = {key: part[key] for key in ("text", "logprobs") if key in part}
        return (
            self._event(f"{_EVENTS[passage.kind]}.done", **place, **whole)
            + self._event("response.content_part.done", **place, part=part)
            + self._event("response.output_item.done", output_index=index, item=item)
        )

    def call(self, index: int, call: ToolCall) -> bytes:
        item = reply.call_item(self.turn, index, call)
        empty = {**item, "status": "in_progress", "arguments": ""}
        place = {"item_id": item["id"], "output_index": index}
        whole = {"name": call.name, "arguments": call.arguments}
        return (
            self._event("response.output_item.added", output_index=index, item=empty)
            + self._event("response.function_call_arguments.delta", **place, delta=call.arguments)
            + self._event("response.function_call_arguments.done", **place, **whole)
            + self._event("response.output_item.done", output_index=index, item=item)
        )

    def end(self) -> bytes:
        response = reply.response(self.turn, self._request)
        return self._event(f"response.{response['status']}", response=response)

    def error(self, error: HttpError) -> bytes:
        error = reply.in_own_terms(error)
        fields = {"code": error.code, "message": error.message, "param": error.param}
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failed = reply.shell(self.turn, self._request)
        failed |= {"status": "failed", "error": {"code": code, "message": error.message}}
        # The event's type has the fields flat, but the SDK raises only on a nested `error`.
        return (
            self.begin_once()
            + self._event("error", **fields, error=fields)
            + self._event("response.failed", response=failed)
        )
