"""The sentences, tables and charts of a report. The terminal and the page show the same ones."""

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TypeVar

from rollfit.core.record import AGENT_FAULTS, Mode
from rollfit.review.display import words
from rollfit.review.display.chart import Chart, ChartColumn, ChartSeries
from rollfit.review.display.step_summary import step_cells, step_charts
from rollfit.review.display.table import Table, TableRow, reward_cell, share_cell
from rollfit.review.reading.as_trained import remedy_for
from rollfit.review.reading.steps import Figures, StepFigures
from rollfit.review.reading.summary import DIED
from rollfit.review.report.calls import LAST_TURN, MIN_REPLY, CallStatistics
from rollfit.store.browser import StepKey

T = TypeVar("T")
# For each run, the number and the figures of each of its steps.
_StepsByRun = Mapping[str | None, Sequence[tuple[int | None, Figures]]]

_MOST_STEPS = 20  # of a run, in a table
_MOST_TURNS = 12
_NONE_FINISHED = "No rollout has finished."
_DIED = "An agent died if its rollout was finished with no reward: see its own log."
_OTHER_MODES = {"train": "val or judge", "val": "train or judge", "judge": "train or val"}
_CUT_BY = {
    "": "not cut",
    "request": "the agent's own limit",
    "response_cap": "the response cap",
    "window": "the window",
    "server": "a cap on the server",
}


def scope(statistics: CallStatistics) -> list[str]:
    """Sentences that say what the report covers, and what it leaves out."""
    calls = words.counted(statistics.calls, f"{statistics.mode} call")
    sentences = [f"{calls} in {words.counted(statistics.rollouts, 'rollout')}."]
    if statistics.period:
        first, last = (time.strftime("%Y-%m-%d %H:%M", time.gmtime(at)) for at in statistics.period)
        sentences.append(f"{first} UTC." if first == last else f"{first} to {last} UTC.")
    if statistics.budgets:
        sentences.append(_budget(statistics))
    if statistics.superseded:
        sentences.append(f"Left out: {statistics.superseded:,} superseded by a retry.")
    if statistics.other_mode:
        others = _OTHER_MODES[statistics.mode]
        sentences.append(f"Left out: {statistics.other_mode:,} that --mode {others} shows.")
    return sentences


def _budget(statistics: CallStatistics) -> str:
    window, prompt_cap, response_cap = (f"{it:,}" if it else "none" for it in statistics.budget)
    sentence = f"Window {window}, prompt cap {prompt_cap}, response cap {response_cap}"
    if statistics.budgets > 1:
        sentence += f" (the most used of {statistics.budgets} budgets)"
    return f"{sentence}."


def tables(statistics: CallStatistics, steps: Mapping[StepKey, StepFigures]) -> dict[str, Table]:
    """In the order in which they are shown."""
    found = {}
    if statistics.mode != "judge":  # a judge's calls have no reward
        by_run = _by_run(steps, statistics.mode)
        found["rewards"] = _rewards(by_run)
        found["steps"] = _steps(by_run, statistics.mode)
        found["failures"] = _failures(statistics)
    if statistics.mode == "train":
        found["ledger"] = _ledger(list(steps.values()))
    return found | {
        "growth": _growth(statistics),
        "caps": _caps(statistics),
        "sources": _sources(statistics),
        "drops": _drops(statistics),
        "replies": _replies(statistics),
        "worst": _worst_rollouts(statistics),
    }


# Finished rollouts


def run_charts(steps: Mapping[StepKey, StepFigures]) -> dict[str, Chart]:
    """The reward and the ledger of each run that has several steps, by their titles."""
    found = {}
    for run in dict.fromkeys(key.run for key in steps):
        keys = [key for key in steps if key.run == run]
        if len(keys) > 1:
            charts = step_charts(keys, steps)
            for chart in (charts["reward"], charts["ledger"]):
                found[chart.title if run is None else f"{chart.title}, in run {run}"] = chart
    return found


def _by_run(steps: Mapping[StepKey, StepFigures], mode: Mode) -> _StepsByRun:
    by_run: dict[str | None, list[tuple[int | None, Figures]]] = {}
    for key, step in steps.items():
        if figures := step.of(mode):
            by_run.setdefault(key.run, []).append((key.step, figures))
    return by_run


def _rewards(by_run: _StepsByRun) -> Table:
    rows = [_rewards_row(run, [figures for _, figures in steps]) for run, steps in by_run.items()]
    return Table(rows, title="Rewards", empty=_NONE_FINISHED)


