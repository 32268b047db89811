"""The page that lists a run's tasks, and the page of one task."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollfit.core.errors import HttpError
from rollfit.core.packed import pack_ids
from rollfit.core.record import Image
from rollfit.episode.matching import shared_bytes
from rollfit.review.display.chart import Chart, ChartSeries, sparkline
from rollfit.review.display.prompt_text import decoded, runs_of
from rollfit.review.display.step_summary import step_column
from rollfit.review.reading.as_trained import ID
from rollfit.review.reading.detokenizing import Detokenizer, Detokenizers
from rollfit.review.reading.images import by_mark, marked
from rollfit.review.reading.stores import RolloutRef, Stores, ref_to
from rollfit.review.reading.tasks import Rows, RunTasks, TaskKey, TaskTotals, means
from rollfit.review.viewer import addresses
from rollfit.review.viewer.addresses import TaskQuery, TasksQuery
from rollfit.review.viewer.cache import StepCache
from rollfit.review.viewer.pages import WebPage, latest_run, paged
from rollfit.store.browser import StepKey

_ROWS_A_PAGE = 50
_SECONDS = 0.3  # for so long a request reads, before it answers with what there is
_SPARKLINE_POINTS = 40
_MOST_ROLLOUTS = 16  # that are linked in one step
_MOST_CHARACTERS = 3000  # of a first prompt
_LEAD_IN, _GIST = 8, 40  # tokens: before the place where a prompt is its own, and in all


class _Prompt(NamedTuple):
    ids: list[int]  # with each image's mark
    images: dict[int, Image]
    detokenizer: Detokenizer

    def text(self, start: int, stop: int) -> str:
        parts = decoded(self.ids[start:stop], self.images, self.detokenizer)
        return "".join(part if isinstance(part, str) else "[image]" for part in parts)


class _ListedTask(NamedTuple):
    key: TaskKey
    gist: str
    rollouts: int
    solved: int
    mean: float
    last: float
    sparkline: str


class _PlayedStep(NamedTuple):
    key: StepKey
    is_validation: bool
    rollouts: int
    solved: int
    mean: float
    shown: list[tuple[RolloutRef, float]]  # with its reward, the lowest first


def _run_tasks(cache: StepCache, run: str | None) -> RunTasks:
    return cache.surveys.ask(("tasks", run), lambda: RunTasks(cache.stores, run), _SECONDS)


# A run's tasks


async def tasks(cache: StepCache, detokenizers: Detokenizers, query: TasksQuery) -> WebPage | str:
    """Returns a URL to go to instead, if the address names no run and all rollouts have one."""
    runs = list(dict.fromkeys(key.run for key in cache.sizes))
    if not runs:
        return WebPage("empty.html", {})
    if query.run not in runs:
        if query.run is None:
            return query.url(run=latest_run(cache))
        raise HttpError(404, "No rollout has finished in this run.")
    run = _run_tasks(cache, query.run)
    rows = run.rows()
    modes = {"train": not rows["is_validation"].all(), "val": rows["is_validation"].any()}
    mode = query.mode or ("val" if modes["val"] and not modes["train"] else "train")
    rows = rows[rows["is_validation"] == (mode == "val")]
    totals = run.totals(rows, query.solved)
    kinds = _kinds(totals)

    numbers = _in_order(run, totals, kinds[query.show], query)
    page = paged(range(len(numbers)), query.page, _ROWS_A_PAGE)
    on_page = [int(numbers[place]) for place in page.items]
    played = np.flatnonzero(kinds["all"]).tolist()
    values = {
        "query": query,
        "runs": runs,
        "modes": [name for name, is_played in modes.items() if is_played],
        "mode": mode,
        "run": run,
        "counts": {kind: int(is_of_kind.sum()) for kind, is_of_kind in kinds.items()},
        "without_id": sum(run.tasks[number].prompt is not None for number in played),
        "highest": rows["reward"].max() if len(rows) else None,
        "page": page,
        "listed": await _listed(cache.stores, detokenizers, run, rows, totals, on_page),
    }
    return WebPage("tasks.html", values)


def _kinds(totals: TaskTotals) -> dict[str, NDArray[np.bool_]]:
    is_played = totals.rollouts > 0
    return {
        "all": is_played,
        "never": is_played & (totals.solved == 0),
        "sometimes": (totals.solved > 0) & (totals.solved < totals.rollouts),
        "always": is_played & (totals.solved == totals.rollouts),
    }


def _in_order(
    run: RunTasks, totals: TaskTotals, is_shown: NDArray[np.bool_], query: TasksQuery
) -> NDArray[np.int64]:
    """Among equals, the task that was played most often comes first."""
    numbers = np.flatnonzero(is_shown)
    if wanted := query.id.casefold():
        numbers = numbers[[wanted in run.tasks[each].name.casefold() for each in numbers.tolist()]]
    columns = totals._asdict() | {"solved": totals.solved / np.maximum(totals.rollouts, 1)}
    values = columns[query.sort][numbers]
    in_order: NDArray[np.int64] = numbers[
        np.lexsort((-totals.rollouts[numbers], values if query.order == "up" else -values))
    ]
    return in_order


async def _listed(
    stores: Stores,
    detokenizers: Detokenizers,
    run: RunTasks,
    rows: Rows,
    totals: TaskTotals,
    numbers: list[int],
) -> list[_ListedTask]:
    if not numbers:
        return []
    scale = rows["reward"].min(), rows["reward"].max()
    points = min(len(run.steps), _SPARKLINE_POINTS)
    rows = rows[np.isin(rows["task"], numbers)]
    own_rows = [rows[rows["task"] == number] for number in numbers]
    prompts = [await _first_prompt(stores, detokenizers, own) for own in own_rows]
    listed = []
    for number, own, gist in zip(numbers, own_rows, _gists(prompts), strict=True):
        rewards = means(own["step"] * points // len(run.steps), own["reward"], points)
        rollouts, solved, mean, last = (column[number].item() for column in totals)
        line = sparkline(_with_gaps(rewards), *scale)
        listed.append(_ListedTask(run.tasks[number], gist, rollouts, solved, mean, last, line))
    return listed


def _gists(prompts: Sequence[_Prompt | None]) -> list[str]:
    """A few words of each prompt, from where it differs from the one that is most like it.

    A task's id is often a digest, and its prompt begins and ends with what all tasks share.
    """
    distinct = sorted({pack_ids(prompt.ids) for prompt in prompts if prompt})
    shared = dict.fromkeys(distinct, 0)
    for pair in pairwise(distinct):
        length = shared_bytes(*pair) // ID.itemsize
        shared |= {ids: max(shared[ids], length) for ids in pair}
    backwards = sorted(ids[::-1] for ids in distinct)
    ending = shared_bytes(backwards[0], backwards[-1]) // ID.itemsize if distinct[1:] else 0

    def gist(prompt: _Prompt) -> str:
        own_from = shared[pack_ids(prompt.ids)] or max(len(prompt.ids) - _GIST, 0)
        start = max(own_from - _LEAD_IN, 0)
        lead_in = prompt.text(start, own_from)
        stop = min(own_from + _GIST, max(len(prompt.ids) - ending, own_from))
        text = prompt.text(start, stop)
        return " ".join(text[lead_in.rfind("\n") + 1 :].split())

    return [gist(prompt) if prompt else "" for prompt in prompts]


async def _first_prompt(stores: Stores, detokenizers: Detokenizers, rows: Rows) -> _Prompt | None:
    """That of the task's latest rollout, if it has one and its tokenizer can be loaded."""
    browser = stores.browsers[rows["store"][-1]]
    call = browser.first_call(int(rows["cursor"][-1]))
    name = call and detokenizers.name_for(browser, call)
    if not (name and call and call.prompt_token_ids):
        return None
    loaded = await detokenizers.fetch(name)
    if isinstance(loaded, str):
        return None
    ids = np.frombuffer(marked(pack_ids(call.prompt_token_ids), 0, call.images), ID)
    return _Prompt(ids.tolist(), by_mark(call.images), loaded)


