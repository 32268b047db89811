"""The figures of a report. Percentiles are exact, by nearest rank."""

import math
import sqlite3
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from rollfit.core.errors import StoreError
from rollfit.core.record import AGENT_FAULTS, Call, Mode
from rollfit.report.scratch import load

LAST_TURN = 200  # later turns are counted with it, so that one runaway rollout hides nothing
_TOP = 8

_CUT = "(outcome = 'truncated' OR reason = 'prompt_too_long')"
_ROOM = "min(wanted, coalesce(response_cap, wanted), window / 8)"
# --max-observation-tokens also truncates, and no larger prompt cap or window would avoid that.
_OVER = f"{_CUT} AND (asked > prompt_cap OR asked + {_ROOM} > window)"


class RecordedBudget(NamedTuple):
    """The limits of a budget that a call's record keeps."""

    window: int | None = None
    prompt_cap: int | None = None
    response_cap: int | None = None


class TurnLengths(NamedTuple):
    """Prompt tokens at one turn: as asked, but for `forwarded`, which is a median."""

    number: int
    calls: int
    median: int
    p90: int
    longest: int
    forwarded: int | None


class Offender(NamedTuple):
    rollout_id: str
    attempt_id: str | None
    calls: int
    dropped: int  # by the agent's own doing
    tasks_cut: int
    truncated: int
    longest: int | None
    source: str | None  # the largest part of its longest prompt


class Caps(NamedTuple):
    """What 99% of the cuts would have needed. None where there was no such cut."""

    over_budget: int  # prompts
    prompt_cap: int | None
    window: int | None
    other_cuts: int
    capped_replies: int
    response_cap: int | None  # also None if agents set no limit of their own


@dataclass(frozen=True, kw_only=True)
class Summary:
    mode: Mode
    outcomes: dict[str, int]
    rollouts: int
    without_rollout: int
    superseded: int
    other_mode: int
    tasks_cut: int
    period: tuple[float, float] | None
    budget: RecordedBudget  # the one that most calls had
    budgets: int
    drops: dict[str, int]
    replies: dict[str, int]  # by the limit that cut them; "" for none
    turns: list[TurnLengths]
    offenders: list[Offender]
    sources: dict[str, int]  # the largest only
    source_tokens: int
    caps: Caps

    @property
    def calls(self) -> int:
        return sum(self.outcomes.values())


def summarise(calls: Iterable[Call], mode: Mode = "train") -> Summary:
    if sqlite3.sqlite_version_info < (3, 30):
        raise StoreError(
            f"The report needs SQLite 3.30, and this Python has {sqlite3.sqlite_version}. Use a "
            "newer Python, or `rollfit view`."
        )
    try:
        with closing(load(calls, mode)) as database:
            return _summary(database, mode)
    except sqlite3.OperationalError as error:
        raise StoreError(
            f"The report's temporary file failed ({error}). Point TMPDIR at a folder with room."
        ) from error


def _summary(database: sqlite3.Connection, mode: Mode) -> Summary:
    def counts(column: str) -> dict[str, int]:
        query = f"SELECT {column}, count(*) FROM calls WHERE {column} IS NOT NULL"
        return dict(database.execute(f"{query} GROUP BY 1 ORDER BY 2 DESC, 1"))

    def tally(kind: str) -> dict[str, int]:
        query = "SELECT name, sum(amount) FROM tallies WHERE kind = ?"
        return dict(database.execute(f"{query} GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT {_TOP}", [kind]))

    budgets = "SELECT window, prompt_cap, response_cap FROM calls WHERE window GROUP BY 1, 2, 3"
    usual = database.execute(f"{budgets} ORDER BY count(*) DESC LIMIT 1").fetchone() or ()
    return Summary(
        mode=mode,
        outcomes=counts("outcome"),
        rollouts=_number(database, "SELECT count(DISTINCT rollout) FROM calls"),
        without_rollout=_count(database, "rollout IS NULL"),
        superseded=_number(database, "SELECT count(*) FROM seen") - _count(database, "true"),
        other_mode=tally("left out").get("mode", 0),
        tasks_cut=_count(database, "task_cut"),
        period=_period(database),
        budget=RecordedBudget(*usual),
        budgets=_number(database, f"SELECT count(*) FROM ({budgets})"),
        drops=counts("reason"),
        replies=tally("cut by"),
        turns=_turns(database),
        offenders=_offenders(database),
        sources=tally("source"),
        source_tokens=_number(database, "SELECT sum(amount) FROM tallies WHERE kind = 'source'"),
        caps=_caps(database),
    )


