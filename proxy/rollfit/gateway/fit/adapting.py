"""What harnesses send and some chat templates refuse, and how it is served all the same.

A request is adapted only once the template has refused it as written: here while it is counted,
or else upstream.
"""

from collections.abc import Callable, Collection, Iterator
from itertools import combinations
from typing import NamedTuple

from msgspec.structs import replace

from rollfit.core.record import Note
from rollfit.core.wire import Json
from rollfit.fitting.folding import with_system_folded
from rollfit.gateway.stages import Asked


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


_ADAPTATIONS: dict[Note, _Adaptation] = {
    "system_folded": _Adaptation(with_system_folded, word="system"),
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
