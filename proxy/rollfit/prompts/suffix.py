"""Find what a chat template writes after a reply, with no knowledge of the model.

Theory of operation
-------------------
The reply itself cannot be looked for in a render: templates trim it, reorder its arguments and drop
its reasoning. So a short chat is rendered in which a *stand-in* takes its place, whose last words
are a mark. In ChatML, for a reply that stopped on `<|im_end|>`:

    head       <|im_start|>system ... <|im_end|> <|im_start|>user
               QUESTION<|im_end|> <|im_start|>assistant
               <tool_call>{"name": "ls", "arguments": {"a": "
    the mark   REPLY
    closing    "}}</tool_call><|im_end|>
    suffix     <|im_start|>user <tool_response> ... <|im_end|> <|im_start|>assistant

The *closing* runs from the mark through the token on which the model really stopped, and the model
has written its own. The *suffix* is the rest: the new messages and the cue for the next reply. A
reply that was cut has no closing, so the suffix begins at the mark, and ends the turn for it.

Four checks hold on every call, and any that fails means that the prompt is rendered:

1. The closing is the template's own text, and not a new message's, which may hold anything. The
   model wrote every marker in it.
2. The head is what it was before the new messages came. Some templates move a late system message
   to the top, or the tools to the last user message.
3. The render of the real chat ends with the same stop token and suffix.
4. The template still shows whatever reasoning the ids hold. Further marks stand for that.
"""

import secrets
import string
from collections.abc import Callable, Hashable
from typing import Literal, NamedTuple, TypeVar

from rollfit.core.wire import Json
from rollfit.episode.history import END_OF_REASONING, START_OF_REASONING, Reasons, instructions
from rollfit.prompts.tokenizers import Vocabulary

Obstacle = Literal["template_differs", "template_drops_reasoning"]

V = TypeVar("V")
_MOST_REMEMBERED = 4096


def _mark() -> str:
    """Letters alone, which no template escapes or trims."""
    return "".join(secrets.choice(string.ascii_lowercase) for _ in range(16))


_QUESTION, _REPLY, _OTHER, _REASONING, _EARLIER_REASONING = (_mark() for _ in range(5))


class Joint(NamedTuple):
    """The place in a chat where sampled ids end, and what is known of them."""

    reply_at: int  # the position of the reply's message
    stop_id: int | None  # None: the reply was cut, and has no end token
    last_ids: frozenset[int]  # the ids of the reply's last few tokens
    reasons: Reasons  # where the reply itself has reasoning
    earlier_reasons: Reasons  # where any reply in its prompt has
    setup: int  # a digest of the chat's fields and system prompts
    last_id: int | None = None  # the reply's very last


