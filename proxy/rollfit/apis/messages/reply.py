"""A reply as a Message object, and an error in Anthropic's envelope."""

import re

from rollfit.apis.translation.reply import (
    arguments_object,
    id_suffix,
    only_choice,
    tool_calls,
    training_fields,
)
from rollfit.core.errors import HttpError
from rollfit.core.reply import Passage, Reply, ToolCall
from rollfit.core.wire import Json

SIGNATURE = "unsigned"  # clients discard a thinking block whose signature is empty

_CUT_SHORT = {"length": "max_tokens", "content_filter": "refusal"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_OVERFLOW = re.compile(r"This model's maximum context length is (\d+) .*? resulted in (\d+) ")


def message(reply: Reply) -> Json:
    content = [passage_block(passage) for passage in only_choice(reply).passages]
    content += [call_block(call) for call in tool_calls(reply)]
    return {**shell(reply), "content": content, **ending(reply), **training_fields(reply)}


def shell(reply: Reply) -> Json:
    """The Message before it has any content."""
    return {
        "id": f"msg_{id_suffix(reply)}",
        "type": "message",
        "role": "assistant",
        "model": reply.model or "",
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": usage(reply),
    }


def usage(reply: Reply) -> Json:
    # In this API the three kinds of input tokens add up to the prompt.
    return {
        "input_tokens": reply.prompt_tokens - reply.usage.cached_tokens,
        "cache_read_input_tokens": reply.usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": reply.reply_tokens,
    }


def ending(reply: Reply) -> Json:
    choice = only_choice(reply)
    if choice.finish_reason in _CUT_SHORT:
        return {"stop_reason": _CUT_SHORT[choice.finish_reason], "stop_sequence": None}
    if choice.tool_calls:  # the finish reason of a forced call is `stop`
        return {"stop_reason": "tool_use", "stop_sequence": None}
    if isinstance(choice.stop, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": choice.stop}
    return {"stop_reason": "end_turn", "stop_sequence": None}


def passage_block(passage: Passage) -> Json:
    if passage.kind == "reasoning":
        return {"type": "thinking", "thinking": passage.text, "signature": SIGNATURE}
    return {"type": "text", "text": passage.text}


def call_block(call: ToolCall) -> Json:
    block: Json = {"type": "tool_use", "id": call.id, "name": call.name}
    arguments = arguments_object(call)
    if arguments is None:
        return {**block, "input": {}, "invalid_input": call.arguments}
    return {**block, "input": arguments}


def error_body(error: HttpError) -> Json:
    text = error.message
    if error.code == "context_length_exceeded":
        # Anthropic's wording, from which its clients read the cause and both numbers.
        numbers = _OVERFLOW.match(text)
        sizes = f": {numbers[2]} tokens > {numbers[1]} maximum" if numbers else ""
        text = f"prompt is too long{sizes}. {text}"
    fallback = "invalid_request_error" if error.status < 500 else "api_error"
    kind = _ERROR_TYPES.get(error.status, fallback)
    return {"type": "error", "error": {"type": kind, "message": text}}
