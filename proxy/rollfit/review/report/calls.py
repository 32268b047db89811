"""Statistics of a store's calls. Percentiles are exact, by nearest rank.

Each call becomes a narrow row in a temporary SQLite database, which spills to disk. So memory does
not grow with the number of calls.
"""

import math
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from rollfit.core.errors import StoreError
from rollfit.core.record import AGENT_FAULTS, Call, Mode

LAST_TURN = 200  # later turns count as this one, so that one runaway rollout hides nothing
MIN_REPLY = 256  # the default of --min-response-tokens, in windows of 2,048 or more
_TOP = 8  # the length of a ranking
_MOST_TALLIES_IN_MEMORY = 10_000

# Conditions on a row. --max-observation-tokens also truncates prompts, but no larger prompt cap or
# window would avoid that, so not every prompt that was cut was over its budget.
_WAS_CUT = "(outcome = 'truncated' OR reason = 'prompt_too_long')"
_REPLY_ROOM = "min(reply_room, coalesce(response_cap, reply_room), window / 8)"
_WAS_OVER_BUDGET = f"{_WAS_CUT} AND (asked > prompt_cap OR asked + {_REPLY_ROOM} > window)"


class RecordedBudget(NamedTuple):
    """The limits of a budget that a call's record keeps."""

    window: int | None = None
    prompt_cap: int | None = None
    response_cap: int | None = None


class TurnLengths(NamedTuple):
    """The lengths of the prompts at one turn of all rollouts, in tokens."""

    number: int
    calls: int
    median: int  # as the agent asked them, like the next two
    p90: int
    longest: int
    forwarded: int | None  # the median after any cuts


class FailedRollout(NamedTuple):
    """One that a batch counts as dropped, or whose agent died. It may have no call."""

    rollout_id: str
    attempt_id: str | None
    reason: str


class WorstRollout(NamedTuple):
    rollout_id: str
    attempt_id: str | None
    failure: str | None  # the reason of a `FailedRollout`
    calls: int
    dropped: int  # by the agent's own doing
    tasks_cut: int
    truncated: int
    longest: int | None  # prompt
    source: str | None  # the role or the tool with the largest part of that prompt


class NeededCaps(NamedTuple):
    """The limits that would have avoided 99% of the cuts. None if there was no such cut."""

    over_budget: int  # prompts
    prompt_cap: int | None
    window: int | None
    other_cuts: int
    capped_replies: int
    response_cap: int | None  # also None if agents set no limit of their own


@dataclass(frozen=True, kw_only=True)
class CallStatistics:
    mode: Mode
    outcomes: dict[str, int]
    rollouts: int
    without_rollout: int  # calls, like the next three
    superseded: int
    other_mode: int
    tasks_cut: int
    period: tuple[float, float] | None
    budget: RecordedBudget  # the one that most calls had
    budgets: int
    drops: dict[str, int]
    failures: dict[str, int]  # rollouts, by their reason
    replies: dict[str, int]  # by the limit that cut them, or "" for none
    turns: list[TurnLengths]
    worst_rollouts: list[WorstRollout]
    sources: dict[str, int]  # the prompt tokens of the largest roles and tools
    source_tokens: int  # of all roles and tools
    caps: NeededCaps

    @property
    def calls(self) -> int:
        return sum(self.outcomes.values())


def call_statistics(
    calls: Iterable[Call], mode: Mode = "train", failed: Iterable[FailedRollout] = ()
) -> CallStatistics:
    if sqlite3.sqlite_version_info < (3, 30):
        raise StoreError(
            f"The report needs SQLite 3.30, and this Python has {sqlite3.sqlite_version}. Use a "
            "newer Python, or `rollfit view`."
        )
    try:
        with closing(sqlite3.connect("")) as database:
            _fill(database, calls, mode)
            database.execute("CREATE TABLE failed (rollout, attempt, failure)")
            database.executemany("INSERT INTO failed VALUES (?, ?, ?)", failed)
            return _CallQueries(database).statistics(mode)
    except sqlite3.OperationalError as error:
        raise StoreError(
            f"The report's temporary file failed ({error}). Point TMPDIR at a folder with room."
        ) from error


def once_each(calls: Iterable[Call]) -> Iterator[Call]:
    """As in a batch, a call that is in a store and in its copy counts once."""
    with closing(sqlite3.connect("")) as database:
        database.execute("CREATE TABLE met (at, id, PRIMARY KEY (at, id)) WITHOUT ROWID")
        for call in calls:
            name = (call.timing.started_at, call.id)
            if database.execute("INSERT OR IGNORE INTO met VALUES (?, ?)", name).rowcount:
                yield call


