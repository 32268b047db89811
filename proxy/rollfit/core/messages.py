"""A message that its agent sends again on every turn, and what has been worked out from it.

An agent resends its whole history. gateway/histories.py finds the messages of its previous request
in the bytes of the next, and gives the same objects again. A function of one message that is marked
`once_per_message` then runs once in a rollout, and not once in each turn. A request's
tools are shared in the same way.

Nothing may change such a message, or anything in it. A copy is a plain dict, which remembers
nothing, so whatever cuts or adapts a message gets fresh results for it.
"""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, NoReturn, TypeVar

from msgspec import Raw

from rollfit.core.wire import Json

T = TypeVar("T")


class Message(dict[str, Any]):
    """It is only ever given again after the same messages as the first time."""

    __slots__ = ("derived", "json")

    def __init__(self, fields: Json, json: Raw | None = None) -> None:
        super().__init__(fields)
        self.json = json  # as the agent wrote it; None if it is a translation
        self.derived: dict[Hashable, Any] = {}

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("Later calls share this message. Change a copy.")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse


def once_per_message(derive: Callable[[Json], T]) -> Callable[[Json], T]:
    """The result is shared as well. Threads need no lock, as a race only derives it twice."""

    @wraps(derive)
    def remembering(message: Json) -> T:
        if type(message) is not Message:
            return derive(message)
        try:
            result: T = message.derived[derive]
        except KeyError:
            result = message.derived[derive] = derive(message)
        return result

    return remembering


def as_written(body: Json) -> Json:
    """For encoding: each message that is still as its agent wrote it is those bytes."""
    messages = body.get("messages")
    if type(messages) is not list:
        return body
    written = [each.json or each if type(each) is Message else each for each in messages]
    return body | {"messages": written}
