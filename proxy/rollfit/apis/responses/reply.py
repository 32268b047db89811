"""A reply, as a Response object."""

from collections.abc import Sequence

from msgspec.json import decode

from rollfit.apis.responses.tools import Toolbox, to_item
from rollfit.apis.translation.fields import Fields
from rollfit.apis.translation.prompt import present
from rollfit.apis.translation.reply import id_suffix, only_choice, tool_calls, training_fields
from rollfit.core.errors import HttpError
from rollfit.core.reply import Logprob, Passage, Reply, ToolCall
from rollfit.core.wire import Json

UNENCRYPTED = "rollfit-plain:"

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_ID_PREFIXES = {
    "text": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "tool_search_call": "tsc",
}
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


def shell(reply: Reply, document: Json) -> Json:
    """The Response before it has any output."""
    given = present({name: document.get(name) for name in _ECHOED})
    return {
        "id": f"resp_{id_suffix(reply)}",
        "object": "response",
        "created_at": reply.created or 0,
        "model": reply.model or "",
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "store": False,
        "usage": None,
        **_ECHOED,
        **given,
    }


def plain_response(reply: Reply, document: Json) -> Json:
    return response(reply, document, logprobs_on_request(only_choice(reply).logprobs, document))


def response(reply: Reply, document: Json, logprobs: list[Json]) -> Json:
    choice = only_choice(reply)
    output: list[Json] = []
    for passage in choice.passages:
        output.append(passage_item(reply, len(output), passage, logprobs))
    if calls := tool_calls(reply):
        toolbox = toolbox_of(document)
        for call in calls:
            output.append(call_item(reply, len(output), call, toolbox))
    whole = shell(reply, document)
    whole |= {"status": "completed", "output": output, "usage": _usage(reply)}
    if reason := _why_incomplete(reply):
        whole |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
    return whole | training_fields(reply)


def _usage(reply: Reply) -> Json:
    return {
        "input_tokens": reply.prompt_tokens,
        "input_tokens_details": {
            "cached_tokens": reply.usage.cached_tokens,
            "cache_write_tokens": 0,
        },
        "output_tokens": reply.reply_tokens,
        "output_tokens_details": {"reasoning_tokens": reply.usage.reasoning_tokens},
        "total_tokens": reply.prompt_tokens + reply.reply_tokens,
    }


def _why_incomplete(reply: Reply) -> str | None:
    # The Agents SDK raises on an incomplete response, which is what a placeholder must prevent.
    if reply.mark and reply.mark.get("is_drop"):
        return None
    return _INCOMPLETE.get(only_choice(reply).finish_reason or "")


def _item_status(reply: Reply, index: int) -> str:
    choice = only_choice(reply)
    is_last = index == len(choice.passages) + len(choice.tool_calls) - 1
    if is_last and _why_incomplete(reply):
        return "incomplete"
    return "completed"


def item_id(reply: Reply, index: int, passage: Passage) -> str:
    return f"{_ID_PREFIXES[passage.kind]}_{id_suffix(reply)}_{index}"


def passage_item(reply: Reply, index: int, passage: Passage, logprobs: list[Json]) -> Json:
    item = {"id": item_id(reply, index, passage), "status": _item_status(reply, index)}
    if passage.kind == "reasoning":
        part: Json = {"type": "reasoning_text", "text": passage.text}
        # LangChain sends reasoning back only from `encrypted_content` when it streams, or when
        # it sets `store` to false.
        item["encrypted_content"] = UNENCRYPTED + passage.text
        return {**item, "type": "reasoning", "summary": [], "content": [part]}
    part = {"type": "output_text", "text": passage.text, "annotations": [], "logprobs": logprobs}
    return {**item, "type": "message", "role": "assistant", "content": [part]}


def toolbox_of(document: Json) -> Toolbox:
    return Toolbox(Fields(document))


def call_item(reply: Reply, index: int, call: ToolCall, toolbox: Toolbox) -> Json:
    item = to_item(call, toolbox)
    prefix = _ID_PREFIXES[item["type"]]
    status = _item_status(reply, index)
    return {"id": f"{prefix}_{id_suffix(reply)}_{index}", "status": status, **item}


def asks_for_logprobs(document: Json) -> bool:
    is_included = "message.output_text.logprobs" in (document.get("include") or ())
    return is_included or bool(document.get("top_logprobs"))


def logprobs_on_request(logprobs: Sequence[Logprob], document: Json) -> list[Json]:
    """Only on request: clients send a text's logprobs back with it on every later turn."""
    if not asks_for_logprobs(document):
        return []
    return [_with_alternatives(logprob) for logprob in logprobs]


def _with_alternatives(sampled: Logprob) -> Json:
    alternatives = decode(sampled.top_logprobs, type=list[Logprob] | None) or []
    return {**_token(sampled), "top_logprobs": [_token(other) for other in alternatives]}


def _token(logprob: Logprob) -> Json:
    spelling = decode(logprob.bytes) or []
    return {"token": logprob.token, "logprob": logprob.logprob, "bytes": spelling}