def _period(database: sqlite3.Connection) -> tuple[float, float] | None:
    first, last = database.execute("SELECT min(at), max(at) FROM calls").fetchone()
    if first is None:
        return None
    return first, last


def _number(database: sqlite3.Connection, query: str) -> int:
    return int(database.execute(query).fetchone()[0] or 0)


def _count(database: sqlite3.Connection, condition: str) -> int:
    return _number(database, f"SELECT count(*) FROM calls WHERE {condition}")


def _percentile(database: sqlite3.Connection, percent: int, value: str, rows: str) -> int | None:
    """Unknown values rank highest: a reply with no limit is not a short one."""
    count = _number(database, f"SELECT count(*) FROM {rows}")
    if not count:
        return None
    rank = math.ceil(count * percent / 100)
    query = f"SELECT {value} FROM {rows} ORDER BY 1 NULLS LAST LIMIT 1 OFFSET {rank - 1}"
    found: int | None = database.execute(query).fetchone()[0]
    return found


def _turns(database: sqlite3.Connection) -> list[TurnLengths]:
    database.executescript(f"""
        CREATE TABLE turns AS SELECT asked, forwarded, min({LAST_TURN},
            row_number() OVER (PARTITION BY rollout, attempt ORDER BY at, position)) AS turn
        FROM calls WHERE rollout IS NOT NULL;
        DELETE FROM turns WHERE asked IS NULL;
        CREATE INDEX by_turn ON turns (turn, asked, forwarded);
    """)
    turns = []
    for turn, calls in database.execute("SELECT turn, count(*) FROM turns GROUP BY 1").fetchall():
        rows = f"turns WHERE turn = {turn}"
        lengths = TurnLengths(
            number=turn,
            calls=calls,
            median=_percentile(database, 50, "asked", rows) or 0,
            p90=_percentile(database, 90, "asked", rows) or 0,
            longest=_percentile(database, 100, "asked", rows) or 0,
            forwarded=_percentile(database, 50, "forwarded", f"{rows} AND forwarded IS NOT NULL"),
        )
        turns.append(lengths)
    return turns


def _offenders(database: sqlite3.Connection) -> list[Offender]:
    # Beside a single max(), SQLite takes `source` from the row that has the maximum.
    query = f"""
        SELECT rollout, attempt, count(*), count(*) FILTER (WHERE reason IN {tuple(AGENT_FAULTS)}),
               sum(task_cut), sum(outcome = 'truncated'), max(asked), source
        FROM calls WHERE rollout IS NOT NULL GROUP BY 1, 2
        ORDER BY 4 DESC, 5 DESC, 6 DESC, 7 DESC, 1 LIMIT {_TOP}
    """
    return [Offender(*row) for row in database.execute(query)]


def _caps(database: sqlite3.Connection) -> Caps:
    over = _count(database, _OVER)
    return Caps(
        over_budget=over,
        prompt_cap=_percentile(database, 99, "asked", f"calls WHERE {_OVER}"),
        window=_percentile(database, 99, "asked + wanted", f"calls WHERE {_OVER}"),
        other_cuts=_count(database, _CUT) - over,
        capped_replies=_count(database, "capped"),
        response_cap=_percentile(database, 99, "requested", "calls WHERE capped"),
    )
