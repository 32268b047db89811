"""Digests of a request, from which the tolerant rule tells which earlier call it builds on.

Ids cannot tell that, since the gateway cuts prompts and templates render history in their own way.
Nor can one digest of the whole history: agents append to replies, drop reasoning, change their
system prompt and mask old observations. So several parts are digested apart, and any that survive
can link two calls:

    system    user     assistant  tool    assistant  tool
    `system`  `opening`  `before_last`    `last`, of which `reply` is the first message

Only the two ends of a history are read, which keeps the cost of a call flat. The digests are
stored, so their recipe must never change. They are compared within one episode only, where 32 bits
are plenty.
"""

import json
import zlib
from collections.abc import Iterable, Sequence
from itertools import islice, takewhile
from typing import Any, NamedTuple

from rollfit.core.messages import derived_once
from rollfit.core.record import Lineage
from rollfit.core.wire import Json, dumps, loads
from rollfit.episode.history import END_OF_REASONING

_SYSTEM_ROLES = ("system", "developer")
_LONGEST_REPLY = 8192  # characters of a reply's text, or of a tool call's arguments, that are read
_MOST_TOOL_CALLS = 8
_START = 24  # characters; enough to tell two replies apart, and few enough for a short one
_with_sorted_keys = json.JSONEncoder(sort_keys=True).encode


class ReplyMarks(NamedTuple):
    """Blind to reasoning, to white space and to how arguments are serialised."""

    whole: int
    start: int  # survives an agent's additions: the first tool call's id, else the first words


def lineage_of(body: Json) -> Lineage | None:
    """Of a request as it was asked. Never raises: what is no well-formed chat has none."""
    messages = body.get("messages")
    if not isinstance(messages, list) or not messages:
        return None
    try:
        return _lineage(messages, body.get("tools"))
    except (AttributeError, TypeError, ValueError, LookupError, OverflowError, RecursionError):
        return None


def reply_marks(text: str | None, tool_calls: Sequence[Any] | None) -> ReplyMarks:
    """The same for a reply as it was sampled, and as an agent sends it back."""
    answer = (text or "").rpartition(END_OF_REASONING)[2]
    words = "".join(answer[:_LONGEST_REPLY].split())
    calls = [call for call in (tool_calls or ())[:_MOST_TOOL_CALLS] if isinstance(call, dict)]
    whole = _digest([words, *map(_tool_call, calls)])
    if calls:
        return ReplyMarks(whole, _digest([str(calls[0].get("id"))]))
    return ReplyMarks(whole, _digest([words[:_START]]))


def ends_with_message(lineage: Lineage, text: str) -> bool:
    """Whether the request has one message after its last reply, if any, with just this text."""
    reply = [str(lineage.reply)] if lineage.reply else []
    answer = text.rpartition(END_OF_REASONING)[2]
    forms = filter(None, {text, answer, answer.strip()})
    return any(lineage.last == _digest([*reply, form]) for form in forms)


def _lineage(messages: list[Any], tools: object) -> Lineage:
    system = list(takewhile(lambda message: message.get("role") in _SYSTEM_ROLES, messages))
    users = (message for message in messages if message.get("role") == "user")
    backwards = range(len(messages) - 1, -1, -1)
    replies = list(islice((at for at in backwards if messages[at].get("role") == "assistant"), 2))
    last, before_last, *_ = [*replies, len(system), len(system)]
    marks = ReplyMarks(0, 0)
    if replies:
        marks = _marks_of(messages[last])
    return Lineage(
        system=_digest(map(_text, system)),
        tools=_digest_of_tools(tools) if tools else 0,
        opening=next(map(_digest_of_text, users), 0),
        messages=len(messages) - len(system),
        last=_digest(map(_message, messages[last:])),
        before_last=_digest(map(_message, messages[before_last:last])),
        reply=marks.whole,
        reply_start=marks.start,
    )


@derived_once
def _digest_of_tools(tools: object) -> int:
    return _digest([dumps(tools)])


@derived_once
def _digest_of_text(message: Json) -> int:
    return _digest([_text(message)])


def _message(message: Json) -> str:
    if message.get("role") == "assistant":
        return str(_marks_of(message).whole)
    return _text(message)


@derived_once
def _marks_of(message: Json) -> ReplyMarks:
    return reply_marks(_text(message), message.get("tool_calls"))


def _text(message: Json) -> str:
    """Without what agents move from call to call, such as a part's `cache_control`."""
    content = message.get("content")
    if isinstance(content, list):
        return "".join(map(_part, content))
    return str(content or "")


def _part(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type")
    if kind in ("thinking", "reasoning"):
        return ""
    return str(part.get("text") or part.get(kind) or "")


def _tool_call(call: Json) -> str:
    function = call.get("function")
    if not isinstance(function, dict):
        return str(call.get("id"))
    return f"{call.get('id')} {function.get('name')} {_arguments(function.get('arguments'))}"


def _arguments(arguments: object) -> str:
    if isinstance(arguments, str):
        if len(arguments) > _LONGEST_REPLY:
            return ""
        try:
            arguments = loads(arguments)
        except ValueError:
            return str(arguments)
    try:
        return _with_sorted_keys(arguments)
    except RecursionError:
        return ""


def _digest(parts: Iterable[str | bytes]) -> int:
    digest = 0
    for part in parts:
        if isinstance(part, str):
            part = part.encode(errors="surrogatepass")
        digest = zlib.crc32(b"\0", zlib.crc32(part, digest))
    return digest
