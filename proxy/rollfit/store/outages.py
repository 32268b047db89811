"""The times at which the gateway could neither serve nor record a call.

A gateway that is killed, or whose disk is full, keeps no record of the calls that fail. Their
agents die, and would look as if they had crashed by themselves. So the store has a mark where the
latest outage ended, and a rollout that was open across it says so when it finishes.
"""

from typing import NamedTuple

from rollfit.core.record import Opening
from rollfit.store.tables import OF_EPISODE, EpisodeKey, Tables


class Outages(NamedTuple):
    number: int = 0  # so far; each start of a gateway ends one
    last_call: int = 0  # the `seq` of the last call before the latest ended


def so_far(tables: Tables) -> Outages:
    return Outages(*tables.state("outages") or ())


def note_end(tables: Tables) -> None:
    tables.set_state("outages", _with_one_more(tables))


def calls_before(
    tables: Tables, episode: EpisodeKey, opening: Opening | None, *, in_outage: bool
) -> int | None:
    """How many of its calls precede the latest outage. None if it began after that."""
    outages = _with_one_more(tables) if in_outage else so_far(tables)
    if opening is not None and opening.outages >= outages.number:
        return None
    query = f"SELECT count(*) FROM calls {OF_EPISODE} AND seq <= ?"
    calls: int = tables.db.execute(query, (*episode, outages.last_call)).fetchone()[0]
    if opening is None and not calls and not in_outage:  # only a call shows when it began
        return None
    return calls


def _with_one_more(tables: Tables) -> Outages:
    (last_call,) = tables.db.execute("SELECT coalesce(max(seq), 0) FROM calls").fetchone()
    return Outages(so_far(tables).number + 1, last_call)
