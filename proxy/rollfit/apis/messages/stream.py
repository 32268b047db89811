"""A turn, as the Messages API's events."""

from typing import Any

from rollfit.apis.messages import reply
from rollfit.apis.translation.turn import Passage, ToolCall, TurnStream
from rollfit.core import sse
from rollfit.core.errors import HttpError
from rollfit.core.wire import dumps


def _event(kind: str, **fields: Any) -> bytes:
    return sse.event(dumps({"type": kind, **fields}), kind)


def _delta(index: int, kind: str, **fields: str) -> bytes:
    return _event("content_block_delta", index=index, delta={"type": kind, **fields})


class MessageStream(TurnStream):
    keep_alive = _event("ping")

    def begin(self) -> bytes:
        # The SDK's final message keeps extra fields from this event alone.
        mark = {"rollfit": self.turn.rollfit} if self.turn.rollfit else {}
        return _event("message_start", message={**reply.shell(self.turn), **mark})

    def open(self, index: int, passage: Passage) -> bytes:
        block = reply.passage_block(passage)
        if passage.kind == "reasoning":
            block["signature"] = ""
        return _event("content_block_start", index=index, content_block=block)

    def grow(self, index: int, addition: Passage) -> bytes:
        if addition.kind == "reasoning":
            return _delta(index, "thinking_delta", thinking=addition.text)
        return _delta(index, "text_delta", text=addition.text)

    def close(self, index: int, passage: Passage) -> bytes:
        stop = _event("content_block_stop", index=index)
        if passage.kind == "reasoning":
            return _delta(index, "signature_delta", signature=reply.SIGNATURE) + stop
        return stop

    def call(self, index: int, call: ToolCall) -> bytes:
        block = reply.call_block(call)
        return (
            _event("content_block_start", index=index, content_block={**block, "input": {}})
            + _delta(index, "input_json_delta", partial_json=dumps(block["input"]).decode())
            + _event("content_block_stop", index=index)
        )

    def end(self) -> bytes:
        fields = {"delta": reply.ending(self.turn), "usage": reply.usage(self.turn)}
        delta = _event("message_delta", **fields, **self.turn.training_fields())
        return delta + _event("message_stop")

    def error(self, error: HttpError) -> bytes:
        return sse.event(dumps(reply.error_body(error)), "error")
