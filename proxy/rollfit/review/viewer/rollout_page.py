"""The page of one rollout, or of a call that names none."""

import math
from bisect import bisect
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from rollfit.core.errors import HttpError
from rollfit.review.display.prompt_text import PromptSection, TextRun, prompt_sections, runs_of
from rollfit.review.reading.as_trained import JudgedReply
from rollfit.review.reading.detokenizing import Detokenizer, Detokenizers
from rollfit.review.reading.hits import places, spelling_in
from rollfit.review.reading.steps import StepRollouts
from rollfit.review.reading.stores import RolloutLocation, RolloutRef, lone_call_ref, reward_order
from rollfit.review.reading.summary import RolloutSummary
from rollfit.review.reading.transcript import Transcript, TranscriptTurn
from rollfit.review.viewer.addresses import TURNS_A_PAGE, RolloutQuery
from rollfit.review.viewer.cache import StepCache
from rollfit.review.viewer.pages import WebPage, paged
from rollfit.store.browser import StepKey

_MOST_IDS = 100  # that begin with what was typed
# A token's shade changes at these probabilities. The ranges have the classes p0 to p4 in style.css.
_SHADE_BOUNDS = (0.01, 0.1, 0.5, 0.9)


class _TurnLimits(NamedTuple):
    """How much of a turn is shown. None is all."""

    characters: int | None = None  # of one text
    tokens: int | None = None  # of one reply
    replies: int | None = None
    unseen_messages: int | None = None


_AMONG_OTHERS = _TurnLimits(characters=1400, tokens=800, replies=4, unseen_messages=20)
_ALONE = _TurnLimits()


class _InItsGroup(NamedTuple):
    summary: RolloutSummary | None = None
    group: Sequence[RolloutSummary] = ()  # lowest reward first
    is_provisional: bool = False  # only its group has been read, and the step may change it


class ReadRollout(NamedTuple):
    transcript: Transcript
    group: Sequence[RolloutSummary]
    is_provisional: bool
    detokenizers: dict[int, Detokenizer]  # by the turn's number
    problems: list[str]  # with those


class _ShadedToken(NamedTuple):
    text: str
    shade: str  # a class of style.css
    title: str  # shown when the pointer is over it


class _ShownPrompt(NamedTuple):
    sections: list[PromptSection]
    replies: list[tuple[JudgedReply, list[_ShadedToken]]]


class _ShownTurn(NamedTuple):
    turn: TranscriptTurn
    unseen_messages: list[tuple[int, list[TextRun]]]
    unplaced_images: list[TextRun]
    prompts: list[_ShownPrompt]
    has_more: bool  # replies or unseen messages than are shown


async def rollout(cache: StepCache, detokenizers: Detokenizers, query: RolloutQuery) -> WebPage:
    is_typed = query.era is None  # the viewer's own links have an era and a store
    ids = cache.stores.ids_for(query.id, _MOST_IDS) if is_typed else [query.id]
    if len(ids) > 1:
        return WebPage("ids.html", {"start": query.id, "ids": ids, "most": _MOST_IDS})
    with_id = cache.stores.find(ids[0]) if ids else []
    if is_typed:
        named = [ref for ref in with_id if query.attempt in ("", ref.key.attempt_id)]
    else:
        # A link from a viewer with other stores may have the wrong one.
        named = [ref for ref in with_id if ref.key == (query.id, query.attempt, query.era)]
        named.sort(key=lambda ref: ref.store != query.store)
    if not named:
        attempt = f" with the attempt {query.attempt!r}" if query.attempt else ""
        raise HttpError(404, f"There is no rollout {query.id!r}{attempt} in this store.")
    others = [each for each in with_id if each is not named[0]]
    return await _page(cache, detokenizers, named[0], others, query)


async def call(cache: StepCache, detokenizers: Detokenizers, query: RolloutQuery) -> WebPage:
    """Its cursor is enough in each store, since its id says which is meant."""
    for store, browser in enumerate(cache.stores.browsers):
        record = browser.call(query.cursor)
        if record is None or record.rollout_id is not None:
            continue
        if record.id == query.id or (not query.id and store == query.store):
            ref = lone_call_ref(store, record.id, query.cursor)
            return await _page(cache, detokenizers, ref, [], query)
    raise HttpError(404, "There is no such call in this store.")


async def read_rollout(
    cache: StepCache, detokenizers: Detokenizers, ref: RolloutRef
) -> ReadRollout:
    packed = cache.stores.read(ref)
    if packed is None:
        raise HttpError(404, "This rollout has been removed from the store, by --max-store-bytes.")
    summary, group, is_provisional = _in_its_group(cache, ref)
    transcript = Transcript(cache.stores.browsers[ref.store], ref, packed, summary)
    for name in filter(None, set(transcript.tokenizer_names(detokenizers).values())):
        await detokenizers.fetch(name)
    by_number, problems = transcript.load_detokenizers(detokenizers)
    return ReadRollout(transcript, group, is_provisional, by_number, problems)


