"""Fit a completions request: each prompt that is too long loses its middle."""

from collections.abc import Generator, Iterator
from typing import Any

from rollfit.core.record import Cut
from rollfit.core.wire import Json
from rollfit.fitting.budget import Terms
from rollfit.fitting.counts import Count, TooMany
from rollfit.fitting.estimates import tokens_per_unit
from rollfit.fitting.plan import low_mark
from rollfit.fitting.result import Counts, Fitting, Unfit, clamp_reply
from rollfit.fitting.texts import GAP

_TextOrIds = str | list[int]

# What each try multiplies the high mark by, as in `trim`. There is one more try before the last,
# because a single density stands for the whole prompt, and the ends that stay may be far denser.
_SQUEEZES = (1.0, 0.85, 0.6, 0.35, 0.1, 0.0)


def fit_completions(body: Json, terms: Terms) -> Fitting:
    prompts = _read_prompts(body.get("prompt"))
    if not prompts:
        return clamp_reply(body, terms, counts=None)  # for upstream to refuse, in its own words

    asked: list[Count] = []
    forwarded: list[int] = []
    kept: list[_TextOrIds] = []
    for prompt in prompts:
        count = yield from _count(body, prompt, terms)
        if count is None:
            return clamp_reply(body, terms, counts=None)
        asked.append(count)
        # A bare prompt has no history to tell from its task, so only `all` may cut it.
        if terms.truncate == "all" and not terms.leaves_reply(count):
            prompt, count = yield from _shorten(body, prompt, count, terms)
        if terms.can_serve(count):
            kept.append(prompt)
            forwarded.append(count)

    if len(kept) < len(prompts):
        return Unfit(terms.limit, tuple(asked))
    counts = Counts(tuple(asked), tuple(forwarded))
    if kept == prompts:
        return clamp_reply(body, terms, counts)

    shortened = [i for i, prompt in enumerate(kept) if prompt is not prompts[i]]
    body = _with_prompts(body, kept)
    return clamp_reply(body, terms, counts, cut=Cut(shortened=shortened), task_cut=True)


def _read_prompts(value: Any) -> list[_TextOrIds] | None:
    """The prompts in a `prompt` field: text, ids, or a list of either. None if it is malformed."""
    if _is_prompt(value):
        return [value]
    if isinstance(value, list) and all(map(_is_prompt, value)):
        return value
    return None


def _with_prompts(body: Json, prompts: list[_TextOrIds]) -> Json:
    """The body with these prompts, in the shape in which the request gave its own."""
    if _is_prompt(body["prompt"]):
        return body | {"prompt": prompts[0]}
    return body | {"prompt": prompts}


def _is_prompt(value: Any) -> bool:
    if isinstance(value, list):
        return set(map(type, value)) == {int}
    return isinstance(value, str)


def _count(
    body: Json, prompt: _TextOrIds, terms: Terms
) -> Generator[Json, Count | None, Count | None]:
    if isinstance(prompt, list):
        return terms.after_server_cut(len(prompt))
    return terms.after_server_cut((yield body | {"prompt": prompt}))


def _shorten(
    body: Json, prompt: _TextOrIds, count: Count, terms: Terms
) -> Generator[Json, Count | None, tuple[_TextOrIds, Count]]:
    """The first version that leaves room for the reply, or else the shortest, with its count."""
    high_mark = terms.budget.high_mark
    if high_mark is None:
        return prompt, count

    best, best_count = prompt, count
    for version in _shorter_versions(prompt, count, high_mark):
        tokens = yield from _count(body, version, terms)
        if not isinstance(tokens, int):
            continue
        if isinstance(best_count, TooMany) or tokens < best_count:
            best, best_count = version, tokens
        if terms.leaves_reply(best_count):
            break
    return best, best_count


def _shorter_versions(prompt: _TextOrIds, count: Count, high_mark: int) -> Iterator[_TextOrIds]:
    """Ever shorter versions, each of them a fixed head and a tail.

    Lengths here are in the prompt's own units: characters or ids. The tail's start moves in
    strides, so that a growing prompt extends its last version until that fills the room. With
    room for 300, the head is 100 and the tail grows from 100 to 199, and then starts again.
    """
    density = tokens_per_unit(count, len(prompt))
    for squeeze in _SQUEEZES:
        room = int(high_mark * squeeze / density)
        head = max(1, int(low_mark(room, fixed=0)) // 2)
        stride = max(1, room - 2 * head)
        middle = max(0, len(prompt) - 2 * head)
        tail_start = head + middle // stride * stride
        if not head < tail_start < len(prompt):
            continue
        if isinstance(prompt, str):
            yield prompt[:head] + GAP + prompt[tail_start:]
        else:
            yield prompt[:head] + prompt[tail_start:]
