"""What a model answered, whichever engine served it and whichever API the agent spoke.

An engine decodes upstream's bytes once, into chunks. A stream is many chunks and a plain reply is
one, and a Gatherer adds them up to a Reply. The record and every API read only these types.

Prompt ids stay the JSON array that upstream sent. They are most of a reply's bytes, and nothing in
the gateway needs them as numbers.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Raw, Struct

from rollfit.core.wire import Json, loads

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
    # How many of its tokens each version of the weights sampled, where the server tells.
    stretches: Sequence[int] = ()
    routes: bytes | None = None  # its routed experts: a .npy file in base64, as a JSON string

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


# Adding chunks up


def gather(chunks: Iterable[Chunk], choices: int = 1) -> Reply:
    gatherer = Gatherer(choices)
    for chunk in chunks:
        gatherer.add(chunk)
    return gatherer.reply()


class Gatherer:
    """Everything that one upstream request has sent so far."""

    def __init__(self, choices: int) -> None:
        self.has_output = False
        self.is_aborted = False
        self._unfinished = choices
        self._choices: dict[int, _ChoiceSoFar] = {}
        self._id: str | None = None
        self._model: str | None = None
        self._created: int | None = None
        self._usage: Usage | None = None
        self._prompt_ids: bytes | None = None
        self._mark: Json | None = None

    @property
    def is_finished(self) -> bool:
        return self._unfinished <= 0

    @property
    def tokens(self) -> int:
        """Counted by their logprobs, since some servers give a stream's ids only at its end."""
        return sum([len(choice.logprobs) for choice in self._choices.values()])

    def add(self, chunk: Chunk) -> None:
        self._id = self._id or chunk.id
        self._model = self._model or chunk.model
        self._created = self._created or chunk.created
        self._prompt_ids = self._prompt_ids or chunk.prompt_ids
        self._mark = self._mark or chunk.mark
        self._usage = chunk.usage or self._usage
        for added in chunk.generations:
            choice = self._choices.get(added.index)
            if choice is None:
                choice = self._choices[added.index] = _ChoiceSoFar(added.index)
            if added.finish_reason and not choice.finish_reason:
                self._unfinished -= 1
            if added.finish_reason == "abort":
                self.is_aborted = True
            self.has_output = self.has_output or added.has_output
            choice.add(added)

    def reply(self) -> Reply:
        prompt_ids = self._prompt_ids
        if prompt_ids is None and 0 in self._choices:
            prompt_ids = self._choices[0].prompt_ids
        return Reply(
            generations=[self._choices[index].generation() for index in sorted(self._choices)],
            id=self._id,
            model=self._model,
            created=self._created,
            usage=self._usage or Usage(),
            prompt_ids=prompt_ids,
            mark=self._mark,
            is_finished=self.is_finished,
        )


@dataclass(slots=True)
class _ToolCallSoFar:
    id: str | None = None
    name: str = ""
    arguments: str = ""

    def is_followed_by(self, fragment: ToolCall) -> bool:
        """Whether a fragment with this call's index begins another call.

        Some gateways stream whole calls, all with the index 0 or with none. Some servers repeat
        the name in every fragment of one call, even with a new id, so neither alone is a sign.
        """
        if not (fragment.name and self.name):
            return False
        if fragment.name != self.name:
            return True
        has_new_id = bool(fragment.id and self.id and fragment.id != self.id)
        if has_new_id and (not fragment.arguments or _is_whole(fragment.arguments)):
            return True
        if has_new_id or fragment.arguments.lstrip().startswith("{"):
            return _is_whole(self.arguments)
        return False


def _is_whole(arguments: str) -> bool:
    if not arguments.rstrip().endswith("}"):
        return False
    try:
        loads(arguments)
    except ValueError:
        return False
    return True


@dataclass(slots=True)
class _ChoiceSoFar:
    index: int
    passages: list[tuple[PassageKind, list[str]]] = field(default_factory=list)
    tool_calls: list[_ToolCallSoFar] = field(default_factory=list)
    latest_by_index: dict[int | None, _ToolCallSoFar] = field(default_factory=dict)
    token_ids: list[int] | None = None
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: str | None = None
    stop: str | int | None = None
    prompt_ids: bytes | None = None
    stretches: Sequence[int] = ()
    routes: bytes | None = None

    def add(self, added: Generation) -> None:
        if added.token_ids is not None:
            if self.token_ids is None:
                self.token_ids = []
            self.token_ids += added.token_ids
        self._add_logprobs(added)
        for passage in added.passages:
            if not self.passages or self.passages[-1][0] != passage.kind:
                self.passages.append((passage.kind, []))
            self.passages[-1][1].append(passage.text)
        for fragment in added.tool_calls:
            self._add_fragment(fragment)
        self.finish_reason = added.finish_reason or self.finish_reason
        if added.stop is not None:
            self.stop = added.stop
        self.prompt_ids = self.prompt_ids or added.prompt_ids
        self.stretches = added.stretches or self.stretches
        self.routes = added.routes or self.routes

    def _add_logprobs(self, added: Generation) -> None:
        """A whole logprob keeps its chunk's bytes alive, which a long stream cannot afford."""
        if added.finish_reason:  # as in a plain reply
            self.logprobs += added.logprobs
        elif added.token_ids is None:  # the tokens may have to stand in for the ids
            self.logprobs += [Logprob(each.token, each.logprob) for each in added.logprobs]
        else:
            self.logprobs += [Logprob(None, each.logprob) for each in added.logprobs]

    def _add_fragment(self, fragment: ToolCall) -> None:
        call = self.latest_by_index.get(fragment.index)
        if call is None and fragment.index is None and not fragment.name and self.tool_calls:
            call = self.tool_calls[-1]  # only its first fragment had an index
        if call is None or call.is_followed_by(fragment):
            call = self.latest_by_index[fragment.index] = _ToolCallSoFar()
            self.tool_calls.append(call)
        call.id = fragment.id or call.id
        call.name = fragment.name or call.name
        call.arguments += fragment.arguments

    def generation(self) -> Generation:
        return Generation(
            index=self.index,
            passages=[Passage(kind, "".join(pieces)) for kind, pieces in self.passages],
            tool_calls=[ToolCall(call.id, call.name, call.arguments) for call in self.tool_calls],
            token_ids=None if self.token_ids is None else self.token_ids.copy(),
            logprobs=self.logprobs.copy(),
            finish_reason=self.finish_reason,
            stop=self.stop,
            prompt_ids=self.prompt_ids,
            stretches=self.stretches,
            routes=self.routes,
        )