class _CallColumns(NamedTuple):
    """A call in the temporary database."""

    id: str
    retry_of: str | None
    rollout: str | None
    attempt: str | None
    at: float
    outcome: str
    reason: str | None
    task_cut: bool
    asked: int | None  # the prompt's tokens before any cut
    forwarded: int | None  # and after it
    requested: int | None  # the agent's limit on the reply
    reply_room: int  # what the reply needs of the window
    window: int | None
    prompt_cap: int | None
    response_cap: int | None
    capped: bool  # the response cap cut a reply
    source: str | None  # the role or the tool with the largest part of the prompt


def _fill(database: sqlite3.Connection, calls: Iterable[Call], mode: Mode) -> None:
    """The view `calls` gets a row for each call of `mode` that no retry superseded.

    The table `tallies` gets partial sums. Superseded calls count in those, since they spent tokens.
    """
    database.executescript(f"""
        CREATE TABLE seen ({", ".join(_CallColumns._fields)});
        CREATE TABLE tallies (kind, name, amount);
        CREATE VIEW calls AS SELECT rowid AS position, * FROM seen
            WHERE id NOT IN (SELECT retry_of FROM seen WHERE retry_of IS NOT NULL);
    """)
    insert = f"INSERT INTO seen VALUES ({', '.join('?' for _ in _CallColumns._fields)})"
    tallies: Counter[tuple[str, str]] = Counter()
    for call in calls:
        if call.mode != mode:
            tallies["left out", "mode"] += 1
            continue
        database.execute(insert, _columns_of(call))
        _tally(call, tallies)
        if len(tallies) > _MOST_TALLIES_IN_MEMORY:
            _write_tallies(tallies, database)
    _write_tallies(tallies, database)


def _columns_of(call: Call) -> _CallColumns:
    requested = call.max_tokens_requested
    if requested:
        # A client chooses its limit, and may choose one that SQLite cannot hold.
        requested = max(0, min(requested, 2**62))
    asked = call.prompt_tokens_original
    if any(choice.prompt_token_ids for choice in call.choices):
        asked = None  # the count of a call with several prompts is a sum, to which no cap applies
    return _CallColumns(
        id=call.id,
        retry_of=call.retry_of,
        rollout=call.rollout_id,
        attempt=call.attempt_id,
        at=call.timing.started_at,
        outcome=call.outcome,
        reason=call.drop_reason,
        task_cut=call.task_cut,
        asked=asked,
        forwarded=call.prompt_tokens,
        requested=requested,
        reply_room=min(requested or MIN_REPLY, MIN_REPLY),
        window=call.window,
        prompt_cap=call.prompt_cap,
        response_cap=call.response_cap,
        capped=any(choice.cut_by == "response_cap" for choice in call.choices),
        source=max(call.prompt_chars, key=call.prompt_chars.__getitem__, default=None),
    )


def _tally(call: Call, tallies: Counter[tuple[str, str]]) -> None:
    tokens = call.prompt_tokens_original or 0
    if all_characters := sum(call.prompt_chars.values()):
        for source, characters in call.prompt_chars.items():
            tallies["source", source] += round(tokens * characters / all_characters)
    if not call.is_drop:
        for choice in call.choices:
            tallies["cut by", choice.cut_by or ""] += 1


def _write_tallies(tallies: Counter[tuple[str, str]], database: sqlite3.Connection) -> None:
    rows = ((kind, name, amount) for (kind, name), amount in tallies.items())
    database.executemany("INSERT INTO tallies VALUES (?, ?, ?)", rows)
    tallies.clear()


