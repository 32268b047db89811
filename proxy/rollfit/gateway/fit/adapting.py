"""What harnesses send and some chat templates refuse, and how it is served all the same.

A request is adapted only once the template has refused it as written: here while it is counted,
or else upstream.
"""

from collections.abc import Callable, Collection, Iterator
from itertools import combinations
from typing import Any, NamedTuple

from msgspec.structs import replace

from rollfit.core.record import Note
from rollfit.core.wire import Json
from rollfit.fitting.exchanges import INSTRUCTION_ROLES, RESULT_ROLES
from rollfit.gateway.stages import Asked

_SEPARATOR = "\n\n"


class _Adaptation(NamedTuple):
    change: Callable[[Json], Json | None]  # gives None if the body has nothing to change
    word: str  # in the error of a server that refuses the body for this reason


def _without_effort(body: Json) -> Json | None:
    effort = body.get("reasoning_effort")
    if effort is None:
        return None
    body = {name: value for name, value in body.items() if name != "reasoning_effort"}
    variables = body.get("chat_template_kwargs") or {}
    if effort == "none" and isinstance(variables, dict):  # which also meant this
        body["chat_template_kwargs"] = {"enable_thinking": False, **variables}
    return body


def _with_system_folded(body: Json) -> Json | None:
    """Each later system message joins the message beside it.

    It stays in its place, and does not move to the front, so that turns still extend each other.
    """
    messages = body.get("messages")
    if not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
        return None
    folded = messages[:1]
    is_stand_in = False  # the last of them is a user message made here
    for message in messages[1:]:
        role = message.get("role")
        if role in INSTRUCTION_ROLES and folded[-1].get("role") == "assistant":
            folded.append({"role": "user", "content": message.get("content")})
            is_stand_in = True
        elif role in INSTRUCTION_ROLES or (role == "user" and is_stand_in):
            content = _joined(folded[-1].get("content"), message.get("content"))
            folded[-1] = folded[-1] | {"content": content}
            is_stand_in = is_stand_in and role != "user"
        elif role in RESULT_ROLES and is_stand_in:  # nothing may part a call from its results
            content = _joined(folded[-1].get("content"), message.get("content"))
            folded[-1] = message | {"content": content}
            is_stand_in = False
        else:
            folded.append(message)
            is_stand_in = False
    if folded == messages:
        return None
    return body | {"messages": folded}


def _joined(first: Any, second: Any) -> Any:
    if not first or not second:
        return first or second
    if isinstance(first, str) and isinstance(second, str):
        return first + _SEPARATOR + second
    return [*_as_parts(first), *_as_parts(second)]


def _as_parts(content: Any) -> list[Any]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}]


_ADAPTATIONS: dict[Note, _Adaptation] = {
    "system_folded": _Adaptation(_with_system_folded, word="system"),
    "effort_left_out": _Adaptation(_without_effort, word="effort"),
}


def adapted(asked: Asked, notes: Collection[Note]) -> Asked:
    for note in notes:
        if body := _ADAPTATIONS[note].change(asked.request.body):
            request = asked.request.with_body(body)
            asked = replace(asked, request=request, adaptations=(*asked.adaptations, note))
    return asked


def versions(asked: Asked) -> Iterator[Asked]:
    """The request as it is, and then with ever more of it adapted."""
    yield asked
    if asked.request.form != "chat":
        return
    possible = [note for note, each in _ADAPTATIONS.items() if each.change(asked.request.body)]
    for count in range(1, len(possible) + 1):
        for notes in combinations(possible, count):
            yield adapted(asked, notes)


def called_for(cause: str, body: Json) -> Note | None:
    """The adaptation that answers upstream's refusal of this body, if one does."""
    for note, adaptation in _ADAPTATIONS.items():
        if adaptation.word in cause.lower() and adaptation.change(body):
            return note
    return None
