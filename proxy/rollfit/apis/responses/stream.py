"""A reply, as the Responses API's events."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from rollfit.apis.responses.reply import (
    call_item,
    in_own_terms,
    item_id,
    logprobs_on_request,
    passage_item,
    response,
    shell,
    toolbox_of,
)
from rollfit.apis.responses.tools import Toolbox
from rollfit.apis.translation.reply import BlockStream
from rollfit.core.errors import HttpError
from rollfit.core.reply import Logprob, Passage, ToolCall
from rollfit.core.wire import SSE_KEEP_ALIVE, Json, dumps, sse_event

_EVENTS = {"text": "response.output_text", "reasoning": "response.reasoning_text"}
# For each call that streams: the field that grows, and its events.
_GROWING = {
    "function_call": ("arguments", "response.function_call_arguments"),
    "custom_tool_call": ("input", "response.custom_tool_call_input"),
}


class ResponseStream(BlockStream):
    keep_alive = SSE_KEEP_ALIVE

    def __init__(self, document: Json) -> None:
        super().__init__()
        self._document = document
        self._numbers = itertools.count()
        self._logprobs: list[Json] = []  # empty, unless they were asked for
        self._logprobs_sent = 0

    @cached_property
    def _toolbox(self) -> Toolbox:
        return toolbox_of(self._document)

    def _event(self, kind: str, **fields: Any) -> bytes:
        body = {"type": kind, "sequence_number": next(self._numbers), **fields}
        return sse_event(dumps(body), kind)

    def _place(self, index: int, passage: Passage) -> Json:
        return {
            "item_id": item_id(self.reply, index, passage),
            "output_index": index,
            "content_index": 0,
        }

    def sampled(self, logprobs: Sequence[Logprob]) -> None:
        self._logprobs += logprobs_on_request(logprobs, self._document)

    def begin(self) -> bytes:
        empty = shell(self.reply, self._document)
        created = self._event("response.created", response=empty)
        return created + self._event("response.in_progress", response=empty)

    def open(self, index: int, empty: Passage) -> bytes:
        item = passage_item(self.reply, index, empty, [])
        (part,) = item["content"]
        item |= {"status": "in_progress", "content": []}
        item.pop("encrypted_content", None)
        added = self._event("response.output_item.added", output_index=index, item=item)
        place = self._place(index, empty)
        return added + self._event("response.content_part.added", **place, part=part)

    def grow(self, index: int, addition: Passage) -> bytes:
        fields = {**self._place(index, addition), "delta": addition.text}
        if addition.kind == "text":
            unsent = self._logprobs[self._logprobs_sent :]
            self._logprobs_sent += len(unsent)
            fields["logprobs"] = unsent
        return self._event(f"{_EVENTS[addition.kind]}.delta", **fields)

    def close(self, index: int, passage: Passage) -> bytes:
        item = passage_item(self.reply, index, passage, self._logprobs)
        (part,) = item["content"]
        place = self._place(index, passage)
        whole = {key: part[key] for key in ("text", "logprobs") if key in part}
        return (
            self._event(f"{_EVENTS[passage.kind]}.done", **place, **whole)
            + self._event("response.content_part.done", **place, part=part)
            + self._event("response.output_item.done", output_index=index, item=item)
        )

    def call(self, index: int, call: ToolCall) -> bytes:
        item = call_item(self.reply, index, call, self._toolbox)
        begun = {**item, "status": "in_progress"}
        if item["type"] in _GROWING:
            begun[_GROWING[item["type"]][0]] = ""
        return (
            self._event("response.output_item.added", output_index=index, item=begun)
            + self._grow_call(index, item)
            + self._event("response.output_item.done", output_index=index, item=item)
        )

    def _grow_call(self, index: int, item: Json) -> bytes:
        if item["type"] not in _GROWING:
            return b""
        field, events = _GROWING[item["type"]]
        place = {"item_id": item["id"], "output_index": index}
        delta = self._event(f"{events}.delta", **place, delta=item[field])
        whole = {"name": item["name"], field: item[field]}
        return delta + self._event(f"{events}.done", **place, **whole)

    def finish(self) -> bytes:
        whole = response(self.reply, self._document, self._logprobs)
        return self._event(f"response.{whole['status']}", response=whole)

    def error(self, error: HttpError) -> bytes:
        error = in_own_terms(error)
        fields = {"code": error.code, "message": error.message, "param": error.param}
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failed = shell(self.reply, self._document)
        failed |= {"status": "failed", "error": {"code": code, "message": error.message}}
        # The event's type has the fields flat, but the SDK raises only on a nested `error`.
        return (
            self.begin_once()
            + self._event("error", **fields, error=fields)
            + self._event("response.failed", response=failed)
        )
