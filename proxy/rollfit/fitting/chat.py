"""Fit a chat request: count it, try ever shorter versions, and forward the best that was tried."""

from collections.abc import Generator, Iterable
from typing import NamedTuple

from rollfit.core.images import images_in
from rollfit.core.record import Task
from rollfit.core.wire import Json
from rollfit.fitting.budget import Terms
from rollfit.fitting.caps import cap_observations
from rollfit.fitting.counts import Count, about, exact, plus
from rollfit.fitting.estimates import Calibration, measure_by_characters
from rollfit.fitting.exchanges import Outline, is_message_list
from rollfit.fitting.images import MeasureImage, image_sizes, unmeasured, without_oldest
from rollfit.fitting.result import Counts, Fit, Fitted, Fitting, Unfit, clamp_reply
from rollfit.fitting.sources import chars_by_source
from rollfit.fitting.texts import Measure
from rollfit.fitting.trim import Candidate, Trimmer, bare_opening

_NO_MARK = 1 << 40  # a high mark that no prompt reaches


class _Measures(NamedTuple):
    text: Measure
    image: MeasureImage


class _Servable(NamedTuple):
    """A candidate whose exact count leaves at least one token for the reply."""

    candidate: Candidate
    tokens: int


def fit_chat(
    body: Json,
    terms: Terms,
    measure: Measure | None,
    measure_image: MeasureImage,
    task: Task | None,
) -> Fitting:
    if not is_message_list(body.get("messages")):
        return clamp_reply(body, terms, counts=None)  # for upstream to refuse, in its own words

    asked = terms.after_server_cut((yield body))
    if asked is None:
        return clamp_reply(body, terms, counts=None)
    has_few_images = terms.takes_images_of(body["messages"])
    if terms.leaves_reply(asked) and has_few_images and not terms.budget.observation_cap:
        return clamp_reply(body, terms, Counts((asked,), (asked,)))

    if measure is None:
        characters = sum(chars_by_source(body).values())
        of_images = sum(image_sizes(body["messages"], measure_image))
        of_text = plus(asked, -of_images) if about(asked) else asked
        measure = measure_by_characters(of_text, characters)
    outline = Outline.of(body["messages"], task)
    measures = _Measures(measure, measure_image)
    return (yield from _fit_by_cutting(body, outline, asked, terms, measures))


def fit_uncounted_chat(body: Json, terms: Terms, task: Task | None) -> Fit:
    """The number of images is known even where the number of tokens is not."""
    messages = body.get("messages")
    if not is_message_list(messages) or terms.takes_images_of(messages):
        return clamp_reply(body, terms, counts=None)
    outline = Outline.of(messages, task)
    if terms.truncate != "off":
        cut = outline._replace(messages=_with_room_for_an_image(outline, terms))
        no_counts = Calibration(None, None, None)
        trimmer = Trimmer(cut, len, unmeasured, no_counts, terms.budget.max_images)
        candidate = next(trimmer.history_cuts(_NO_MARK))
        if terms.takes_images_of(candidate.messages):
            return _forward(body, outline, candidate, terms, counts=None)
    return Unfit(terms.limit, (), images=len(images_in(messages)))


def _fit_by_cutting(
    body: Json, outline: Outline, asked: Count, terms: Terms, measures: _Measures
) -> Fitting:
    count: Count | None = asked

    # The observation cap applies whether or not the prompt fits. All other cuts start from here.
    if cap := terms.budget.observation_cap:
        from_user = terms.budget.user_observations
        capped = cap_observations(outline, cap, measures.text, from_user=from_user)
        outline = outline._replace(messages=capped)
    messages = _with_room_for_an_image(outline, terms)
    if messages != body["messages"]:
        outline = outline._replace(messages=messages)
        count = terms.after_server_cut((yield body | {"messages": messages}))
    has_few_images = terms.takes_images_of(messages)
    if not has_few_images and (terms.truncate == "off" or _surplus_of_task(outline, terms) > 0):
        return Unfit(terms.limit, (asked,), images=len(images_in(messages)))
    if count is None and terms.budget.high_mark is None:
        return clamp_reply(body, terms, counts=None)  # nothing says that it is too long

    servable = []
    if has_few_images and terms.can_serve(count):
        servable.append(_Servable(Candidate.whole(messages), count))

    first_turn_too_long = False
    if not (has_few_images and terms.leaves_reply(count)):
        first_turn_too_long = not outline.exchanges
        servable += yield from _try_cuts(body, outline, count, terms, measures)

    if not servable:
        return Unfit(terms.limit, (asked,), first_turn_too_long)

    best, tokens = _choose(servable, terms)
    counts = Counts((asked,), (tokens,))
    return _forward(body, outline, best, terms, counts, first_turn_too_long=first_turn_too_long)


