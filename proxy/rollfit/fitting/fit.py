"""Fit a request to its budget: lower the reply's limit first, cut the prompt second, drop last.

Fitting needs exact counts but does no I/O. It yields each request that it wants counted, and is
sent the count, or None if there is none to be had, or UNBOUNDED if it is only known to be huge.
"""

import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from rollfit.core.record import Cut, Outcome
from rollfit.core.request import Form
from rollfit.core.wire import Json, whole_number
from rollfit.fitting import texts
from rollfit.fitting.budget import UNBOUNDED, Budget, ReplyLimit
from rollfit.fitting.exchanges import chars_by_source
from rollfit.fitting.replay import low_mark
from rollfit.fitting.texts import Measure
from rollfit.fitting.trim import Trimmed, Trimmer, cap_observations, coarse

Truncate = Literal["all", "history", "off"]
Prompt = str | list[int]


@dataclass(frozen=True, slots=True)
class Fit:
    outcome: Outcome
    body: Json  # to forward, unless dropped
    limit: ReplyLimit
    # One count per prompt; empty if the request could not be counted, or is not forwarded.
    original: list[int] = field(default_factory=list)
    forwarded: list[int] = field(default_factory=list)
    cut: Cut | None = None
    task_cut: bool = False
    first_turn_too_long: bool = False


@dataclass(frozen=True, slots=True)
class _Prompts:
    """What became of the prompt side. `forwarded` is empty if nothing could be made to fit."""

    original: list[int]
    forwarded: list[int]
    changes: Json = field(default_factory=dict)
    cut: Cut | None = None
    task_cut: bool = False
    first_turn_too_long: bool = False


Fitting = Generator[Json, int | None, Fit]


def step(fitting: Fitting, count: int | None) -> Json | Fit:
    """Send the last count (None to begin); get the next request to count, or the result."""
    try:
        return fitting.send(count)
    except StopIteration as stop:
        result: Fit = stop.value
        return result


def run(fitting: Fitting, count: Callable[[Json], int | None]) -> Fit:
    """Drive a fitting with a counter that needs no await."""
    result = step(fitting, None)
    while not isinstance(result, Fit):
        result = step(fitting, count(result))
    return result


def fit(
    body: Json, form: Form, budget: Budget, truncate: Truncate, measure: Measure | None
) -> Fitting:
    """`measure` estimates the tokens of a bare text; without it, characters choose the cut."""
    limit = ReplyLimit.of(body, form, budget)
    most = budget.prompt_limit(limit.least_room(budget))
    prompts = None
    if not _server_decides(body):
        side = _fit_chat if form == "chat" else _fit_completions
        prompts = yield from side(body, budget, most, truncate, measure)
    prompts = prompts or _Prompts([], [])
    if prompts.original and not prompts.forwarded:
        first_turn = prompts.first_turn_too_long
        return Fit("dropped", body, limit, prompts.original, first_turn_too_long=first_turn)
    room = budget.window - max(prompts.forwarded, default=0)
    limit = limit.within(room) if prompts.forwarded else limit
    clamp = limit.changes(body, room)
    return Fit(
        "truncated" if prompts.cut else "clamped" if clamp else "passed",
        body | prompts.changes | clamp,
        limit,
        prompts.original,
        prompts.forwarded,
        prompts.cut,
        prompts.task_cut,
        prompts.first_turn_too_long,
    )


def _server_decides(body: Json) -> bool:
    """Fields with which the prompt that vLLM runs is not the one written in the request."""
    transfer = body.get("kv_transfer_params")
    has_ids = isinstance(transfer, dict) and transfer.get("prompt_token_ids") is not None
    fills_window = (whole_number(body.get("truncate_prompt_tokens")) or 0) < 0
    return has_ids or fills_window or body.get("prompt_embeds") is not None


def _count(body: Json, changes: Json) -> Generator[Json, int | None, int | None]:
    prompt = changes.get("prompt")
    count = len(prompt) if isinstance(prompt, list) else (yield body | changes)
    own_cut = whole_number(body.get("truncate_prompt_tokens"))
    return min(count, own_cut) if count and own_cut else count


def _by_characters(chars: int, tokens: int) -> Measure:
    density = coarse(tokens / max(chars, 1)) if tokens < UNBOUNDED else 1 / 3
    return lambda text: math.ceil(len(text) * density)


