"""The pages that list steps, rollouts and calls."""

import math
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from rollfit.core.errors import HttpError
from rollfit.core.record import Call
from rollfit.review.display import words
from rollfit.review.display.step_summary import step_cells, step_charts
from rollfit.review.display.table import Table, TableCell, TableRow, reward_cell
from rollfit.review.reading.stores import RolloutRef, Stores, lone_call_ref
from rollfit.review.viewer import addresses
from rollfit.review.viewer.addresses import CallsQuery, RunQuery, StepQuery, UnfinishedQuery
from rollfit.review.viewer.cache import StepCache
from rollfit.review.viewer.filtering import filter_choices, listed_rollouts
from rollfit.store.browser import Browser, FinishedRollout, StepKey, Unfinished

T = TypeVar("T")

_STEPS_A_PAGE = 50
_ROWS_A_PAGE = 200
_MOST_BANNERS = 2  # for steps in play, the newest first


class WebPage(NamedTuple):
    template: str
    values: dict[str, Any]


class Paged(NamedTuple, Generic[T]):
    """One page of a long list."""

    items: Sequence[T]
    number: int  # from 1
    last: int  # the number of the last page
    total: int  # items, on all pages


def paged(items: Sequence[T], number: int, size: int) -> Paged[T]:
    last = max(math.ceil(len(items) / size), 1)
    number = min(max(number, 1), last)
    return Paged(items[(number - 1) * size : number * size], number, last, len(items))


def browser_of(stores: Stores, number: int) -> Browser:
    """The store that an address names."""
    if not 0 <= number < len(stores.browsers):
        raise HttpError(404, "This address is for a viewer with more stores.")
    return stores.browsers[number]


# A run's steps


def latest_run(cache: StepCache) -> str | None:
    if not cache.sizes:
        return None
    return max(cache.sizes, key=lambda key: cache.sizes[key].last_finished_at).run


def run(cache: StepCache, query: RunQuery) -> WebPage:
    if not cache.sizes:
        return WebPage("empty.html", {})
    keys = [key for key in cache.sizes if key.run == query.name]
    if not keys:
        raise HttpError(404, "No rollout has finished in this run.")
    cache.catch_up(keys, seconds=0.25)
    unread = [key for key in keys if key not in cache.figures and key not in cache.failures]
    quick_rewards = cache.quick_rewards(unread, seconds=0.25)
    page = paged(keys[::-1], query.page, _STEPS_A_PAGE)
    charts = step_charts(keys, cache.figures, quick_rewards=quick_rewards, link=addresses.of_step)
    in_play = {key: count for key in page.items if (count := cache.stores.in_play(key))}
    values = {
        "run": query.name,
        "in_play": dict(list(in_play.items())[:_MOST_BANNERS]),
        "runs": list(dict.fromkeys(key.run for key in cache.sizes)),
        "unread": len(unread),
        "failures": {key: cache.failures[key] for key in keys if key in cache.failures},
        "charts": charts,
        "page": page,
        "table": Table([_step_row(cache, key, key in in_play) for key in page.items]),
    }
    return WebPage("run.html", values)


def _step_row(cache: StepCache, key: StepKey, is_in_play: bool) -> TableRow:
    size = cache.sizes[key]
    figures = cache.figures.get(key)
    train = figures.train if figures else None
    row = {
        "Step": TableCell(
            words.step_title(key),
            aside="in play" if is_in_play else "",
            link=addresses.of_step(key),
        ),
        **step_cells(train, "train"),
        "Validation": "",
        "Its reward": "",
        "Discarded": "",
        "Last finish": _time_cell(size.last_finished_at),
    }
    if train is None:
        row["Rollouts"] = 0 if figures else TableCell("not read", is_number=True, style="faint")
    if figures and figures.val:
        text = words.counted(figures.val.rollouts, "rollout")
        row["Validation"] = TableCell(text, is_number=True, link=addresses.of_step(key, mode="val"))
        row["Its reward"] = reward_cell(figures.val.reward)
    if size.discarded:
        link = addresses.of_step(key, mode="discarded")
        row["Discarded"] = TableCell(f"{size.discarded:,} discarded", is_number=True, link=link)
    return row


# A step's rollouts


def step(cache: StepCache, query: StepQuery) -> WebPage:
    key = query.key
    if key not in cache.sizes:
        raise HttpError(404, f"No rollout has finished with {words.step_name(key)}.")
    rollouts = cache.step(key)
    figures = cache.figures.get(key)
    mode = query.mode or "train"
    if query.mode is None and figures and not figures.train:
        mode = "val" if figures.val else "discarded"
    before, after = _neighbours(cache, key)
    values = {
        "key": key,
        "query": query,
        "mode": mode,
        "size": cache.sizes[key],
        "in_play": cache.stores.in_play(key),
        "before": before,
        "after": after,
        "step_figures": figures,
        "failure": cache.failures.get(key),
    }
    if rollouts is None or figures is None or mode == "discarded":
        values |= _without_figures(cache, query, mode)
        return WebPage("step_without_figures.html", values)

    summaries = [summary for summary in rollouts.summaries if summary.mode == mode]
    advantages = [abs(summary.advantage) for summary in summaries if summary.advantage]
    values |= {
        "figures": figures.of(mode),
        "page": paged(listed_rollouts(summaries, query), query.page, _ROWS_A_PAGE),
        "choices": filter_choices(summaries),
        "largest_advantage": max(advantages, default=1),
        "has_scores": any(summary.scores for summary in summaries),
    }
    return WebPage("step.html", values)