def _rewards_row(run: str | None, steps: Sequence[Figures]) -> TableRow:
    rewarded = sum(step.rewarded for step in steps)
    total = sum((step.reward or 0) * step.rewarded for step in steps)
    means = [step.reward for step in steps if step.reward is not None]
    lows = [step.lowest for step in steps if step.lowest is not None]
    highs = [step.highest for step in steps if step.highest is not None]
    return {
        "Run": run or "",
        "Steps": len(steps),
        "Rollouts": sum(step.rollouts for step in steps),
        "In the mean": rewarded,
        "Mean": reward_cell(total / rewarded if rewarded else None),
        "Lowest": reward_cell(min(lows, default=None)),
        "Highest": reward_cell(max(highs, default=None)),
        "First step's mean": reward_cell(means[0] if means else None),
        "Last step's": reward_cell(means[-1] if means else None),
    }


def _steps(by_run: _StepsByRun, mode: Mode) -> Table:
    rows: list[TableRow] = [
        {"Run": run or "", "Step": number, **step_cells(figures, mode)}
        for run, steps in by_run.items()
        for number, figures in _evenly_spaced(steps, _MOST_STEPS)
    ]
    notes = []
    if any(len(steps) > _MOST_STEPS for steps in by_run.values()):
        notes.append(f"{_MOST_STEPS} evenly spaced steps of a run. `rollfit view` has them all.")
    return Table(rows, title="Steps", empty=_NONE_FINISHED, notes=notes)


def _failures(statistics: CallStatistics) -> Table:
    rows: list[TableRow] = [
        {"Reason": reason, "Rollouts": count, "In the drop rate": "no" if reason == DIED else "yes"}
        for reason, count in statistics.failures.items()
    ]
    notes = [
        _DIED if reason == DIED else f"For {reason}: {remedy_for(reason)}."
        for reason in statistics.failures
    ]
    empty = "No rollout was dropped, and no agent died."
    return Table(rows, title="Failed rollouts by reason", empty=empty, notes=notes)


def _ledger(steps: Sequence[StepFigures]) -> Table:
    ledgers = [step.train.ledger for step in steps if step.train]
    trained = sum(ledger.trained for ledger in ledgers)
    untrained = sum((ledger.untrained for ledger in ledgers), Counter[str]())
    rows = _shares("Verdict", "Tokens", {"trained": trained, **dict(untrained.most_common())})
    notes = [words.WHOSE_FIGURES]
    if finished_twice := sum(step.finished_twice for step in steps):
        notes.append(words.finished_twice(finished_twice))
    title = "The ledger: where the sampled tokens went"
    return Table(rows, title=title, empty="No finished rollout has any.", notes=notes)


# Calls


def growth_chart(statistics: CallStatistics) -> Chart | None:
    """How prompts grow from turn to turn, against the budget."""
    if not statistics.turns:
        return None
    by_number = {turn.number: turn for turn in statistics.turns}
    numbers = range(1, max(by_number) + 1)
    turns = [by_number.get(number) for number in numbers]
    columns = [ChartColumn(str(number), f"turn {number}") for number in numbers]
    median = [turn.median if turn else None for turn in turns]
    p90 = [turn.p90 if turn else None for turn in turns]
    forwarded = [turn.forwarded if turn else None for turn in turns]
    series = [
        ChartSeries("median, as forwarded", "forwarded", forwarded, spans_gaps=True),
        ChartSeries("median, as asked", "prompt", median, spans_gaps=True),
        ChartSeries("p90, as asked", "prompt", p90, "band"),
    ]

    budget = {"prompt cap": statistics.budget.prompt_cap, "window": statistics.budget.window}
    limits = {name: tokens for name, tokens in budget.items() if tokens}
    tightest = min(limits.values(), default=0)
    return Chart(
        "Prompt tokens per turn",
        columns,
        series,
        label="{:,.0f}".format,
        least_top=max(tightest, 4),
        most_top=4 * tightest or math.inf,  # giant prompts would flatten everything else
        limits=limits,
        size=(1040, 290),
    )


def _growth(statistics: CallStatistics) -> Table:
    turns = _evenly_spaced(statistics.turns, _MOST_TURNS)
    rows: list[TableRow] = [
        {
            "Turn": turn.number,
            "Calls": turn.calls,
            "Median asked": turn.median,
            "p90 asked": turn.p90,
            "Longest asked": turn.longest,
            "Median forwarded": turn.forwarded,
        }
        for turn in turns
    ]
    notes = []
    if turns and turns[-1].number == LAST_TURN:
        notes.append(f"Turn {LAST_TURN} includes all later turns.")
    if statistics.without_rollout:
        notes.append(
            f"{statistics.without_rollout:,} calls name no rollout, so they have no turn. "
            "Use /rollouts/{id}/v1 or X-Rollout-Id."
        )
    empty = "No counted call names a rollout."
    return Table(rows, title="Prompt tokens per turn", empty=empty, notes=notes)


