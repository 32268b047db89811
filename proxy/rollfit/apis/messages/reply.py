"""A turn as a Message object, and an error in Anthropic's envelope."""

import re

from rollfit.apis.translation.turn import Passage, ToolCall, Turn
from rollfit.core.errors import HttpError
from rollfit.core.wire import Json, loads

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


def message(turn: Turn) -> Json:
    content = [passage_block(passage) for passage in turn.passages]
    content += [call_block(call) for call in turn.calls.values()]
    return {**shell(turn), "content": content, **ending(turn), **turn.training_fields()}


def shell(turn: Turn) -> Json:
    """The Message before it has any content."""
    return {
        "id": f"msg_{turn.suffix}",
        "type": "message",
        "role": "assistant",
        "model": turn.model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": usage(turn),
    }


def usage(turn: Turn) -> Json:
    # In this API the three kinds of input tokens add up to the prompt.
    return {
        "input_tokens": turn.prompt_tokens - turn.cached_tokens,
        "cache_read_input_tokens": turn.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": turn.reply_tokens,
    }


def ending(turn: Turn) -> Json:
    if turn.finish_reason in _CUT_SHORT:
        reason = _CUT_SHORT[turn.finish_reason]
    elif turn.calls:  # vLLM's own reason for a forced call is `stop`
        reason = "tool_use"
    else:
        reason = "end_turn" if turn.stop_text is None else "stop_sequence"
    sequence = turn.stop_text if reason == "stop_sequence" else None
    return {"stop_reason": reason, "stop_sequence": sequence}


def passage_block(passage: Passage) -> Json:
    if passage.kind == "reasoning":
        return {"type": "thinking", "thinking": passage.text, "signature": SIGNATURE}
    return {"type": "text", "text": passage.text}


def call_block(call: ToolCall) -> Json:
    block: Json = {"type": "tool_use", "id": call.id, "name": call.name}
    try:
        arguments = loads(call.arguments or "{}")
    except ValueError:
        arguments = None
    if isinstance(arguments, dict):
        return {**block, "input": arguments}
    # `input` must be an object, and a model in training does not always write one.
    return {**block, "input": {}, "invalid_input": call.arguments}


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
