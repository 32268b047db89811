"""The events of a stream, made from a plain reply that has what the server's streams lack."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw

from rollfit.core.reply import NULL
from rollfit.core.wire import dumps, loads

MALFORMED = (ValueError, LookupError, TypeError, AttributeError, msgspec.MsgspecError)

_Fields = dict[str, Any]  # each value is Raw until it is replaced
_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_choices = msgspec.json.Decoder(list[dict[str, Raw]]).decode
_HEAD = ("id", "created", "model")


def from_plain(bodies: list[bytes]) -> list[bytes]:
    """What is not a reply passes unchanged, for an engine's `decode` to report."""
    try:
        reply: _Fields = _fields(bodies[0])
        return list(map(dumps, of_reply(reply | {"choices": _choices(reply["choices"])})))
    except MALFORMED:
        return bodies


def of_reply(reply: _Fields) -> Iterator[_Fields]:
    """Its choices must have been split into their fields too."""
    is_chat = all("message" in choice for choice in reply["choices"])
    head = {name: reply[name] for name in _HEAD}
    head["object"] = "chat.completion.chunk" if is_chat else "text_completion"
    names = ("prompt_token_ids", "sglext")
    extras = {name: reply[name] for name in names if reply.get(name, NULL) != NULL}
    for choice in reply["choices"]:
        for part in _in_parts(choice) if is_chat else [choice]:
            yield head | extras | {"choices": [part]}
            extras = {}
    yield head | {"choices": [], "usage": reply["usage"]}


def _in_parts(choice: _Fields) -> list[_Fields]:
    delta = loads(bytes(choice.pop("message")))
    for index, call in enumerate(delta.get("tool_calls") or ()):
        call["index"] = index  # SGLang's plain reply has the tool's place among the tools there
    # SDKs count the logprobs of a choice's first chunk twice, so that one has none.
    opening = {"index": choice["index"], "delta": {"role": delta.pop("role"), "content": ""}}
    return [opening | {"logprobs": None, "finish_reason": None}, choice | {"delta": delta}]
