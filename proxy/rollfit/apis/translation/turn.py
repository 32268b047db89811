"""The assistant's turn, gathered from a chat reply or from its chunks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from rollfit.apis.translation.prompt import present
from rollfit.core.wire import Json, loads


@dataclass
class Passage:
    """An unbroken run of reasoning, or of text."""

    kind: Literal["reasoning", "text"]
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass
class ToolCall:
    id: str
    name: str = ""
    arguments: str = ""


class Turn:
    def __init__(self) -> None:
        self.suffix = ""  # the chat id without `chatcmpl-`; a placeholder's starts with `drop-`
        self.model = ""
        self.created = 0
        self.passages: list[Passage] = []
        self.calls: dict[int, ToolCall] = {}
        self.finish_reason: str | None = None
        self.stop_text: str | None = None
        self.usage: Json = {}
        self.prompt_token_ids: list[int] | None = None
        self.token_ids: list[int] = []
        self.logprobs: list[Json] = []
        self.rollfit: Json | None = None

    @classmethod
    def of(cls, reply: bytes) -> "Turn":
        turn = cls()
        turn.passages = turn.read(loads(reply))
        return turn

    def read(self, body: Json) -> list[Passage]:
        """Take in a reply or a chunk, all but its passages, which are returned."""
        self.suffix = self.suffix or str(body.get("id") or "").removeprefix("chatcmpl-")
        self.model = self.model or body.get("model") or ""
        self.created = self.created or body.get("created") or 0
        self.usage = body.get("usage") or self.usage
        self.rollfit = body.get("rollfit") or self.rollfit
        self.prompt_token_ids = self.prompt_token_ids or body.get("prompt_token_ids")
        choice = (body.get("choices") or [{}])[0]
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        if isinstance(choice.get("stop_reason"), str):
            self.stop_text = choice["stop_reason"]
        self.token_ids += choice.get("token_ids") or []
        self.logprobs += (choice.get("logprobs") or {}).get("content") or []
        message = choice.get("message") or choice.get("delta") or {}
        for position, call in enumerate(message.get("tool_calls") or []):
            # Only a fragment's index counts: gateways leave null or 0 on each whole call.
            self._read_call((call.get("index") or 0) if "delta" in choice else position, call)
        passages = []
        if reasoning := message.get("reasoning") or message.get("reasoning_content"):
            passages.append(Passage("reasoning", [reasoning]))
        if text := message.get("content"):
            passages.append(Passage("text", [text]))
        return passages

    def _read_call(self, index: int, fragment: Json) -> None:
        call = self.calls.setdefault(index, ToolCall(f"call_{self.suffix}_{index}"))
        function = fragment.get("function") or {}
        call.id = fragment.get("id") or call.id
        call.name = function.get("name") or call.name
        call.arguments += function.get("arguments") or ""

    @property
    def is_placeholder(self) -> bool:
        return bool(self.rollfit and self.rollfit.get("is_drop"))

    @property
    def prompt_tokens(self) -> int:
        return self.usage.get("prompt_tokens") or len(self.prompt_token_ids or [])

    @property
    def reply_tokens(self) -> int:
        return self.usage.get("completion_tokens") or len(self.token_ids)

    @property
    def cached_tokens(self) -> int:
        return (self.usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0

    @property
    def reasoning_tokens(self) -> int:
        return (self.usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0

    def training_fields(self) -> Json:
        """What neither API has a place for, under the record's names."""
        fields = {
            "prompt_token_ids": self.prompt_token_ids,
            "token_ids": self.token_ids or None,
            "logprobs": [entry.get("logprob") for entry in self.logprobs] or None,
            "rollfit": self.rollfit,
        }
        return present(fields)


class TurnStream(ABC):
    """The order of events that both APIs expect: each block opens, grows and closes in turn.

    Tool calls are held until the end. Chat may interleave their fragments with each other and
    with text, and only then is it known whether their arguments were cut off.
    """

    keep_alive: bytes  # sent for a chunk that has nothing to show yet

    def __init__(self) -> None:
        self.turn = Turn()
        self._begun = False

    def chunk(self, data: bytes) -> bytes:
        return b"".join(self._events(loads(data))) or self.keep_alive

    def usage(self, data: bytes) -> bytes:
        self.turn.read(loads(data))
        return b""

    def done(self) -> bytes:
        events = [self.begin_once(), self._close(len(self.turn.passages) - 1)]
        for index, call in enumerate(self.turn.calls.values(), len(self.turn.passages)):
            events.append(self.call(index, call))
        return b"".join([*events, self.end()])

    def begin_once(self) -> bytes:
        begun, self._begun = self._begun, True
        return b"" if begun else self.begin()

    def _events(self, chunk: Json) -> Iterator[bytes]:
        passages = self.turn.passages
        arrived = self.turn.read(chunk)
        yield self.begin_once()
        for new in arrived:
            if not passages or passages[-1].kind != new.kind:
                passages.append(Passage(new.kind))
                yield self._close(len(passages) - 2)
                yield self.open(len(passages) - 1, passages[-1])
            passages[-1].pieces += new.pieces
            yield self.grow(len(passages) - 1, new)

    def _close(self, index: int) -> bytes:
        return self.close(index, self.turn.passages[index]) if index >= 0 else b""

    @abstractmethod
    def begin(self) -> bytes: ...

    @abstractmethod
    def open(self, index: int, passage: Passage) -> bytes: ...

    @abstractmethod
    def grow(self, index: int, addition: Passage) -> bytes: ...

    @abstractmethod
    def close(self, index: int, passage: Passage) -> bytes: ...

    @abstractmethod
    def call(self, index: int, call: ToolCall) -> bytes: ...

    @abstractmethod
    def end(self) -> bytes: ...
