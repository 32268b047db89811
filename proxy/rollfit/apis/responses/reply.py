"""A turn, as a Response object."""

from rollfit.apis.translation.turn import Passage, ToolCall, Turn
from rollfit.core.errors import HttpError
from rollfit.core.wire import Json

UNENCRYPTED = "rollfit-plain:"

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_PARAMS = {"messages": "input", "max_tokens": "max_output_tokens"}
# A Response repeats these fields of its request. The values are the API's defaults.
_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


def in_own_terms(error: HttpError) -> HttpError:
    param = _PARAMS.get(error.param or "", error.param)
    return HttpError(error.status, error.message, code=error.code, param=param)


def shell(turn: Turn, request: Json) -> Json:
    """The Response before it has any output."""
    return {
        "id": f"resp_{turn.suffix}",
        "object": "response",
        "created_at": turn.created,
        "model": turn.model,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "store": False,
        "usage": None,
        **{
            key: usual if request.get(key) is None else request[key]
            for key, usual in _ECHOED.items()
        },
    }


def response(turn: Turn, request: Json) -> Json:
    reason = _incomplete(turn)
    output = [passage_item(turn, *each, request) for each in enumerate(turn.passages)]
    output += [call_item(turn, *each) for each in enumerate(turn.calls.values(), len(output))]
    usage = {
        "input_tokens": turn.prompt_tokens,
        "input_tokens_details": {"cached_tokens": turn.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": turn.reply_tokens,
        "output_tokens_details": {"reasoning_tokens": turn.reasoning_tokens},
        "total_tokens": turn.prompt_tokens + turn.reply_tokens,
    }
    return {
        **shell(turn, request),
        "status": "incomplete" if reason else "completed",
        "incomplete_details": {"reason": reason} if reason else None,
        "output": output,
        "usage": usage,
        **turn.training_fields(),
    }


def _incomplete(turn: Turn) -> str | None:
    # The Agents SDK raises on an incomplete response, which is what a placeholder must prevent.
    return None if turn.is_placeholder else _INCOMPLETE.get(turn.finish_reason or "")


def _status(turn: Turn, index: int) -> str:
    is_last = index == len(turn.passages) + len(turn.calls) - 1
    return "incomplete" if is_last and _incomplete(turn) else "completed"


def item_id(turn: Turn, index: int, passage: Passage) -> str:
    return f"{'msg' if passage.kind == 'text' else 'rs'}_{turn.suffix}_{index}"


def passage_item(turn: Turn, index: int, passage: Passage, request: Json) -> Json:
    item = {"id": item_id(turn, index, passage), "status": _status(turn, index)}
    if passage.kind == "reasoning":
        part: Json = {"type": "reasoning_text", "text": passage.text}
        # LangChain sends reasoning back only from `encrypted_content` when it streams, or when
        # it sets `store` to false.
        item["encrypted_content"] = UNENCRYPTED + passage.text
        return {**item, "type": "reasoning", "summary": [], "content": [part]}
    part = {"type": "output_text", "text": passage.text, "annotations": []}
    part["logprobs"] = logprobs(turn.logprobs, request)
    return {**item, "type": "message", "role": "assistant", "content": [part]}


def call_item(turn: Turn, index: int, call: ToolCall) -> Json:
    return {
        "id": f"fc_{turn.suffix}_{index}",
        "type": "function_call",
        "status": _status(turn, index),
        "call_id": call.id,
        "name": call.name,
        "arguments": call.arguments,
    }


def logprobs(entries: list[Json], request: Json) -> list[Json]:
    """Only on request: clients send a text's logprobs back with it on every later turn."""
    included = "message.output_text.logprobs" in (request.get("include") or ())
    if not (included or request.get("top_logprobs")):
        return []
    return [
        {**_token(entry), "top_logprobs": [_token(top) for top in entry.get("top_logprobs") or []]}
        for entry in entries
    ]


def _token(entry: Json) -> Json:
    return {"token": entry["token"], "logprob": entry["logprob"], "bytes": entry.get("bytes") or []}