def _fit_chat(
    body: Json, budget: Budget, most: int, truncate: Truncate, measure: Measure | None
) -> Generator[Json, int | None, _Prompts | None]:
    asked = body.get("messages")
    if not (isinstance(asked, list) and asked and all(isinstance(m, dict) for m in asked)):
        return None
    original = count = yield from _count(body, {})
    if original is None:
        return None
    if original <= most and not budget.observation_cap:
        return _Prompts([original], [original])
    measure = measure or _by_characters(sum(chars_by_source(body).values()), original)
    messages = asked
    if budget.observation_cap:
        messages = cap_observations(asked, budget.observation_cap, measure)
    if messages != asked:
        count = yield from _count(body, {"messages": messages})
    whole = Trimmed(dict(enumerate(messages)))
    tried = [(count, whole)]
    first_turn = False
    if count is None or count > most:
        trimmer = Trimmer(messages, measure)
        first_turn = not trimmer.exchanges
        if truncate != "off":
            yield from _try_cuts(body, trimmer, tried, budget, most, truncate)
    # Failing a cut that leaves the minimum reply, take any that leaves a token, sparing the task.
    usable = [(n, c) for n, c in tried if n is not None and n <= budget.prompt_limit(1)]
    if not usable:
        return _Prompts([original], [], first_turn_too_long=first_turn)
    count, best = min(usable, key=lambda pair: (pair[0] > most, pair[1].task_cut, pair[0]))
    kept = list(best.kept.values())
    if kept == asked:
        return _Prompts([original], [count], first_turn_too_long=first_turn)
    cut = best.describe(asked)
    return _Prompts([original], [count], {"messages": kept}, cut, best.task_cut, first_turn)


def _try_cuts(
    body: Json,
    trimmer: Trimmer,
    tried: list[tuple[int | None, Trimmed]],
    budget: Budget,
    most: int,
    truncate: Truncate,
) -> Generator[Json, int | None, None]:
    """Add counted candidates to `tried`, which holds the whole, until one is within `most`."""
    count, whole = tried[0]
    opening, first = count, None
    if trimmer.exchanges:
        messages = list(whole.kept.values())
        opening = yield body | {"messages": messages[: trimmer.opening.stop]}
        first = yield body | {"messages": messages[: trimmer.exchanges[0].stop]}
    trimmer.calibrate(*(None if n == UNBOUNDED else n for n in (opening, first, count)))
    history_can_help = opening is None or opening <= budget.prompt_limit(1)
    for cut_task in [False] * history_can_help + [True] * (truncate == "all"):
        for candidate in trimmer.candidates(budget.high_mark, cut_task=cut_task):
            if candidate.kept != whole.kept:
                count = yield from _count(body, {"messages": list(candidate.kept.values())})
                tried.append((count, candidate))
                if count is not None and count <= most:
                    return


def prompt_list(prompt: Any) -> list[Prompt]:
    """The prompts of a completions request: text, ids, or a list of either. Empty if malformed."""

    def is_prompt(value: Any) -> bool:
        is_ids = isinstance(value, list) and set(map(type, value)) == {int}
        return is_ids or isinstance(value, str)

    if is_prompt(prompt):
        return [prompt]
    return prompt if isinstance(prompt, list) and all(map(is_prompt, prompt)) else []


def _fit_completions(
    body: Json, budget: Budget, most: int, truncate: Truncate, _: Measure | None
) -> Generator[Json, int | None, _Prompts | None]:
    asked = prompt_list(body.get("prompt"))
    original, forwarded, kept = [], [], []
    for prompt in asked:
        count = yield from _count(body, {"prompt": prompt})
        if count is None:
            return None
        original.append(count)
        # A bare prompt has no history to tell from its task, so only `all` may cut it.
        for shorter in _shorter(prompt, count, budget.high_mark) if truncate == "all" else ():
            if count <= most:
                break
            recount = yield from _count(body, {"prompt": shorter})
            if recount is not None and recount < count:
                prompt, count = shorter, recount
        forwarded.append(count)
        kept.append(prompt)
    if max(forwarded, default=0) > budget.prompt_limit(1):
        return _Prompts(original, [])
    if kept == asked:
        return _Prompts(original, forwarded)
    changes = {"prompt": kept if asked is body["prompt"] else kept[0]}
    cut = Cut(shortened=[i for i, prompt in enumerate(kept) if prompt is not asked[i]])
    return _Prompts(original, forwarded, changes, cut, task_cut=True)


def _shorter(prompt: Prompt, count: int, high: int) -> Iterator[Prompt]:
    """A fixed start, and an end whose own start moves in steps, so a growing prompt extends it."""
    density = coarse(count / max(len(prompt), 1)) if count < UNBOUNDED else 1 / 3
    for squeeze in (1.0, 0.85, 0.6, 0.35, 0.1, 0.0):
        room = int(high * squeeze / density)
        head = max(1, int(low_mark(room, 0)) // 2)
        stride = max(1, room - 2 * head)
        tail = head + max(0, len(prompt) - 2 * head) // stride * stride
        if head < tail < len(prompt):
            if isinstance(prompt, str):
                yield prompt[:head] + texts.GAP + prompt[tail:]
            else:
                yield prompt[:head] + prompt[tail:]
