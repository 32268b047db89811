"""What an agent sends again on every turn, and what has been worked out from it.

An agent resends its tools and its whole history. gateway/request/histories.py finds those of its
previous request in the bytes of the next, and gives the same objects again. A function that is
marked `derived_once` then runs once for each of them, and not once in each turn.

Nothing may change them, or anything in them. A copy is a plain dict or list, which remembers
nothing, so whatever cuts or adapts a request gets fresh results.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NoReturn, TypeVar

from msgspec import Raw

from rollfit.core.wire import Json

S = TypeVar("S")
T = TypeVar("T")

_MEDIA_WORDS = ("image", "audio", "video", "embeds")


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise TypeError("Later calls share this object. Change a copy.")


class Message(dict[str, Any]):
    """Or a tool. A request that has it again has the same ones before it."""

    __slots__ = ("derived",)

    def __init__(self, fields: Json) -> None:
        dict.__init__(self, fields)
        self.derived: dict[Hashable, Any] = {}

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse


class Written(list[Json]):
    """A list of messages or of tools, with its JSON."""

    __slots__ = ("derived", "json")

    def __init__(self, items: Iterable[Json], json: bytes) -> None:
        list.__init__(self, items)
        self.json = json
        self.derived: dict[Hashable, Any] = {}

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse


def derived_once(derive: Callable[[S], T]) -> Callable[[S], T]:
    """The result is shared as well. Threads need no lock, as a race only derives it twice."""

    def remembering(source: Any) -> T:
        derived = getattr(source, "derived", None)
        if derived is None:
            return derive(source)
        if derive not in derived:
            derived[derive] = derive(source)
        result: T = derived[derive]
        return result

    return remembering


def as_written(body: Json) -> Json:
    """For encoding: a list that has its JSON is not written again."""
    return {name: Raw(each.json) if type(each) is Written else each for name, each in body.items()}


def looks_like_media(messages: list[Json]) -> bool:
    """To vLLM even a text part is media, if it has a key such as `"image_url": null`."""
    contents = (message.get("content") for message in messages)
    parts = [part for content in contents if type(content) is list for part in content]
    keys = {key for part in parts if type(part) is dict for key in part}
    return any(word in key for key in keys for word in _MEDIA_WORDS)
