"""The pages that list steps and rollouts: what each is given to show."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from rollfit.core.errors import HttpError
from rollfit.review import words
from rollfit.review.chart import charts
from rollfit.review.lines import Line
from rollfit.review.stores import Found
from rollfit.store.browser import StepKey
from rollfit.viewer.filters import Filters, Number, choices, listed
from rollfit.viewer.library import Library
from rollfit.viewer.query import paged

_STEPS_A_PAGE = 50
_ROWS_A_PAGE = 200
_NEWEST = 2**63 - 1


class Page(NamedTuple):
    template: str
    values: dict[str, Any]


class RunQuery(Struct):
    name: str | None = None
    page: int = 1


class ListQuery(Struct):
    page: int = 1


class CallsQuery(Struct):
    store: int = 0
    before: Number = _NEWEST


def latest_run(library: Library) -> str | None:
    sizes = library.sizes
    return max(sizes, key=lambda key: sizes[key].last_finished_at).run if sizes else None


def overview(library: Library, query: RunQuery) -> Page:
    if not library.sizes:
        return Page("empty.html", {})
    keys = [key for key in library.sizes if key.run == query.name]
    if not keys:
        raise HttpError(404, "No rollout has finished in this run.")
    library.catch_up(keys, seconds=0.25)
    unread = [key for key in keys if key not in library.figures and key not in library.failures]
    figures = [(key, library.figures.get(key)) for key in reversed(keys)]
    return Page(
        "overview.html",
        {
            "run": query.name,
            "runs": list(dict.fromkeys(key.run for key in library.sizes)),
            "steps": paged(figures, query.page, _STEPS_A_PAGE),
            "sizes": library.sizes,
            "unread": len(unread),
            "failures": {key: library.failures[key] for key in keys if key in library.failures},
            "has_val": any(each and each.val for _, each in figures),
            "charts": charts(keys, library.figures, library.as_finished(unread, seconds=0.25)),
        },
    )


def step(library: Library, filters: Filters) -> Page:
    key = filters.key
    if key not in library.sizes:
        raise HttpError(404, f"No rollout has finished with {words.step_name(key)}.")
    read = library.step(key)
    figures = library.figures.get(key)
    mode = filters.mode or "train"
    if filters.mode is None and figures and not figures.train:
        mode = "val" if figures.val else "discarded"
    before, after = _neighbours(library, key)
    values = {
        "key": key,
        "filters": filters,
        "mode": mode,
        "size": library.sizes[key],
        "before": before,
        "after": after,
        "all_figures": figures,
        "failure": library.failures.get(key),
    }
    if read is None or figures is None or mode == "discarded":
        found = library.stores.lowest_first(key, discarded=mode == "discarded")
        found = [each for each in found if each.head and mode in (each.head.mode, "discarded")]
        values |= {"rows": paged(found, filters.page, _ROWS_A_PAGE), "read": library.progress(key)}
        return Page("step_heads.html", values)
    lines = [line for line in read.lines if line.mode == mode]
    return Page("step.html", values | {"figures": figures.of(mode), **_table(lines, filters)})


def _table(lines: Sequence[Line], filters: Filters) -> dict[str, Any]:
    return {
        "rows": paged(listed(lines, filters), filters.page, _ROWS_A_PAGE),
        "largest_advantage": max((abs(line.advantage or 0) for line in lines), default=0) or 1,
        "has_scores": any(line.scores for line in lines),
        "choices": {
            "reason": choices(lines, lambda line: line.reasons),
            "note": choices(lines, lambda line: line.notes),
            "outcome": choices(lines, lambda line: line.outcomes),
        },
    }


def _neighbours(library: Library, key: StepKey) -> tuple[StepKey | None, StepKey | None]:
    keys = [None, *(other for other in library.sizes if other.run == key.run), None]
    index = keys.index(key)
    return keys[index - 1], keys[index + 1]


def unfinished(library: Library, query: ListQuery) -> Page:
    browsers = library.stores.browsers
    episodes = [
        (store, episode)
        for store, browser in enumerate(browsers)
        for episode in browser.unfinished_episodes()
    ]
    episodes.sort(key=lambda pair: pair[1].is_discarded)
    page = paged(episodes, query.page, _ROWS_A_PAGE)
    rows = []
    for store, episode in page.items:
        found = Found(store, episode.key, "discarded" if episode.is_discarded else "unfinished")
        last = browsers[store].call(episode.last_call)
        rows.append((found, episode.calls, browsers[store].opening(episode.key), last))
    return Page("unfinished.html", {"page": page, "rows": rows})


def calls(library: Library, query: CallsQuery) -> Page:
    found = library.stores.browsers[store_number(library, query.store)].lone_calls(
        query.before, _ROWS_A_PAGE + 1
    )
    shown = found[:_ROWS_A_PAGE]
    older = shown[-1][0] if len(found) > len(shown) else None
    return Page("calls.html", {"store": query.store, "calls": shown, "older": older})


def store_number(library: Library, number: int) -> int:
    if not 0 <= number < len(library.stores.browsers):
        raise HttpError(404, "This address is for a viewer with more stores.")
    return number