def _with_gaps(values: NDArray[np.float64]) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.tolist()]


# One task


async def task(cache: StepCache, detokenizers: Detokenizers, query: TaskQuery) -> WebPage:
    run = _run_tasks(cache, query.run)
    rows = run.rows()
    rows = rows[rows["task"] == run.numbers.get(TaskKey(query.id, query.prompt), -1)]
    if not len(rows) and not run.unread:
        raise HttpError(404, f"No rollout of the task {query.id!r} counts in this run.")
    played = sorted(set(rows[["step", "is_validation"]].tolist()), reverse=True)
    page = paged(played, query.page, _ROWS_A_PAGE)
    prompt = await _first_prompt(cache.stores, detokenizers, rows) if len(rows) else None
    parts = decoded(prompt.ids, prompt.images, prompt.detokenizer) if prompt else ()
    values = {
        "query": query,
        "run": run,
        "rollouts": len(rows),
        "solved": int((rows["reward"] >= query.solved).sum()),
        "chart": _chart(run, rows),
        "prompt": runs_of(parts, _MOST_CHARACTERS),
        "page": page,
        "steps": [
            _played_step(cache.stores, run, rows, step, is_validation, query.solved)
            for step, is_validation in page.items
        ],
    }
    return WebPage("task.html", values)


def _chart(run: RunTasks, rows: Rows) -> Chart:
    series = []
    for name, tone in [("training", "train"), ("validation", "val")]:
        own = rows[rows["is_validation"] == (tone == "val")]
        rewards = _with_gaps(means(own["step"], own["reward"], len(run.steps)))
        series.append(ChartSeries(name, tone, rewards, spans_gaps=True))
    columns = [step_column(key, addresses.of_step(key)) for key in run.steps]
    return Chart("Mean reward", columns, series)


def _played_step(
    stores: Stores, run: RunTasks, rows: Rows, step: int, is_validation: bool, solved: float
) -> _PlayedStep:
    rows = rows[(rows["step"] == step) & (rows["is_validation"] == is_validation)]
    rows = np.sort(rows, order=["reward", "store", "cursor"])
    ends = rows
    if len(rows) > _MOST_ROLLOUTS:
        ends = np.concatenate([rows[: _MOST_ROLLOUTS // 2], rows[-_MOST_ROLLOUTS // 2 :]])
    shown = []
    for store, cursor, reward in ends[["store", "cursor", "reward"]].tolist():
        if finished := stores.browsers[store].finished_by_cursor(cursor):
            shown.append((ref_to(store, finished), reward))
    times_solved = int((rows["reward"] >= solved).sum())
    mean = float(rows["reward"].mean())
    return _PlayedStep(run.steps[step], is_validation, len(rows), times_solved, mean, shown)
