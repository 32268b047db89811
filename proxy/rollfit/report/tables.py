"""A summary in words and tables, the same for the terminal and the page."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import TypeVar

from rollfit.core.record import AGENT_FAULTS
from rollfit.report.scratch import MIN_REPLY
from rollfit.report.summary import LAST_TURN, Summary
from rollfit.review.words import counted
from rollfit.telemetry.log import printable

T = TypeVar("T")
Cell = str | int | float | Decimal | None  # a float is a share, and a Decimal a reward

_LONGEST_NAME = 48
_TURNS_LISTED = 12
_OTHER_MODES = {"train": "val or judge", "val": "train or judge", "judge": "train or val"}
_YES_NO = {True: "yes", False: "no"}
_CUT_BY = {
    "": "not cut",
    "request": "the agent's own limit",
    "response_cap": "the response cap",
    "window": "the window",
    "server": "a cap on the server",
}


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[Cell]]
    empty: str  # shown in place of no rows
    notes: list[str] = field(default_factory=list)

    @property
    def numeric(self) -> list[bool]:
        """For each column, whether it holds no text."""
        return [_holds_no_text(column) for column in zip(*self.rows, strict=True)]


def _holds_no_text(column: tuple[Cell, ...]) -> bool:
    return not any(isinstance(cell, str) for cell in column)


def show(cell: Cell) -> str:
    """Ids and tool names are an agent's text: escapes and direction marks must not act."""
    if cell is None:
        return "-"
    if isinstance(cell, str):
        return _shortened(printable(cell))
    if isinstance(cell, float):
        return f"{cell:.1%}"
    if isinstance(cell, Decimal):
        return f"{float(cell):.4g}"
    return f"{cell:,}"


def spaced(items: Sequence[T], most: int) -> Sequence[T]:
    """Evenly, with the first and the last."""
    if len(items) <= most:
        return items
    stride = (len(items) - 1) / (most - 1)
    return [items[round(index * stride)] for index in range(most)]


def _shortened(name: str) -> str:
    if len(name) <= _LONGEST_NAME:
        return name
    half = _LONGEST_NAME // 2
    return f"{name[: half - 3]}...{name[-half:]}"


def scope(summary: Summary) -> list[str]:
    """What the report covers, and what it leaves out."""
    calls = counted(summary.calls, f"{summary.mode} call")
    lines = [f"{calls} in {counted(summary.rollouts, 'rollout')}."]
    if summary.period:
        lines.append(_period(summary.period))
    if summary.budgets:
        lines.append(_budget(summary))
    if summary.superseded:
        lines.append(f"Left out: {summary.superseded:,} superseded by a retry.")
    if summary.other_mode:
        other = _OTHER_MODES[summary.mode]
        lines.append(f"Left out: {summary.other_mode:,} that --mode {other} shows.")
    return lines


def _period(period: tuple[float, float]) -> str:
    first, last = (time.strftime("%Y-%m-%d %H:%M", time.gmtime(at)) for at in period)
    if first == last:
        return f"{first} UTC."
    return f"{first} to {last} UTC."


def _budget(summary: Summary) -> str:
    window, prompt_cap, response_cap = map(_limit, summary.budget)
    line = f"Window {window}, prompt cap {prompt_cap}, response cap {response_cap}"
    if summary.budgets > 1:
        line += f" (the most used of {summary.budgets} budgets)"
    return f"{line}."


def _limit(tokens: int | None) -> str:
    if not tokens:
        return "none"
    return f"{tokens:,}"


def tables(summary: Summary) -> dict[str, Table]:
    return {
        "growth": _growth(summary),
        "caps": _caps(summary),
        "sources": _sources(summary),
        "drops": _drops(summary),
        "replies": _replies(summary),
        "offenders": _offenders(summary),
    }


def _growth(summary: Summary) -> Table:
    turns = spaced(summary.turns, _TURNS_LISTED)
    notes = []
    if turns and turns[-1].number == LAST_TURN:
        notes.append(f"Turn {LAST_TURN} includes all later turns.")
    if summary.without_rollout:
        notes.append(
            f"{summary.without_rollout:,} calls name no rollout, so they have no turn. "
            "Use /rollouts/{id}/v1 or X-Rollout-Id."
        )
    columns = ["Turn", "Calls", "Median asked", "p90 asked", "Longest asked", "Median forwarded"]
    rows: list[list[Cell]] = [list(turn) for turn in turns]
    return Table("Prompt tokens per turn", columns, rows, "No counted call names a rollout.", notes)


def _caps(summary: Summary) -> Table:
    caps = summary.caps
    budget = summary.budget
    rows: list[list[Cell]] = []
    notes = []
    if caps.over_budget:
        rows.append(["--max-prompt-tokens", budget.prompt_cap, caps.prompt_cap])
        rows.append(["The server's window", budget.window, caps.window])
        notes.append(
            f"From the {caps.over_budget:,} prompts that were truncated or dropped for their "
            f"length, with up to {MIN_REPLY} tokens of the window for the reply. A rollout that a "
            "drop ended might have grown further."
        )
    if caps.response_cap:
        rows.append(["--max-response-tokens", budget.response_cap, caps.response_cap])
        notes.append(
            f"The response cap is what agents asked for in the {caps.capped_replies:,} calls "
            "whose reply it cut."
        )
    elif caps.capped_replies:
        notes.append(
            f"The response cap cut a reply in {caps.capped_replies:,} calls. Agents set no limit "
            "of their own, so the length needed is unknown."
        )
    if caps.other_cuts:
        notes.append(
            f"{caps.other_cuts:,} other prompts were uncounted or part of a list, or were cut by "
            "--max-observation-tokens or a raised --min-response-tokens."
        )
    title = "Caps that would have avoided 99% of the cuts"
    return Table(title, ["Setting", "Now", "Needed"], rows, "No cap to suggest.", notes)


def _sources(summary: Summary) -> Table:
    total = summary.source_tokens
    rest = ("(all others)", total - sum(summary.sources.values()))
    sources = [*summary.sources.items(), rest]
    rows: list[list[Cell]] = [[name, tokens, tokens / total] for name, tokens in sources if tokens]
    note = "An estimate: each prompt's exact count, as asked, is shared out by characters."
    title = "Roles and tools that use the tokens"
    return Table(title, ["Source", "Tokens", "Share"], rows, "No prompt was counted.", [note])


def _drops(summary: Summary) -> Table:
    rows: list[list[Cell]] = [
        [reason, _YES_NO[reason in AGENT_FAULTS], calls, calls / summary.calls]
        for reason, calls in summary.drops.items()
    ]
    columns = ["Reason", "Agent's doing", "Calls", "Of all calls"]
    return Table("Drops by reason", columns, rows, "No call was dropped.")


def _replies(summary: Summary) -> Table:
    total = sum(summary.replies.values())
    rows: list[list[Cell]] = [
        [_CUT_BY[limit], replies, replies / total] for limit, replies in summary.replies.items()
    ]
    return Table("What cuts replies", ["Limit", "Replies", "Share"], rows, "No call had a reply.")


def _offenders(summary: Summary) -> Table:
    rows: list[list[Cell]] = [list(offender) for offender in summary.offenders]
    columns = ["Rollout", "Attempt", "Calls", "Own drops", "Tasks cut", "Truncated"]
    columns += ["Longest prompt", "Its largest part"]
    if not any(offender.attempt_id for offender in summary.offenders):
        del columns[1]
        for row in rows:
            del row[1]
    note = "By the drops that are the agent's doing, then cut tasks, truncations and length."
    return Table("Worst rollouts", columns, rows, "No call names a rollout.", [note])