class _CallQueries:
    """The queries on a database that `_fill` has filled."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def statistics(self, mode: Mode) -> CallStatistics:
        first, last = self._database.execute("SELECT min(at), max(at) FROM calls").fetchone()
        budgets = "SELECT window, prompt_cap, response_cap FROM calls WHERE window GROUP BY 1, 2, 3"
        usual = self._database.execute(f"{budgets} ORDER BY count(*) DESC LIMIT 1").fetchone()
        rollouts = "SELECT rollout FROM calls UNION SELECT rollout FROM failed"
        return CallStatistics(
            mode=mode,
            outcomes=self._counts_by("outcome"),
            rollouts=self._number(f"SELECT count(rollout) FROM ({rollouts})"),
            without_rollout=self._count("calls WHERE rollout IS NULL"),
            superseded=self._count("seen") - self._count("calls"),
            other_mode=self._largest_tallies("left out").get("mode", 0),
            tasks_cut=self._count("calls WHERE task_cut"),
            period=None if first is None else (first, last),
            budget=RecordedBudget(*usual or ()),
            budgets=self._count(f"({budgets})"),
            drops=self._counts_by("reason"),
            failures=self._counts_by("failure", "failed"),
            replies=self._largest_tallies("cut by"),
            turns=self._turns(),
            worst_rollouts=self._worst_rollouts(),
            sources=self._largest_tallies("source"),
            source_tokens=self._number("SELECT sum(amount) FROM tallies WHERE kind = 'source'"),
            caps=self._needed_caps(),
        )

    def _turns(self) -> list[TurnLengths]:
        self._database.executescript(f"""
            CREATE TABLE turns AS SELECT asked, forwarded, min({LAST_TURN},
                row_number() OVER (PARTITION BY rollout, attempt ORDER BY at, position)) AS turn
            FROM calls WHERE rollout IS NOT NULL;
            DELETE FROM turns WHERE asked IS NULL;
            CREATE INDEX by_turn ON turns (turn, asked, forwarded);
        """)
        counts = self._database.execute("SELECT turn, count(*) FROM turns GROUP BY 1").fetchall()
        return [self._turn_lengths(number, calls) for number, calls in counts]

    def _turn_lengths(self, number: int, calls: int) -> TurnLengths:
        rows = f"turns WHERE turn = {number}"
        return TurnLengths(
            number=number,
            calls=calls,
            median=self._percentile(50, "asked", rows) or 0,
            p90=self._percentile(90, "asked", rows) or 0,
            longest=self._percentile(100, "asked", rows) or 0,
            forwarded=self._percentile(50, "forwarded", f"{rows} AND forwarded IS NOT NULL"),
        )

    def _worst_rollouts(self) -> list[WorstRollout]:
        """Healthy ones are listed, by their longest prompt, only if there are no others."""
        # Beside a single max(), SQLite takes `source` from the row that has the maximum.
        self._database.execute(f"""
            CREATE TABLE attempts AS SELECT rollout, attempt, NULL AS failure, count(*) AS calls,
                count(*) FILTER (WHERE reason IN {tuple(AGENT_FAULTS)}) AS dropped,
                sum(task_cut) AS tasks_cut, sum(outcome = 'truncated') AS truncated,
                max(asked) AS longest, source, count(reason) AS any_drops
            FROM calls WHERE rollout IS NOT NULL GROUP BY rollout, attempt
            UNION ALL SELECT rollout, attempt, failure, 0, 0, 0, 0, NULL, NULL, 0 FROM failed
        """)
        troubled = "attempts WHERE failure NOTNULL OR any_drops OR tasks_cut OR truncated"
        among = troubled if self._count(troubled) else "attempts"
        query = f"""
            SELECT rollout, attempt, max(failure), sum(calls), sum(dropped), sum(tasks_cut),
                sum(truncated), max(longest), max(source)
            FROM attempts WHERE rollout IN (SELECT rollout FROM {among}) GROUP BY rollout, attempt
            ORDER BY max(failure) ISNULL, 5 DESC, 6 DESC, 7 DESC, 8 DESC, rollout LIMIT {_TOP}
        """
        return [WorstRollout(*row) for row in self._database.execute(query)]

    def _needed_caps(self) -> NeededCaps:
        over_budget = f"calls WHERE {_WAS_OVER_BUDGET}"
        count = self._count(over_budget)
        return NeededCaps(
            over_budget=count,
            prompt_cap=self._percentile(99, "asked", over_budget),
            window=self._percentile(99, "asked + reply_room", over_budget),
            other_cuts=self._count(f"calls WHERE {_WAS_CUT}") - count,
            capped_replies=self._count("calls WHERE capped"),
            response_cap=self._percentile(99, "requested", "calls WHERE capped"),
        )

    def _number(self, query: str) -> int:
        return int(self._database.execute(query).fetchone()[0] or 0)

    def _count(self, rows: str) -> int:
        return self._number(f"SELECT count(*) FROM {rows}")

    def _counts_by(self, column: str, table: str = "calls") -> dict[str, int]:
        query = f"""SELECT {column}, count(*) FROM {table} WHERE {column} IS NOT NULL
            GROUP BY 1 ORDER BY 2 DESC, 1"""
        return dict(self._database.execute(query))

    def _largest_tallies(self, kind: str) -> dict[str, int]:
        query = f"""SELECT name, sum(amount) FROM tallies WHERE kind = ?
            GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT {_TOP}"""
        return dict(self._database.execute(query, [kind]))

    def _percentile(self, percent: int, value: str, rows: str) -> int | None:
        """Unknown values rank highest, since a reply with no limit is not a short one."""
        count = self._count(rows)
        if not count:
            return None
        rank = math.ceil(count * percent / 100)
        query = f"SELECT {value} FROM {rows} ORDER BY 1 NULLS LAST LIMIT 1 OFFSET {rank - 1}"
        found: int | None = self._database.execute(query).fetchone()[0]
        return found
