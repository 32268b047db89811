"""Let work in a thread stop once nobody waits for it. A thread cannot be stopped from outside."""

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar, copy_context
from threading import Event
from typing import TypeVar

T = TypeVar("T")

_abandoned: ContextVar[Event | None] = ContextVar("abandoned", default=None)


class Abandoned(BaseException):
    """Like a cancellation, it passes every handler for a malformed request."""


def run(job: Callable[[], T], abandoned: Event) -> T:
    """Once the event is set, the job ends at its next `check`."""
    context = copy_context()
    context.run(_abandoned.set, abandoned)
    return context.run(job)


def check() -> None:
    abandoned = _abandoned.get()
    if abandoned and abandoned.is_set():
        raise Abandoned


def checked(items: Iterable[T]) -> Iterable[T]:
    """The same items, with a check before each. That costs nothing outside `run`."""
    if abandoned := _abandoned.get():
        return _until(abandoned, items)
    return items


def _until(abandoned: Event, items: Iterable[T]) -> Iterator[T]:
    for item in items:
        if abandoned.is_set():
            raise Abandoned
        yield item
