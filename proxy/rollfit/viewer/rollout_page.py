"""A rollout's page: which episode its address names, and what it is given to show."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from rollfit.core.errors import HttpError
from rollfit.review.decoding import Decoder, Decoders
from rollfit.review.lines import Line
from rollfit.review.passages import Passage, Span, abridged, passages
from rollfit.review.steps import Step, stands_alone
from rollfit.review.stores import Found, Place, reward_order
from rollfit.review.transcript import Entry, Reply, Transcript
from rollfit.store.browser import StepKey
from rollfit.store.tables import EpisodeKey
from rollfit.viewer.filters import Number
from rollfit.viewer.library import Library
from rollfit.viewer.pages import Page, store_number
from rollfit.viewer.query import paged
from rollfit.viewer.tokens import BOUNDS, Token, tokens

_TURNS_A_PAGE = 20
# Of a turn on a page of many. Its own page has all of it.
_MOST_CHARACTERS = 1400
_MOST_TOKENS = 800
_MOST_REPLIES = 4
_MOST_MESSAGES = 20


class RolloutQuery(Struct):
    id: str = ""
    attempt: str = ""
    era: Number | None = None
    store: int = 0
    cursor: Number = 0  # of a call with no rollout
    conversation: str | None = None
    page: int = 1
    turn: int | None = None


class _Standing(NamedTuple):
    line: Line | None = None
    group: Sequence[Line] = ()
    is_provisional: bool = False  # it is judged by its group, until the whole step has been read


class _Shown(NamedTuple):
    entry: Entry
    cut_messages: list[tuple[int, list[Span]]]
    exchanges: list[tuple[list[Passage], list[tuple[Reply, list[Token]]]]]
    is_abridged: bool  # it has further replies, or further messages were cut


async def rollout(library: Library, decoders: Decoders, query: RolloutQuery) -> Page:
    """An address with only an id is of the episode that counts."""
    named = library.stores.find(query.id)
    wanted = (query.store, EpisodeKey(query.id, query.attempt, query.era or 0))
    matching = [each for each in named if (each.store, each.key) == wanted]
    if query.era is None:
        matching = [each for each in named if query.attempt in ("", each.key.attempt_id)]
    if not matching:
        attempt = f" with the attempt {query.attempt!r}" if query.attempt else ""
        raise HttpError(404, f"There is no rollout {query.id!r}{attempt} in this store.")
    others = [each for each in named if each is not matching[0]]
    return await _page(library, decoders, matching[0], others, query)


async def call(library: Library, decoders: Decoders, query: RolloutQuery) -> Page:
    store = store_number(library, query.store)
    record = library.stores.browsers[store].call(query.cursor)
    if record is None or record.rollout_id is not None:
        raise HttpError(404, "There is no such call in this store.")
    found = Found(store, EpisodeKey(record.id, "", 0), "no_rollout", call=query.cursor)
    return await _page(library, decoders, found, [], query)


async def _page(
    library: Library, decoders: Decoders, found: Found, others: list[Found], query: RolloutQuery
) -> Page:
    packed = library.stores.read(found)
    if packed is None:
        raise HttpError(404, "This rollout has been removed from the store, by --max-store-bytes.")
    standing = _standing(library, found)
    transcript = Transcript(library.stores.browsers[found.store], found, packed, standing.line)
    for source in set(transcript.sources(decoders).values()):
        if source and not decoders.has_tried(source):
            await asyncio.to_thread(decoders.load, source)  # it may have to be downloaded
    by_number, problems = transcript.decoders(decoders)

    entries = transcript.conversations.get(query.conversation or "", transcript.entries)
    page = paged(entries, query.page, _TURNS_A_PAGE)
    shown = page.items
    if query.turn is not None:
        if not 1 <= query.turn <= len(transcript.entries):
            raise HttpError(404, f"This rollout has no turn {query.turn}.")
        shown = [transcript.entries[query.turn - 1]]
    is_alone = query.turn is not None
    return Page(
        "rollout.html",
        {
            "found": found,
            "transcript": transcript,
            "key": StepKey(transcript.rollout.run, transcript.rollout.step),
            "standing": standing,
            "others": others,
            "problems": problems,
            "query": query,
            "page": page,
            "page_of": {each.number: at // _TURNS_A_PAGE + 1 for at, each in enumerate(entries)},
            "turns": [_turn(transcript, it, by_number.get(it.number), is_alone) for it in shown],
            "bounds": BOUNDS,
        },
    )


def _standing(library: Library, found: Found) -> _Standing:
    head = found.head
    if found.state != "finished" or head is None:
        return _Standing()
    key, place = StepKey(head.run, head.step), Place(found.store, head.cursor)
    group = library.stores.group_of(found)
    step = library.step(key, seconds=0.1) if key in library.sizes else None
    is_provisional = False
    if step is None or step.line(place) is None:
        step = Step(library.stores, key).read_now(group)
        is_provisional = head.mode == "train" and not stands_alone(step)
    lines = {line.place: line for line in map(step.line, group) if line and line.mode == head.mode}
    in_order = sorted(lines.values(), key=lambda line: reward_order(line.reward))
    return _Standing(step.line(place), in_order, is_provisional)


def _turn(transcript: Transcript, entry: Entry, decoder: Decoder | None, is_alone: bool) -> _Shown:
    characters = most_tokens = most_replies = most_messages = None
    if not is_alone:
        characters, most_tokens = _MOST_CHARACTERS, _MOST_TOKENS
        most_replies, most_messages = _MOST_REPLIES, _MOST_MESSAGES
    exchanges = []
    shown = 0
    for exchange in transcript.exchanges(entry, whole=is_alone)[:most_replies]:
        prompt = passages(exchange, decoder, is_cut=bool(entry.call.cut), most=characters)
        coloured = [
            (reply, list(tokens(reply, decoder, most_tokens)) if decoder else [])
            for reply in exchange.replies[:most_replies]
        ]
        shown += len(coloured)
        exchanges.append((list(prompt), coloured))
    messages = transcript.cut_messages(entry)
    as_asked = [(at, abridged(text, characters)) for at, text in messages[:most_messages]]
    is_abridged = shown < len(entry.call.choices) or len(as_asked) < len(messages)
    return _Shown(entry, as_asked, exchanges, is_abridged)
