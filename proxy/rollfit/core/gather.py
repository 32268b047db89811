"""Add the chunks of a reply up."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from rollfit.core.reply import (
    Chunk,
    Generation,
    Logprob,
    Passage,
    PassageKind,
    Reply,
    ToolCall,
    Usage,
)
from rollfit.core.wire import Json, loads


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
            token_ids=self.token_ids,
            logprobs=self.logprobs,
            finish_reason=self.finish_reason,
            stop=self.stop,
            prompt_ids=self.prompt_ids,
        )