def _neighbours(cache: StepCache, key: StepKey) -> tuple[StepKey | None, StepKey | None]:
    keys = [None, *(other for other in cache.sizes if other.run == key.run), None]
    index = keys.index(key)
    return keys[index - 1], keys[index + 1]


def _without_figures(cache: StepCache, query: StepQuery, mode: str) -> dict[str, Any]:
    """List a step's rollouts as far as they are known without reading their calls."""
    listed = []
    for ref in cache.stores.lowest_first(query.key, discarded=mode == "discarded"):
        if ref.finished and mode in (ref.finished.mode, "discarded"):
            listed.append((ref, ref.finished))
    page = paged(listed, query.page, _ROWS_A_PAGE)
    table = Table([_finished_row(ref, finished) for ref, finished in page.items])
    return {"page": page, "table": table, "progress": cache.progress(query.key)}


def _finished_row(ref: RolloutRef, finished: FinishedRollout) -> TableRow:
    return {
        "Rollout": _name_cell(ref),
        "Reward": TableCell(words.exact(finished.reward), is_number=True, style="strong"),
        "Group": finished.group_id or "",
        "Mode": finished.mode,
        "Finished": _time_cell(finished.finished_at),
    }


# What is in no step


def unfinished(cache: StepCache, query: UnfinishedQuery) -> WebPage:
    listed = [
        (store, rollout)
        for store, browser in enumerate(cache.stores.browsers)
        for rollout in browser.unfinished_episodes()
    ]
    listed.sort(key=lambda pair: pair[1].is_discarded)
    page = paged(listed, query.page, _ROWS_A_PAGE)
    rows = [_unfinished_row(cache.stores, store, rollout) for store, rollout in page.items]
    return WebPage("unfinished.html", {"page": page, "table": Table(rows, empty="There is none.")})


def _unfinished_row(stores: Stores, store: int, rollout: Unfinished) -> TableRow:
    ref = RolloutRef(store, rollout.key, "discarded" if rollout.is_discarded else "unfinished")
    row: dict[str, TableCell | str | int | None] = {
        "Rollout": _name_cell(ref),
        "State": ref.state,
        "Run": "",
        "Step": "",
        "Group": "",
        "Calls": rollout.calls,
        "Last call": "",
        "Began": "",
    }
    if opening := stores.browsers[store].opening(rollout.key):
        row["State"] = "opened"
        row["Run"] = opening.run or ""
        row["Step"] = opening.step
        row["Group"] = opening.group_id or ""
    if last_call := stores.browsers[store].call(rollout.last_call):
        row["Last call"] = _outcome_cell(last_call)._replace(aside=last_call.mode)
        row["Began"] = _time_cell(last_call.timing.started_at)
    return row


def calls(cache: StepCache, query: CallsQuery) -> WebPage:
    # One more than a page, to know whether there is another.
    found = browser_of(cache.stores, query.store).lone_calls(query.before, _ROWS_A_PAGE + 1)
    shown = found[:_ROWS_A_PAGE]
    older = None
    if len(found) > len(shown):
        oldest_cursor, _ = shown[-1]
        older = addresses.url("/calls", store=query.store, before=oldest_cursor)
    rows = [_call_row(query.store, cursor, call) for cursor, call in shown]
    table = Table(rows, empty="There is none.")
    return WebPage("calls.html", {"store": query.store, "table": table, "older": older})


def _call_row(store: int, cursor: int, call: Call) -> TableRow:
    return {
        "Call": _name_cell(lone_call_ref(store, call.id, cursor)),
        "Outcome": _outcome_cell(call),
        "Mode": call.mode,
        "Model": call.model or "",
        "Prompt": call.prompt_tokens or call.prompt_tokens_original or 0,
        "Reply": call.reply_tokens,
        "Began": _time_cell(call.timing.started_at),
    }


def _name_cell(ref: RolloutRef) -> TableCell:
    attempt = f"attempt {ref.key.attempt_id}" if ref.key.attempt_id else ""
    return TableCell(ref.key.rollout_id, aside=attempt, link=addresses.of_rollout(ref))


def _outcome_cell(call: Call) -> TableCell:
    return TableCell(words.outcome(call), style=f"chip {call.outcome}")


def _time_cell(at: float) -> TableCell:
    return TableCell(words.local_time(at), is_number=True, style="faint")
