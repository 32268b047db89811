"""A narrow row per call in a temporary database, which spills to disk so memory stays bounded."""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing

from rollfit.core.record import Call, Mode

MIN_REPLY = 256  # the default of --min-response-tokens, in windows of 2,048 or more
_HELD_TALLIES = 10_000

# `asked` and `forwarded` are a prompt's tokens. `requested` is the agent's limit on the reply, and
# `wanted` is the room in the window that the reply needs.
_TABLES = """
CREATE TABLE seen (id, retry_of, rollout, attempt, at, outcome, reason, task_cut, asked,
                   forwarded, wanted, requested, window, prompt_cap, response_cap, capped, source);
CREATE TABLE tallies (kind, name, amount);
"""
_VIEW = """
CREATE VIEW calls AS SELECT rowid AS position, * FROM seen
WHERE id NOT IN (SELECT retry_of FROM seen WHERE retry_of IS NOT NULL)
"""


def load(calls: Iterable[Call], mode: Mode) -> sqlite3.Connection:
    """`calls` holds a row for each call of `mode` that no retry superseded.

    `tallies` holds partial sums over superseded calls too, since their tokens were spent.
    """
    database = sqlite3.connect("")
    database.executescript(_TABLES + _VIEW)
    tallies: Counter[tuple[str, str]] = Counter()
    for call in calls:
        if call.mode != mode:
            tallies["left out", "mode"] += 1
            continue
        database.execute(f"INSERT INTO seen VALUES (?{', ?' * 16})", _row(call))
        _tally(call, tallies)
        if len(tallies) > _HELD_TALLIES:
            _spill(tallies, database)
    _spill(tallies, database)
    return database


def once_each(calls: Iterable[Call]) -> Iterator[Call]:
    """As in a batch, what is in a store and in its copy counts once."""
    with closing(sqlite3.connect("")) as database:
        database.execute("CREATE TABLE met (at, id, PRIMARY KEY (at, id)) WITHOUT ROWID")
        for call in calls:
            name = (call.timing.started_at, call.id)
            if database.execute("INSERT OR IGNORE INTO met VALUES (?, ?)", name).rowcount:
                yield call


def _row(call: Call) -> tuple[object, ...]:
    requested = call.max_tokens_requested
    if requested:
        # A client chooses its limit, and may choose one that SQLite cannot hold.
        requested = max(0, min(requested, 2**62))
    wanted = min(requested or MIN_REPLY, MIN_REPLY)
    asked = call.prompt_tokens_original
    if any(choice.prompt_token_ids for choice in call.choices):
        asked = None  # the counts of a call with several prompts are sums, which no cap applies to
    capped = any(choice.cut_by == "response_cap" for choice in call.choices)
    largest_source = max(call.prompt_chars, key=call.prompt_chars.__getitem__, default=None)
    return (
        call.id,
        call.retry_of,
        call.rollout_id,
        call.attempt_id,
        call.timing.started_at,
        call.outcome,
        call.drop_reason,
        call.task_cut,
        asked,
        call.prompt_tokens,
        wanted,
        requested,
        call.window,
        call.prompt_cap,
        call.response_cap,
        capped,
        largest_source,
    )


def _tally(call: Call, tallies: Counter[tuple[str, str]]) -> None:
    tokens = call.prompt_tokens_original or 0
    if total := sum(call.prompt_chars.values()):
        for source, characters in call.prompt_chars.items():
            tallies["source", source] += round(tokens * characters / total)
    if not call.is_drop:
        for choice in call.choices:
            tallies["cut by", choice.cut_by or ""] += 1


def _spill(tallies: Counter[tuple[str, str]], database: sqlite3.Connection) -> None:
    rows = ((*key, amount) for key, amount in tallies.items())
    database.executemany("INSERT INTO tallies VALUES (?, ?, ?)", rows)
    tallies.clear()