def _forward(
    body: Json,
    outline: Outline,
    best: Candidate,
    terms: Terms,
    counts: Counts | None,
    *,
    first_turn_too_long: bool = False,
) -> Fitted:
    asked = body["messages"]
    cut = None
    if best.messages != asked:
        cut = best.describe(asked)
        body = body | {"messages": best.messages}
    task_lost_images = cut is not None and any(at in outline.opening for at in cut.lost_images)
    return clamp_reply(
        body,
        terms,
        counts,
        cut=cut,
        task_cut=best.task_cut or task_lost_images,
        first_turn_too_long=first_turn_too_long,
        user_text_cut=best.changes_any(outline.later_user_messages(), asked),
    )


def _surplus_of_task(outline: Outline, terms: Terms) -> int:
    """How many of the opening's images are too many, if the latest one after it is to stay."""
    most = terms.budget.max_images
    if most is None:
        return 0
    in_opening = len(images_in(outline.messages[: outline.opening.stop]))
    has_later = len(images_in(outline.messages)) > in_opening
    return in_opening + has_later - most


def _with_room_for_an_image(outline: Outline, terms: Terms) -> list[Json]:
    """The messages without that surplus, if the task may be cut."""
    surplus = _surplus_of_task(outline, terms)
    if surplus <= 0 or terms.truncate != "all":
        return outline.messages
    return without_oldest(outline.messages, surplus)


def _try_cuts(
    body: Json, outline: Outline, count: Count | None, terms: Terms, measures: _Measures
) -> Generator[Json, Count | None, list[_Servable]]:
    """Count ever deeper cuts until one leaves room for the reply. Returns all the servable ones."""
    servable: list[_Servable] = []
    high_mark = terms.budget.high_mark
    if high_mark is None and not terms.takes_images_of(outline.messages):
        high_mark = _NO_MARK
    if terms.truncate == "off" or high_mark is None:
        return servable

    opening, with_first_exchange = yield from _count_start(body, outline, count)
    calibration = Calibration(exact(opening), exact(with_first_exchange), about(count))
    trimmer = Trimmer(outline, *measures, calibration, terms.budget.max_images)

    def search(candidates: Iterable[Candidate]) -> Generator[Json, Count | None, bool]:
        """Whether one of these leaves room for the reply."""
        for candidate in candidates:
            if candidate.messages == outline.messages:
                continue  # already counted
            tokens = terms.after_server_cut((yield body | {"messages": candidate.messages}))
            if terms.can_serve(tokens):
                servable.append(_Servable(candidate, tokens))
            if terms.leaves_reply(tokens):
                return True
        return False

    # No cut of the history helps an opening that is itself too long.
    if _may_fit(opening, terms) and (yield from search(trimmer.history_cuts(high_mark))):
        return servable
    if terms.truncate != "all":
        return servable

    bare = opening
    if outline.demonstrations:
        bare = yield body | {"messages": list(bare_opening(outline).values())}
        cuts = trimmer.demonstration_cuts(high_mark, exact(bare))
        if _may_fit(bare, terms) and (yield from search(cuts)):
            return servable
    yield from search(trimmer.task_cuts(high_mark, exact(bare)))
    return servable


def _may_fit(opening: Count | None, terms: Terms) -> bool:
    return opening is None or terms.can_serve(opening)


def _count_start(
    body: Json, outline: Outline, whole: Count | None
) -> Generator[Json, Count | None, tuple[Count | None, Count | None]]:
    """Count the opening, and the opening with the first exchange.

    These measure the template and are never sent to generate, so the server's cut is not applied.
    """
    messages, exchanges = outline.messages, outline.exchanges
    if not exchanges:
        return whole, None
    alone = yield body | {"messages": messages[: outline.opening.stop]}
    with_first_exchange = yield body | {"messages": messages[: exchanges[0].stop]}
    return alone, with_first_exchange


def _choose(servable: list[_Servable], terms: Terms) -> _Servable:
    """Prefer room for the reply, then the whole task, then the shorter prompt."""

    def drawbacks(option: _Servable) -> tuple[bool, bool, int]:
        cramps_reply = not terms.leaves_reply(option.tokens)
        return cramps_reply, option.candidate.task_cut, option.tokens

    return min(servable, key=drawbacks)