async def _page(
    cache: StepCache,
    detokenizers: Detokenizers,
    ref: RolloutRef,
    others: list[RolloutRef],
    query: RolloutQuery,
) -> WebPage:
    read = await read_rollout(cache, detokenizers, ref)
    transcript = read.transcript
    listed = transcript.conversations.get(query.conversation or "", transcript.turns)
    page = paged(listed, query.page, TURNS_A_PAGE)
    turns = page.items
    if query.turn is not None:
        if not 1 <= query.turn <= len(transcript.turns):
            raise HttpError(404, f"This rollout has no turn {query.turn}.")
        turns = [transcript.turns[query.turn - 1]]
    is_alone = query.turn is not None
    shown = [shown_turn(read, turn, is_alone, query.q) for turn in turns]
    values = {
        "ref": ref,
        "transcript": transcript,
        "key": StepKey(transcript.rollout.run, transcript.rollout.step),
        "group": read.group,
        "is_provisional": read.is_provisional,
        "others": others,
        "problems": read.problems,
        "query": query,
        "page": page,
        "page_of": {turn.number: index // TURNS_A_PAGE + 1 for index, turn in enumerate(listed)},
        "shown_turns": shown,
        "shade_bounds": _SHADE_BOUNDS,
    }
    return WebPage("rollout.html", values)


def _in_its_group(cache: StepCache, ref: RolloutRef) -> _InItsGroup:
    finished = ref.finished
    if ref.state != "finished" or finished is None:
        return _InItsGroup()
    key = StepKey(finished.run, finished.step)
    location = RolloutLocation(ref.store, finished.cursor)
    members = cache.stores.group_of(ref)

    step = cache.step(key, seconds=0.1) if key in cache.sizes else None
    is_provisional = False
    if step is None or step.summary(location) is None:  # the page does not wait for the whole step
        step = StepRollouts(cache.stores, key).read_now(members)
        is_provisional = finished.mode == "train" and not step.is_self_contained()

    summaries = filter(None, map(step.summary, members))
    # By location, since a store and its copy give the same summary twice.
    distinct = {each.location: each for each in summaries if each.mode == finished.mode}
    group = sorted(distinct.values(), key=lambda summary: reward_order(summary.reward))
    return _InItsGroup(step.summary(location), group, is_provisional)


def shown_turn(
    read: ReadRollout, turn: TranscriptTurn, is_alone: bool = False, wanted: str = ""
) -> _ShownTurn:
    """Wherever a reply has the text `wanted`, it is marked."""
    transcript, detokenizer = read.transcript, read.detokenizers.get(turn.number)
    most = _ALONE if is_alone else _AMONG_OTHERS
    prompts = []
    for prompt in transcript.prompts(turn, detokenizer, whole=is_alone)[: most.replies]:
        sections = prompt_sections(prompt, turn, detokenizer, most_characters=most.characters)
        replies = [
            (reply, _shaded_tokens(reply, detokenizer, most.tokens, wanted) if detokenizer else [])
            for reply in prompt.replies[: most.replies]
        ]
        prompts.append(_ShownPrompt(list(sections), replies))

    messages = transcript.unseen_messages(turn, whole=is_alone)
    unseen = [
        (at, runs_of(parts, most.characters)) for at, parts in messages[: most.unseen_messages]
    ]
    shown_replies = sum(len(prompt.replies) for prompt in prompts)
    has_more = shown_replies < len(turn.call.choices) or len(unseen) < len(messages)
    unplaced = runs_of(transcript.unplaced_images(turn, whole=is_alone), None)
    return _ShownTurn(turn, unseen, unplaced, prompts, has_more)


def _shaded_tokens(
    reply: JudgedReply, detokenizer: Detokenizer, most: int | None, wanted: str
) -> list[_ShadedToken]:
    """A reply with far more than `most` tokens loses its middle, unless it has `wanted`."""
    count = len(reply.ids)
    if wanted and (spelling := spelling_in(detokenizer.text(reply.ids), wanted)):
        return _marked(list(_shade(reply, detokenizer, 0, count)), spelling)
    if most is None or count <= most * 1.25:
        return list(_shade(reply, detokenizer, 0, count))
    half = most // 2
    return [
        *_shade(reply, detokenizer, 0, half),
        _ShadedToken(f"{count - 2 * half:,} tokens not shown", "skipped", ""),
        *_shade(reply, detokenizer, count - half, count),
    ]


def _marked(tokens: list[_ShadedToken], wanted: str) -> list[_ShadedToken]:
    ends = list(accumulate(len(token.text) for token in tokens))
    for start, stop in places("".join(token.text for token in tokens), wanted):
        for index in range(bisect(ends, start), bisect(ends, stop - 1) + 1):
            tokens[index] = tokens[index]._replace(shade=f"{tokens[index].shade} found")
    return tokens


def _shade(
    reply: JudgedReply, detokenizer: Detokenizer, start: int, stop: int
) -> Iterator[_ShadedToken]:
    """The less likely the model found a token, the darker it is."""
    ids = reply.ids[start:stop]
    logprobs = (reply.logprobs or [])[start:stop]
    for piece in detokenizer.pieces(ids):
        title = "id " + ", ".join(map(str, ids[piece.start : piece.stop]))
        probability = 1.0
        if logprobs:
            logprob = sum(logprobs[piece.start : piece.stop])
            probability = math.exp(min(logprob, 0))
            title += f"\nlogprob {logprob:.4g}\nprobability {probability:.3g}"
        yield _ShadedToken(piece.text, f"p{bisect(_SHADE_BOUNDS, probability)}", title)
