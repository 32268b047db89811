"""A reply, as the Messages API's events."""

from typing import Any

from rollfit.apis.messages.reply import (
    SIGNATURE,
    call_block,
    ending,
    error_body,
    passage_block,
    shell,
    usage,
)
from rollfit.apis.translation.blocks import BlockStream
from rollfit.apis.translation.reply import training_fields
from rollfit.core import sse
from rollfit.core.errors import HttpError
from rollfit.core.reply import Passage, ToolCall
from rollfit.core.wire import dumps


def _event(kind: str, **fields: Any) -> bytes:
    return sse.event(dumps({"type": kind, **fields}), kind)


def _delta(index: int, kind: str, **fields: str) -> bytes:
    return _event("content_block_delta", index=index, delta={"type": kind, **fields})


class MessageStream(BlockStream):
    keep_alive = _event("ping")

    def begin(self) -> bytes:
        message = shell(self.reply)
        if self.reply.mark:  # the SDK's final message keeps extra fields from this event alone
            message["rollfit"] = self.reply.mark
        return _event("message_start", message=message)

    def open(self, index: int, empty: Passage) -> bytes:
        block = passage_block(empty)
        if empty.kind == "reasoning":
            block["signature"] = ""
        return _event("content_block_start", index=index, content_block=block)

    def grow(self, index: int, addition: Passage) -> bytes:
        if addition.kind == "reasoning":
            return _delta(index, "thinking_delta", thinking=addition.text)
        return _delta(index, "text_delta", text=addition.text)

    def close(self, index: int, passage: Passage) -> bytes:
        stop = _event("content_block_stop", index=index)
        if passage.kind == "reasoning":
            return _delta(index, "signature_delta", signature=SIGNATURE) + stop
        return stop

    def call(self, index: int, call: ToolCall) -> bytes:
        block = call_block(call)
        return (
            _event("content_block_start", index=index, content_block={**block, "input": {}})
            + _delta(index, "input_json_delta", partial_json=dumps(block["input"]).decode())
            + _event("content_block_stop", index=index)
        )

    def finish(self) -> bytes:
        fields = {"delta": ending(self.reply), "usage": usage(self.reply)}
        delta = _event("message_delta", **fields, **training_fields(self.reply))
        return delta + _event("message_stop")

    def error(self, error: HttpError) -> bytes:
        return sse.event(dumps(error_body(error)), "error")
