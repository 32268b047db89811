"""The order of events that both APIs expect: each block opens, grows and closes in turn."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from rollfit.apis.translation.reply import tool_calls
from rollfit.core.gather import gather
from rollfit.core.reply import Chunk, Logprob, Passage, PassageKind, Reply, ToolCall


class BlockStream(ABC):
    """A block is a passage or a tool call.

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

    def sampled(self, logprobs: Sequence[Logprob]) -> None:  # noqa: B027
        """For an API that shows them. Whoever keeps one keeps its whole chunk alive."""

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
