"""Notice a call that quotes what its rollout was answered under another model name.

An opened rollout's model stands in for any unlisted name, so a grader that is called at the
agent's base URL is served by the policy. The trainer tells such a grade by this note.
"""

import re
from collections.abc import Iterable

from rollfit.core.record import Call
from rollfit.core.wire import Json
from rollfit.episode.history import END_OF_REASONING
from rollfit.fitting import texts

_MOST_NAMES = 4
_MOST_CHOICES = 4
_EXCERPT = 96  # characters
_EXCERPTS = 8

_ESCAPE = re.compile(r"\\+(u[0-9a-fA-F]{4}|[nrt])?")
_WORD = re.compile(r"[A-Za-z0-9]+|\S")

Excerpts = tuple[str, ...]  # a short answer whole, or pieces from a long one's start to its end


class Answers:
    """One attempt's latest answer under each name that its agent has asked for."""

    __slots__ = ("_by_name",)

    def __init__(self) -> None:
        self._by_name: dict[str | None, list[Excerpts]] = {}

    def remember(self, call: Call) -> None:
        if call.is_drop or call.mode == "judge":
            return
        written = [choice.text or "" for choice in call.choices[:_MOST_CHOICES]]
        # A server with no reasoning parser leaves the reasoning in the text.
        answers = [text.rpartition(END_OF_REASONING)[2].strip() for text in written]
        if not any(answers):
            return
        name = call.model_requested or call.model
        self._by_name.pop(name, None)
        if len(self._by_name) >= _MOST_NAMES:
            del self._by_name[next(iter(self._by_name))]
        self._by_name[name] = [_excerpts(answer) for answer in answers if answer]

    def under_other_names(self, name: str | None) -> list[Excerpts]:
        others = [answers for each, answers in self._by_name.items() if each != name]
        return [answer for answers in others for answer in answers]


def quotes_any(body: Json, answers: Iterable[Excerpts]) -> bool:
    prompt = _spaced(_words("\n".join(_prompt_texts(body))))
    return any(_quotes(prompt, answer) for answer in answers)


def _excerpts(answer: str) -> Excerpts:
    if len(answer) <= _EXCERPT:
        return (answer,)
    starts = [(len(answer) - _EXCERPT) * step // (_EXCERPTS - 1) for step in range(_EXCERPTS)]
    return tuple(answer[start : start + _EXCERPT] for start in starts)


def _quotes(prompt: str, answer: Excerpts) -> bool:
    if len(answer) == 1:
        return _spaced(_words(answer[0])) in prompt
    # An excerpt may begin and end in the middle of a word.
    found = [_spaced(_words(each)[1:-1] or _words(each)) in prompt for each in answer]
    # One piece from its middle may well be something that both took from the task.
    return found[0] or found[-1] or sum(found) > 1


def _prompt_texts(body: Json) -> list[str]:
    messages = body.get("messages")
    if not isinstance(messages, list):
        prompt = body.get("prompt")
        prompts = prompt if isinstance(prompt, list) else [prompt]
        messages = [{"content": each} for each in prompts if isinstance(each, str)]
    return [text for each in messages if isinstance(each, dict) for text in texts.texts(each)]


def _words(text: str) -> list[str]:
    """The same for a text and for its copy in JSON or a repr, however either is spaced."""
    text = _ESCAPE.sub(_unescaped, text)
    # This joins the two halves in which JSON escapes an emoji.
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return _WORD.findall(text)


def _unescaped(escape: re.Match[str]) -> str:
    code = escape[1]
    if code is None:
        return ""
    return chr(int(code[1:], 16)) if code.startswith("u") else " "


def _spaced(words: list[str]) -> str:
    """With a space at each end, so that only whole words match."""
    return f" {' '.join(words)} "
