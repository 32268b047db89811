"""Checked reading of a client's JSON. Every refusal names its field and what to do instead."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from rollfit.core.errors import HttpError
from rollfit.core.record import Note
from rollfit.core.wire import Json

T = TypeVar("T")

_KINDS: dict[type, str] = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    list: "an array",
    dict: "an object",
}


def _shown(text: str) -> str:
    """A client's word, short and printable: messages reach logs and records."""
    return ascii(text[:64])[1:-1]


class Fields:
    """One object of a request. It remembers what was read, so that close() can refuse the rest.

    A null field is an absent one, since SDKs send either. All the objects of one request share
    their `notes`.
    """

    __slots__ = ("_path", "_read", "notes", "raw")

    def __init__(self, value: Any, path: str = "", notes: set[Note] | None = None) -> None:
        if not isinstance(value, dict):
            message = f"`{path or 'body'}` must be an object."
            raise HttpError(400, message, code="invalid_value", param=path or None)
        self.raw: Json = value
        self._path = path
        self._read: set[str] = set()
        self.notes: set[Note] = set() if notes is None else notes

    def note(self, note: Note) -> None:
        self.notes.add(note)

    def _at(self, name: str) -> str:
        return f"{self._path}.{name}" if self._path else name

    def invalid(self, name: str, problem: str, code: str = "invalid_value") -> HttpError:
        path = self._at(_shown(name))
        return HttpError(400, f"`{path}` {problem}", code=code, param=path)

    def unsupported(self, name: str, remedy: str) -> HttpError:
        return self.invalid(name, f"is not supported by rollfit. {remedy}", "unsupported_parameter")

    def any(self, name: str) -> Any:
        self._read.add(name)
        return self.raw.get(name)

    def get(self, name: str, kind: type[T]) -> T | None:
        value: T | None = self.any(name)
        if value is None or type(value) is kind or (kind is float and type(value) is int):
            return value
        if kind is not int and isinstance(value, kind):  # True is an int to Python, but not to JSON
            return value
        raise self.invalid(name, f"must be {_KINDS[kind]}.")

    def need(self, name: str, kind: type[T]) -> T:
        value = self.get(name, kind)
        if value is None:
            problem = f"is required, and must be {_KINDS[kind]}."
            raise self.invalid(name, problem, "missing_required_parameter")
        return value

    def one_of(
        self, name: str, allowed: Collection[str], remedy: str = "", default: str | None = None
    ) -> str:
        if default is None:
            value = self.need(name, str)
        else:
            value = self.get(name, str) or default
        if value in allowed:
            return value
        problem = f"is '{_shown(value)}', but rollfit supports only: {', '.join(allowed)}. {remedy}"
        raise self.invalid(name, problem.rstrip(), "unsupported_value")

    def strings(self, name: str) -> list[str]:
        values = self.get(name, list) or []
        if not all(isinstance(value, str) for value in values):
            raise self.invalid(name, "must be an array of strings.")
        return values

    def child(self, name: str) -> "Fields":
        """The object under `name`, or an empty one."""
        return Fields(self.get(name, dict) or {}, self._at(name), self.notes)

    def children(self, name: str) -> list["Fields"]:
        path, values = self._at(name), self.get(name, list) or []
        return [Fields(value, f"{path}[{at}]", self.notes) for at, value in enumerate(values)]

    def child_at(self, name: str, position: int, notes: set[Note] | None = None) -> "Fields":
        """One of `children`. With `notes`, its own are kept apart from the request's."""
        path = f"{self._at(name)}[{position}]"
        return Fields(self.raw[name][position], path, self.notes if notes is None else notes)

    def blocks(self, name: str, text_type: str) -> list["Fields"]:
        """Required content, where a string is short for one block of type `text_type`."""
        value = self.any(name)
        if isinstance(value, str):
            return [Fields({"type": text_type, "text": value}, self._at(name), self.notes)]
        if not isinstance(value, list):
            raise self.invalid(name, "must be a string or an array.")
        return self.children(name)

    def refuse(self, remedies: Mapping[str, str]) -> None:
        """Refuse each of these fields, unless it is false or empty and so asks for nothing."""
        for name, remedy in remedies.items():
            if self.any(name):
                raise self.unsupported(name, remedy)

    def close(self, *without_effect: str) -> None:
        """Refuse what was not read. docs/agents.md lists every field that is `without_effect`."""
        for name, value in self.raw.items():
            if value is not None and name not in self._read and name not in without_effect:
                problem = "is not a field that rollfit knows here. Correct it or leave it out."
                raise self.invalid(name, problem, "unknown_parameter")