def _caps(statistics: CallStatistics) -> Table:
    now, needed = statistics.budget, statistics.caps
    settings = []
    notes = []
    if needed.over_budget:
        settings.append(("--max-prompt-tokens", now.prompt_cap, needed.prompt_cap))
        settings.append(("The server's window", now.window, needed.window))
        notes.append(
            f"From the {needed.over_budget:,} prompts that were truncated or dropped for their "
            f"length, with up to {MIN_REPLY} tokens of the window for the reply. A rollout that a "
            "drop ended might have grown further."
        )
    if needed.response_cap:
        settings.append(("--max-response-tokens", now.response_cap, needed.response_cap))
        notes.append(
            f"The response cap is what agents asked for in the {needed.capped_replies:,} calls "
            "whose reply it cut."
        )
    elif needed.capped_replies:
        notes.append(
            f"The response cap cut a reply in {needed.capped_replies:,} calls. Agents set no limit "
            "of their own, so the length needed is unknown."
        )
    if needed.other_cuts:
        notes.append(
            f"{needed.other_cuts:,} other prompts were uncounted or part of a list, or were cut by "
            "--max-observation-tokens or a raised --min-response-tokens."
        )
    rows: list[TableRow] = [
        {"Setting": name, "Now": old, "Needed": new} for name, old, new in settings
    ]
    title = "Caps that would have avoided 99% of the cuts"
    return Table(rows, title=title, empty="No cap to suggest.", notes=notes)


def _sources(statistics: CallStatistics) -> Table:
    rest = statistics.source_tokens - sum(statistics.sources.values())
    sources = statistics.sources | {"(all others)": rest}
    rows = _shares("Source", "Tokens", {name: tokens for name, tokens in sources.items() if tokens})
    note = "An estimate: each prompt's exact count, as asked, is shared out by characters."
    title = "Roles and tools that use the tokens"
    return Table(rows, title=title, empty="No prompt was counted.", notes=[note])


def _drops(statistics: CallStatistics) -> Table:
    rows: list[TableRow] = [
        {
            "Reason": reason,
            "Agent's doing": "yes" if reason in AGENT_FAULTS else "no",
            "Calls": calls,
            "Of all calls": share_cell(calls / statistics.calls)._replace(style="dropped"),
        }
        for reason, calls in statistics.drops.items()
    ]
    return Table(rows, title="Dropped calls by reason", empty="No call was dropped.")


def _replies(statistics: CallStatistics) -> Table:
    replies = {_CUT_BY[limit]: count for limit, count in statistics.replies.items()}
    rows = _shares("Limit", "Replies", replies)
    return Table(rows, title="What cuts replies", empty="No call had a reply.")


def _worst_rollouts(statistics: CallStatistics) -> Table:
    rows: list[TableRow] = [
        {
            "Rollout": rollout.rollout_id,
            "Attempt": rollout.attempt_id or "",
            "Failed as": rollout.failure or "",
            "Calls": rollout.calls,
            "Own drops": rollout.dropped,
            "Tasks cut": rollout.tasks_cut,
            "Truncated": rollout.truncated,
            "Longest prompt": rollout.longest,
            "Its largest part": rollout.source or "",
        }
        for rollout in statistics.worst_rollouts
    ]
    note = "Failed ones first. Then by the agent's own drops, cut tasks, truncations and length."
    return Table(rows, title="Worst rollouts", empty="No call names a rollout.", notes=[note])


def _shares(name_title: str, amount_title: str, amounts: Mapping[str, int]) -> list[TableRow]:
    """A row for each amount, with its share of their sum. There is no row if that sum is 0."""
    total = sum(amounts.values())
    if not total:
        return []
    return [
        {name_title: name, amount_title: amount, "Share": share_cell(amount / total)}
        for name, amount in amounts.items()
    ]


def _evenly_spaced(items: Sequence[T], most: int) -> Sequence[T]:
    """At most so many items, among them the first and the last."""
    if len(items) <= most:
        return items
    stride = (len(items) - 1) / (most - 1)
    return [items[round(index * stride)] for index in range(most)]
