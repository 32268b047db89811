"""What a model answered, whichever engine served it and whichever API the agent spoke.

An engine decodes upstream's bytes once, into chunks. A stream is many chunks and a plain reply is
one, and gather.py adds them up to a Reply. The record and every API read only these types.

Prompt ids stay the JSON array that upstream sent. They are most of a reply's bytes, and nothing in
the gateway needs them as numbers.
"""

from collections.abc import Sequence
from typing import Literal

from msgspec import Raw, Struct

from rollfit.core.wire import Json

NULL = Raw(b"null")

PassageKind = Literal["reasoning", "text"]


class Logprob(Struct, frozen=True, gc=False):
    """One token's logprob, under OpenAI's names. The last two are rarely wanted, and stay JSON.

    A streamed Reply keeps only the numbers. Whoever wants more takes it from the chunks.
    """

    token: str | None = None
    logprob: float | None = None  # None if it was not finite
    bytes: Raw = NULL
    top_logprobs: Raw = NULL


class Usage(Struct, frozen=True, gc=False):
    prompt_tokens: int | None = None
    reply_tokens: int | None = None
    cached_tokens: int = 0
    reasoning_tokens: int = 0


class Passage(Struct, frozen=True, gc=False):
    """An unbroken run of reasoning, or of text."""

    kind: PassageKind
    text: str


class ToolCall(Struct, frozen=True, gc=False):
    """A whole call, or in a delta perhaps a fragment of one."""

    id: str | None = None
    name: str = ""
    arguments: str = ""
    index: int | None = None  # which of its choice's calls a fragment continues


class Generation(Struct, frozen=True, gc=False):
    """What the model wrote for one choice. In a chunk, it is only what that chunk adds."""

    index: int = 0
    passages: Sequence[Passage] = ()
    tool_calls: Sequence[ToolCall] = ()
    token_ids: list[int] | None = None
    logprobs: Sequence[Logprob] = ()
    finish_reason: str | None = None  # OpenAI's, or `abort` or `error`
    stop: str | int | None = None  # the request's stop string or stop token that ended it
    prompt_ids: bytes | None = None  # where each choice has its own, as in completions

    @property
    def has_output(self) -> bool:
        return bool(self.token_ids or self.logprobs or self.passages or self.tool_calls)

    @property
    def has_a_logprob_per_token(self) -> bool:
        if self.token_ids is None:
            return bool(self.logprobs)
        return len(self.logprobs) == len(self.token_ids)

    def joined(self, kind: PassageKind) -> str:
        return "".join([passage.text for passage in self.passages if passage.kind == kind])


class Chunk(Struct, frozen=True, gc=False):
    """One event of a stream, or the whole of a plain reply."""

    data: bytes  # the same in OpenAI's shape, as valid JSON, for the APIs that relay it
    generations: Sequence[Generation] = ()
    id: str | None = None
    model: str | None = None
    created: int | None = None
    usage: Usage | None = None
    prompt_ids: bytes | None = None
    mark: Json | None = None  # a placeholder's `rollfit` field

    @property
    def is_only_usage(self) -> bool:
        return self.usage is not None and not self.generations


class Reply(Struct, frozen=True, gc=False):
    """All the chunks of one request, added up. It may have broken off."""

    generations: Sequence[Generation] = ()
    id: str | None = None
    model: str | None = None
    created: int | None = None
    usage: Usage = Usage()
    prompt_ids: bytes | None = None  # of the first prompt
    mark: Json | None = None
    is_finished: bool = False  # every choice that was asked for has its finish reason

    @property
    def prompt_tokens(self) -> int:
        if self.usage.prompt_tokens:
            return self.usage.prompt_tokens
        if not self.prompt_ids or not self.prompt_ids.strip(b"[] \t\r\n"):
            return 0
        return self.prompt_ids.count(b",") + 1

    @property
    def reply_ids(self) -> int:
        """The number of ids that came, which may be fewer than were sampled."""
        return sum([len(generation.token_ids or ()) for generation in self.generations])

    @property
    def reply_tokens(self) -> int:
        return max(self.reply_ids, self.usage.reply_tokens or 0)

    @property
    def is_empty(self) -> bool:
        """A choice has no token at all. A lone end token is a token, even with its id stripped."""
        outputs = [generation.has_output for generation in self.generations]
        if any(generation.token_ids is not None for generation in self.generations):
            return not all(outputs)
        if outputs and self.usage.reply_tokens:
            return False
        return not any(outputs)
