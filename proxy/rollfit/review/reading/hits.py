"""Find a text in what a model wrote: in its replies, its reasoning and its tool calls.

What is searched is the text that the server gave, which every record has, with or without
--store-text. A reply that came as ids alone is decoded.
"""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from rollfit.review.reading.detokenizing import Detokenizers
from rollfit.store.browser import Browser
from rollfit.store.replies import Replies, WrittenChoice

_CONTEXT = 80  # characters on each side
_JSON_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')


class Excerpt(NamedTuple):
    """A marked stretch of a text, and a little of what is around it."""

    before: str
    marked: str
    after: str


class Hit(NamedTuple):
    """The first place in one part of a reply that has the text."""

    turn: int  # from 1
    part: str  # "reply", "reasoning" or "tool call"
    excerpt: Excerpt
    times: int  # that this part has the text


def excerpt(text: str, start: int, stop: int) -> Excerpt:
    before = text[max(start - _CONTEXT, 0) : start]
    after = text[stop : stop + _CONTEXT]
    if start > _CONTEXT:
        before = f"…{before}"
    if stop + _CONTEXT < len(text):
        after = f"{after}…"
    return Excerpt(before, text[start:stop], after)


def _fold(text: str) -> str:
    """Turkish pairs its two letters I otherwise than `casefold` does, so all four are one here."""
    dotted, dotless = "\u0130", "\u0131"
    return text.replace(dotted, "i").replace(dotless, "i").casefold()


def places(text: str, wanted: str) -> Iterator[tuple[int, int]]:
    """The start and the stop of each place at which `text` has `wanted`, in any letter case."""
    folded, wanted = _fold(text), _fold(wanted)
    # Folding makes some letters longer, as "ß" becomes "ss". These are their offsets afterwards.
    offsets: Sequence[int] = range(len(text) + 1)
    if len(folded) != len(text):
        offsets = [0, *accumulate(len(_fold(letter)) for letter in text)]
    for found in re.finditer(re.escape(wanted), folded):
        yield bisect_right(offsets, found.start()) - 1, bisect_left(offsets, found.end())


def spelling_in(text: str, wanted: str) -> str | None:
    """How a reply's tokens spell `wanted`, if they have it. A tool call has JSON's escapes."""
    escaped = (json.dumps(wanted, ensure_ascii=is_ascii)[1:-1] for is_ascii in (False, True))
    return next((each for each in (wanted, *escaped) if any(places(text, each))), None)


class Finder:
    """Looks for one text in the agent's replies, or else in those of its judges."""

    def __init__(self, text: str, in_judges: bool, detokenizers: Detokenizers) -> None:
        self.problems: set[str] = set()  # why some replies could not be searched
        self._folded = _fold(text)
        self._in_judges = in_judges
        self._detokenizers = detokenizers

    def hits(self, browser: Browser, calls: Sequence[Replies]) -> Iterator[Hit]:
        for turn, call in enumerate(calls, 1):
            # A placeholder is rollfit's own text.
            if call.placeholder or (call.mode == "judge") != self._in_judges:
                continue
            for choice in call.choices:
                for part, text in self._parts(browser, call, choice):
                    if times := _fold(text).count(self._folded):
                        first = next(places(text, self._folded))
                        yield Hit(turn, part, excerpt(text, *first), times)

    def _parts(
        self, browser: Browser, call: Replies, choice: WrittenChoice
    ) -> Iterator[tuple[str, str]]:
        if choice.reasoning:
            yield "reasoning", choice.reasoning
        if choice.text:
            yield "reply", choice.text
        for tool_call in choice.tool_calls or ():
            written = f"{tool_call.function.name} {tool_call.function.arguments}"
            # A person may type `print("a")`, or paste `print(\"a\")` from the turn's page.
            plain = _JSON_ESCAPES.sub(lambda escapes: _unescaped(escapes[0]), written)
            yield "tool call", plain if self._folded in _fold(plain) else written
        if not (choice.reasoning or choice.text or choice.tool_calls):
            yield "reply", self._decoded(browser, call, choice.ids)

    def _decoded(self, browser: Browser, call: Replies, ids: list[int]) -> str:
        if len(ids) <= 1:  # the end token alone has no text
            return ""
        name = self._detokenizers.name_for(browser, call)
        loaded = self._detokenizers.load(name) if name else "the calls name no model"
        if isinstance(loaded, str):
            self.problems.add(
                f"Replies that came as ids alone were not searched: {loaded}. "
                "Give --tokenizer the model's hub id or folder."
            )
            return ""
        return loaded.text(ids)


@lru_cache(256)
def _unescaped(escapes: str) -> str:
    return str(json.loads(f'"{escapes}"'))
