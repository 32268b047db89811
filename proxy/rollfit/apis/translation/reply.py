"""How both APIs write a reply: whole, or as a stream of blocks. Neither has several choices."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from msgspec import Raw
from msgspec.structs import replace

from rollfit.apis.translation.prompt import present
from rollfit.core.reply import (
    Chunk,
    Generation,
    Logprob,
    Passage,
    PassageKind,
    Reply,
    ToolCall,
    gather,
)
from rollfit.core.wire import Json, dumps, loads


class PlainWriter:
    """Writes nothing until it has the whole reply."""

    def __init__(self, translate: Callable[[Reply], Json]) -> None:
        self._translate = translate

    def chunk(self, chunk: Chunk) -> bytes:
        return b""

    def end(self, reply: Reply) -> bytes:
        return dumps(self._translate(reply))


def only_choice(reply: Reply) -> Generation:
    if not reply.generations:
        return Generation()
    return reply.generations[0]


def id_suffix(reply: Reply) -> str:
    """The chat id without `chatcmpl-`. A placeholder's starts with `drop-`."""
    return (reply.id or "").removeprefix("chatcmpl-")


def tool_calls(reply: Reply) -> list[ToolCall]:
    """The reply's calls, each with an id, which both APIs require."""
    return [
        replace(call, id=call.id or f"call_{id_suffix(reply)}_{position}")
        for position, call in enumerate(only_choice(reply).tool_calls)
    ]


def arguments_object(call: ToolCall) -> Json | None:
    """The call's arguments. None if the model did not write a JSON object."""
    try:
        arguments = loads(call.arguments or "{}")
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


def training_fields(reply: Reply) -> Json:
    """The ids and logprobs, for which neither API has a field, under the record's names."""
    choice = only_choice(reply)
    fields = {
        "prompt_token_ids": reply.prompt_ids and Raw(reply.prompt_ids),
        "token_ids": choice.token_ids or None,
        "logprobs": [each.logprob for each in choice.logprobs] or None,
        "rollfit": reply.mark,
    }
    return present(fields)


class BlockStream(ABC):
    """A stream in which each block opens, grows and closes before the next one opens.

    A block is a passage or a tool call. A subclass writes its API's events for each of these steps.

    Tool calls are held until the end. Chat may interleave their fragments with each other and
    with text, and only then is it known whether their arguments were cut off.
    """

    keep_alive: bytes  # sent for a chunk that has nothing to show yet

    def __init__(self) -> None:
        # The first chunk, which names the reply and the model. At the end, the whole reply.
        self.reply = Reply()
        self._has_begun = False
        self._closed = 0  # blocks so far, and so the index of the open one
        self._open_kind: PassageKind | None = None
        self._open_pieces: list[str] = []

    def chunk(self, chunk: Chunk) -> bytes:
        if chunk.is_only_usage:
            return b""
        if not self._has_begun:
            self.reply = gather([chunk])
        events = [self.begin_once()]
        for added in chunk.generations[:1]:
            self.sampled(added.logprobs)
            events += map(self._add, added.passages)
        return b"".join(events) or self.keep_alive

    def end(self, reply: Reply) -> bytes:
        self.reply = reply
        events = [self.begin_once(), self._close_passage()]
        for index, call in enumerate(tool_calls(reply), self._closed):
            events.append(self.call(index, call))
        events.append(self.finish())
        return b"".join(events)

    def ping(self) -> bytes:
        """An event where there can be one, since some clients time the gaps between events."""
        if self._open_kind is None:
            return self.keep_alive
        return self.grow(self._closed, Passage(self._open_kind, ""))

    def sampled(self, logprobs: Sequence[Logprob]) -> None:  # noqa: B027
        """Take each chunk's logprobs. Copy what is needed: a Logprob keeps its chunk in memory."""

    def begin_once(self) -> bytes:
        if self._has_begun:
            return b""
        self._has_begun = True
        return self.begin()

    def _add(self, addition: Passage) -> bytes:
        events = b""
        if addition.kind != self._open_kind:
            events += self._close_passage()
            events += self.open(self._closed, Passage(addition.kind, ""))
            self._open_kind = addition.kind
        self._open_pieces.append(addition.text)
        return events + self.grow(self._closed, addition)

    def _close_passage(self) -> bytes:
        if self._open_kind is None:
            return b""
        events = self.close(self._closed, Passage(self._open_kind, "".join(self._open_pieces)))
        self._closed += 1
        self._open_kind = None
        self._open_pieces = []
        return events

    @abstractmethod
    def begin(self) -> bytes: ...

    @abstractmethod
    def open(self, index: int, empty: Passage) -> bytes: ...

    @abstractmethod
    def grow(self, index: int, addition: Passage) -> bytes: ...

    @abstractmethod
    def close(self, index: int, passage: Passage) -> bytes: ...

    @abstractmethod
    def call(self, index: int, call: ToolCall) -> bytes: ...

    @abstractmethod
    def finish(self) -> bytes: ...
