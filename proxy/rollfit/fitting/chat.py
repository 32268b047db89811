"""Fit a chat request: count it, try ever shorter versions, and forward the best that was tried."""

from collections.abc import Generator
from itertools import chain
from typing import Any, NamedTuple, TypeGuard

from rollfit.core.wire import Json
from rollfit.fitting.caps import cap_observations
from rollfit.fitting.counts import Count, exact
from rollfit.fitting.estimates import Calibration, measure_by_characters
from rollfit.fitting.exchanges import Conversation, chars_by_source
from rollfit.fitting.result import Counts, Fitting, Unfit, clamp_reply
from rollfit.fitting.terms import Terms
from rollfit.fitting.texts import Measure
from rollfit.fitting.trim import Candidate, Trimmer


class _Servable(NamedTuple):
    """A candidate whose exact count leaves at least one token for the reply."""

    candidate: Candidate
    tokens: int


def fit_chat(body: Json, terms: Terms, measure: Measure | None) -> Fitting:
    if not _is_message_list(body.get("messages")):
        return clamp_reply(body, terms, counts=None)  # for upstream to refuse, in its own words

    asked = terms.after_server_cut((yield body))
    if asked is None:
        return clamp_reply(body, terms, counts=None)
    if terms.leaves_reply(asked) and not terms.budget.observation_cap:
        return clamp_reply(body, terms, Counts((asked,), (asked,)))

    if measure is None:
        characters = sum(chars_by_source(body).values())
        measure = measure_by_characters(asked, characters)
    return (yield from _fit_by_cutting(body, asked, terms, measure))


def _is_message_list(value: Any) -> TypeGuard[list[Json]]:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(message, dict) for message in value)


def _fit_by_cutting(body: Json, asked: Count, terms: Terms, measure: Measure) -> Fitting:
    messages = body["messages"]
    count: Count | None = asked

    # The observation cap applies whether or not the prompt fits. All other cuts start from here.
    if terms.budget.observation_cap:
        messages = cap_observations(messages, terms.budget.observation_cap, measure)
        if messages != body["messages"]:
            count = terms.after_server_cut((yield body | {"messages": messages}))
    if count is None and terms.budget.high_mark is None:
        return clamp_reply(body, terms, counts=None)  # nothing says that it is too long

    servable = []
    if terms.leaves_token(count):
        servable.append(_Servable(Candidate.whole(messages), count))

    first_turn_too_long = False
    if not terms.leaves_reply(count):
        conversation = Conversation.of(messages)
        first_turn_too_long = not conversation.exchanges
        servable += yield from _try_cuts(body, conversation, count, terms, measure)

    if not servable:
        return Unfit(terms.limit, (asked,), first_turn_too_long)

    best, tokens = _choose(servable, terms)
    cut = None
    if best.messages != body["messages"]:
        cut = best.describe(body["messages"])
        body = body | {"messages": best.messages}
    return clamp_reply(
        body,
        terms,
        Counts((asked,), (tokens,)),
        cut=cut,
        task_cut=best.task_cut,
        first_turn_too_long=first_turn_too_long,
    )


def _try_cuts(
    body: Json, conversation: Conversation, count: Count | None, terms: Terms, measure: Measure
) -> Generator[Json, Count | None, list[_Servable]]:
    """Count ever deeper cuts until one leaves room for the reply. Returns all the servable ones."""
    servable: list[_Servable] = []
    high_mark = terms.budget.high_mark
    if terms.truncate == "off" or high_mark is None:
        return servable

    opening, with_first_exchange = yield from _count_start(body, conversation, count)
    calibration = Calibration(exact(opening), exact(with_first_exchange), exact(count))
    trimmer = Trimmer(conversation, measure, calibration)

    # No cut of the history helps an opening that is itself too long.
    searches = []
    if opening is None or terms.leaves_token(opening):
        searches.append(trimmer.history_cuts(high_mark))
    if terms.truncate == "all":
        searches.append(trimmer.task_cuts(high_mark))

    whole = Candidate.whole(conversation.messages)
    for candidate in chain(*searches):
        if candidate.kept == whole.kept:
            continue  # already counted
        tokens = terms.after_server_cut((yield body | {"messages": candidate.messages}))
        if terms.leaves_token(tokens):
            servable.append(_Servable(candidate, tokens))
        if terms.leaves_reply(tokens):
            break
    return servable


def _count_start(
    body: Json, conversation: Conversation, whole: Count | None
) -> Generator[Json, Count | None, tuple[Count | None, Count | None]]:
    """Count the opening, and the opening with the first exchange.

    These measure the template and are never sent to generate, so the server's cut is not applied.
    """
    messages, opening, exchanges = conversation
    if not exchanges:
        return whole, None
    alone = yield body | {"messages": messages[: opening.stop]}
    with_first_exchange = yield body | {"messages": messages[: exchanges[0].stop]}
    return alone, with_first_exchange


def _choose(servable: list[_Servable], terms: Terms) -> _Servable:
    """Prefer room for the reply, then the whole task, then the shorter prompt."""

    def drawbacks(option: _Servable) -> tuple[bool, bool, int]:
        cramps_reply = not terms.leaves_reply(option.tokens)
        return cramps_reply, option.candidate.task_cut, option.tokens

    return min(servable, key=drawbacks)
