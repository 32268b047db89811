"""A reply as a Message object or as a stream of events, and an error in Anthropic's envelope."""

from typing import Any

from rollfit.apis.translation.reply import (
    BlockStream,
    arguments_object,
    id_suffix,
    only_choice,
    tool_calls,
    training_fields,
)
from rollfit.core.errors import HttpError, PromptTooLongError
from rollfit.core.reply import Passage, Reply, ToolCall
from rollfit.core.wire import Json, dumps, sse_event

_SIGNATURE = "unsigned"  # clients discard a thinking block whose signature is empty

_CUT_SHORT = {"length": "max_tokens", "content_filter": "refusal"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def message(reply: Reply) -> Json:
    content = [_passage_block(passage) for passage in only_choice(reply).passages]
    content += [_call_block(call) for call in tool_calls(reply)]
    return {**_shell(reply), "content": content, **_ending(reply), **training_fields(reply)}


def _shell(reply: Reply) -> Json:
    """The Message before it has any content."""
    return {
        "id": f"msg_{id_suffix(reply)}",
        "type": "message",
        "role": "assistant",
        "model": reply.model or "",
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(reply),
    }


def _usage(reply: Reply) -> Json:
    # In this API the three kinds of input tokens add up to the prompt.
    return {
        "input_tokens": reply.prompt_tokens - reply.usage.cached_tokens,
        "cache_read_input_tokens": reply.usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": reply.reply_tokens,
    }


def _ending(reply: Reply) -> Json:
    choice = only_choice(reply)
    if choice.finish_reason in _CUT_SHORT:
        return {"stop_reason": _CUT_SHORT[choice.finish_reason], "stop_sequence": None}
    if choice.tool_calls:  # the finish reason of a forced call is `stop`
        return {"stop_reason": "tool_use", "stop_sequence": None}
    if isinstance(choice.stop, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": choice.stop}
    return {"stop_reason": "end_turn", "stop_sequence": None}


def _passage_block(passage: Passage) -> Json:
    if passage.kind == "reasoning":
        return {"type": "thinking", "thinking": passage.text, "signature": _SIGNATURE}
    return {"type": "text", "text": passage.text}


def _call_block(call: ToolCall) -> Json:
    block: Json = {"type": "tool_use", "id": call.id, "name": call.name}
    arguments = arguments_object(call)
    if arguments is None:
        return {**block, "input": {}, "invalid_input": call.arguments}
    return {**block, "input": arguments}


def error_body(error: HttpError) -> Json:
    text = error.message
    if isinstance(error, PromptTooLongError):
        # Anthropic's wording, from which its clients read the cause and both numbers.
        sizes = f": {error.tokens} tokens > {error.limit} maximum" if error.limit else ""
        text = f"prompt is too long{sizes}. {text}"
    fallback = "invalid_request_error" if error.status < 500 else "api_error"
    kind = _ERROR_TYPES.get(error.status, fallback)
    return {"type": "error", "error": {"type": kind, "message": text}}


def _event(kind: str, **fields: Any) -> bytes:
    return sse_event(dumps({"type": kind, **fields}), kind)


def _delta(index: int, kind: str, **fields: str) -> bytes:
    return _event("content_block_delta", index=index, delta={"type": kind, **fields})


class MessageStream(BlockStream):
    keep_alive = _event("ping")

    def begin(self) -> bytes:
        message = _shell(self.reply)
        if self.reply.mark:  # the SDK's final message keeps extra fields from this event alone
            message["rollfit"] = self.reply.mark
        return _event("message_start", message=message)

    def open(self, index: int, empty: Passage) -> bytes:
        block = _passage_block(empty)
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
            return _delta(index, "signature_delta", signature=_SIGNATURE) + stop
        return stop

    def call(self, index: int, call: ToolCall) -> bytes:
        block = _call_block(call)
        return (
            _event("content_block_start", index=index, content_block={**block, "input": {}})
            + _delta(index, "input_json_delta", partial_json=dumps(block["input"]).decode())
            + _event("content_block_stop", index=index)
        )

    def finish(self) -> bytes:
        fields = {"delta": _ending(self.reply), "usage": _usage(self.reply)}
        delta = _event("message_delta", **fields, **training_fields(self.reply))
        return delta + _event("message_stop")

    def error(self, error: HttpError) -> bytes:
        return sse_event(dumps(error_body(error)), "error")
