"""Digests by which a request is known to go on from an earlier one and its reply.

They are blind to what agents change without meaning anything by it: the white space around a
reply, how arguments are serialised, call ids, extra fields, and whether reasoning is sent back.
Unlike those of lineage.py they cover every character, and hold only within this process.
"""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import msgspec

from rollfit.core.messages import derived_once
from rollfit.core.wire import Json

# A server with no reasoning parser leaves the reasoning in the text, between these.
START_OF_REASONING = "<think>"
END_OF_REASONING = "</think>"

# How a reply holds its reasoning, if it has any: in a field of its own, or in its text.
Reasons = Literal["apart", "inline"] | None


class Said(NamedTuple):
    """An assistant's message, as it was sampled or as the agent sends it back."""

    digest: int  # of its text and its calls
    call_ids: tuple[Any, ...]
    reasoning: int | None  # a digest of what it holds apart
    reasons: Reasons


class History(NamedTuple):
    setup: int  # all that decides how a prompt begins: the model, the fields, the system prompt
    whole: int  # that and all the messages
    reply_at: int | None  # the position of the last assistant message
    before_reply: int  # what `whole` was for the call that sampled that message
    reply: Said | None
    reasonings: frozenset[int]  # all that were sent back


def history_of(messages: list[Json], frame: int) -> History:
    """Of messages that the template has accepted. `frame` is a digest of the rest of the chat."""
    digests = [frame]
    reasonings = set()
    reply_at = None
    reply = None
    for position, message in enumerate(messages):
        if message["role"] != "assistant":
            digests.append(_digest_of_message(message))
            continue
        reply_at = position
        reply = _as_sent_back(message)
        digests.append(reply.digest)
        if reply.reasoning is not None:
            reasonings.add(reply.reasoning)
    return History(
        setup=hash(tuple(digests[: len(instructions(messages)) + 1])),
        whole=hash(tuple(digests)),
        reply_at=reply_at,
        before_reply=hash(tuple(digests[: (reply_at or 0) + 1])),
        reply=reply,
        reasonings=frozenset(reasonings),
    )


def instructions(messages: list[Json]) -> list[Json]:
    """The system prompt."""
    for position, message in enumerate(messages):
        if message["role"] not in ("system", "developer"):
            return messages[:position]
    return messages


def said(text: str, reasoning: str, calls: Iterable[tuple[Any, Any, Any]]) -> Said:
    """Each of `calls` is an id, a name and the arguments."""
    parts: list[object] = [_digest(text.strip())]
    call_ids = []
    for call_id, name, arguments in calls:
        call_ids.append(call_id)
        parts += [str(name), _canonical(arguments)]
    digest = hash(tuple(parts))
    if reasoning := reasoning.strip():
        return Said(digest, tuple(call_ids), _digest(reasoning), "apart")
    if _inline_reasoning(text):
        return Said(digest, tuple(call_ids), None, "inline")
    return Said(digest, tuple(call_ids), None, None)


def reasoning_shown(messages: list[Json], rendered: str) -> Reasons:
    """Of a rendered prompt. A template that shows any reasoning shows the latest."""
    for message in reversed(messages):
        if message["role"] != "assistant":
            continue
        if reasoning := _reasoning_of(message).strip():
            return "apart" if reasoning in rendered else None
        if reasoning := _inline_reasoning(_text_of(message)):
            return "inline" if reasoning in rendered else None
    return None


def _inline_reasoning(text: str) -> str:
    if END_OF_REASONING not in text:
        return ""
    return text.partition(END_OF_REASONING)[0].rpartition(START_OF_REASONING)[2].strip()


def _text_of(message: Json) -> str:
    content = message.get("content") or message.get("refusal") or ""
    if type(content) is str:
        return content
    return "".join(map(_text_of_part, content))


def _reasoning_of(message: Json) -> str:
    return str(message.get("reasoning") or message.get("reasoning_content") or "")


@derived_once
def _digest_of_message(message: Json) -> int:
    content = _digest_of_content(message.get("content"))
    return hash((message["role"], content, str(message.get("name"))))


@derived_once
def _as_sent_back(message: Json) -> Said:
    calls = [
        (call.get("id"), call["function"].get("name"), call["function"].get("arguments"))
        for call in message.get("tool_calls") or ()
    ]
    return said(_text_of(message), _reasoning_of(message), calls)


def _digest_of_content(content: Any) -> int:
    if type(content) is str:
        return _digest(content)
    # An agent that moves a cache mark turns a text into one part, and back.
    texts = [_text_of_part(part) for part in content or [""]]
    if len(texts) == 1:
        return _digest(texts[0])
    return hash(tuple(map(_digest, texts)))


def _text_of_part(part: Any) -> str:
    if type(part) is str:
        return part
    return str(part.get("text") or part.get("thinking") or part.get("refusal") or "")


def _digest(text: str) -> int:
    # Python hashes a string's memory, which is the same for "\x01\x01" and "\u0101".
    return hash(text) + len(text)


def _whole_if_it_is(number: str) -> float:
    """JavaScript writes 1.0 as 1."""
    value = float(number)
    return int(value) if value.is_integer() else value


_decode = msgspec.json.Decoder(float_hook=_whole_if_it_is).decode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def _canonical(arguments: Any) -> bytes | str:
    try:
        if type(arguments) is str:
            return _encode_sorted(_decode(arguments or "{}"))
        return _encode_sorted(arguments or {})
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return str(arguments)