class Suffixes:
    """Thread-safe. What has passed a check is remembered, so most calls take one short render."""

    def __init__(self, render: Callable[[Json], str], vocabulary: Vocabulary) -> None:
        self._render = render
        self._vocabulary = vocabulary
        self._unmoved_heads: dict[Hashable, bool] = {}
        self._closing_markers: dict[Hashable, frozenset[int]] = {}

    def find(self, body: Json, rendered: str, joint: Joint) -> list[int] | Obstacle:
        """The ids that follow the reply. `rendered` is the text of the whole chat's prompt."""
        try:
            return self._find(body, rendered, joint)
        except Exception:  # a template may refuse a stand-in, in any way
            return "template_differs"

    def _find(self, body: Json, rendered: str, joint: Joint) -> list[int] | Obstacle:
        messages = body["messages"]
        opening = [*instructions(messages), {"role": "user", "content": _QUESTION}]
        new = messages[joint.reply_at + 1 :]
        reply = messages[joint.reply_at]
        places = [True]
        if reply.get("tool_calls"):
            places = [False, True]  # some templates print no calls
        for in_text in places:
            start = [*opening, *_stand_ins(reply, joint, in_text=in_text)]
            text = self._render(body | {"messages": [*start, *new]})
            before, found, after = text.partition(_REPLY)
            if found:
                break
        else:
            return "template_differs"

        if joint.reasons and _REASONING not in before:
            return "template_drops_reasoning"
        if joint.earlier_reasons and _EARLIER_REASONING not in before:
            return "template_drops_reasoning"
        if not self._head_is_unmoved(body | {"messages": opening}, before, joint.setup):
            return "template_differs"

        stop = ""
        suffix = after
        if (stop_id := self._stop_id(joint, after)) is not None:
            stop = self._vocabulary.markers[stop_id]
            closing, found, suffix = after.partition(stop)
            blank = body | {"messages": [*start, *map(_without_its_text, new)]}
            if not (found and self._is_closed_by(closing + stop, blank, joint)):
                return "template_differs"
        if not rendered.endswith(stop + suffix):
            return "template_differs"
        return self._vocabulary.encode_after(stop or _REPLY, suffix) or "template_differs"

    def _stop_id(self, joint: Joint, after: str) -> int | None:
        """A reply may be cut just as it ends its turn, and must not get a second end token."""
        if joint.stop_id is not None or joint.last_id is None:
            return joint.stop_id
        marker = self._vocabulary.markers.get(joint.last_id)
        if marker and after.lstrip().startswith(marker):
            return joint.last_id
        return None

    def _head_is_unmoved(self, opening: Json, text: str, setup: int) -> bool:
        """Check 2."""
        head = text[: text.index(_QUESTION)]
        key = (setup, hash(head))
        if key not in self._unmoved_heads:
            if not self._render(opening).startswith(head + _QUESTION):
                return False
            _remember(self._unmoved_heads, key, True)
        return True

    def _is_closed_by(self, closing: str, blank: Json, joint: Joint) -> bool:
        """Check 1. `blank` is the same chat with other words in its new messages."""
        markers = self._closing_markers.get(closing)
        if markers is None:
            if not self._render(blank).partition(_REPLY)[2].startswith(closing):
                return False
            markers = frozenset(self._vocabulary.encode(closing) & self._vocabulary.markers.keys())
            _remember(self._closing_markers, closing, markers)
        return markers <= joint.last_ids


def _stand_ins(real: Json, joint: Joint, *, in_text: bool) -> list[Json]:
    """A stand-in for the reply, and one for an earlier reply, if that has reasoning to check."""
    reply = _stand_in(real, _REPLY, in_text=in_text)
    if joint.reasons:
        reply = _with_reasoning(reply, _REASONING, joint.reasons)
    if not joint.earlier_reasons:
        return [reply]
    earlier = _stand_in(real, _OTHER, in_text=in_text)
    calls = real.get("tool_calls") or ()
    answers = [{"role": "tool", "tool_call_id": call["id"], "content": _OTHER} for call in calls]
    return [
        _with_reasoning(earlier, _EARLIER_REASONING, joint.earlier_reasons),
        *(answers or [{"role": "user", "content": _OTHER}]),
        reply,
    ]


def _stand_in(real: Json, mark: str, *, in_text: bool) -> Json:
    """It has the real calls' ids and names, which a template may print with their results."""
    message: Json = {"role": "assistant", "content": ""}
    if in_text:
        message["content"] = mark
    elif not real.get("content"):  # some templates tell null from an empty text
        message["content"] = real.get("content")
    if calls := real.get("tool_calls"):
        last = _OTHER if in_text else mark
        marks = [_OTHER] * (len(calls) - 1) + [last]
        message["tool_calls"] = list(map(_marked_call, calls, marks))
    return message


def _marked_call(call: Json, mark: str) -> Json:
    function = {"name": call["function"]["name"], "arguments": f'{{"a": "{mark}"}}'}
    return {"id": call["id"], "type": "function", "function": function}


def _with_reasoning(message: Json, mark: str, reasons: Reasons) -> Json:
    if reasons == "inline":
        reasoning = f"{START_OF_REASONING}\n{mark}\n{END_OF_REASONING}\n\n"
        return message | {"content": reasoning + (message["content"] or "")}
    return message | {"reasoning": mark, "reasoning_content": mark}


def _without_its_text(message: Json) -> Json:
    return message | {"content": _OTHER}


def _remember(known: dict[Hashable, V], key: Hashable, value: V) -> None:
    if len(known) >= _MOST_REMEMBERED:
        known.clear()
    known[key] = value
