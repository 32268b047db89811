"""`rollfit show --grep`: the hits of a search as lines for a terminal, each as it is found."""

from collections.abc import Iterator, Sequence

from click import style

from rollfit.review.display import words
from rollfit.review.display.search_summary import first_match, matches, runs_that_match, share_table
from rollfit.review.reading.hits import Hit
from rollfit.review.reading.search import Search
from rollfit.review.reading.stores import RolloutRef, Stores
from rollfit.store.browser import StepKey
from rollfit.telemetry.log import printable

_MOST_HITS = 5  # of one rollout, among others


def search_lines(stores: Stores, search: Search, limit: int | None) -> Iterator[str]:
    """The first `limit` rollouts that match, and then the figures of all."""
    shown = 0
    for ref in filter(None, search.update(stores.steps())):
        if limit is None or shown < limit:
            yield from hit_lines(ref, list(search.hits(ref)), _MOST_HITS)
            shown += 1
            if shown == limit:
                yield style("Searching the rest, to count them.", dim=True)
    if shown:
        yield ""
    yield f"{matches(search)}."
    if hidden := search.matching - shown:
        yield f"{hidden:,} more are not shown: --limit 0 lists all."
    for steps in runs_that_match(search).values():
        first = first_match(steps)
        if first and len(steps) > 1:
            yield ""
            yield printable(f"The first is in {words.step_name(first)}. The share that match:")
            titles, *rows = share_table(steps).grid()
            yield style(titles, bold=True)
            yield from rows


def hit_lines(ref: RolloutRef, hits: Sequence[Hit], most: int | None = None) -> Iterator[str]:
    """A hit takes one line, so a model's text cannot pose as one of rollfit's."""
    yield f"{style(printable(ref.key.rollout_id), bold=True)}  {printable(', '.join(_facts(ref)))}"
    for hit in hits[:most]:
        before, marked, after = map(printable, hit.excerpt)
        times = f" ({hit.times:,} times)" if hit.times > 1 else ""
        place = style(f"turn {hit.turn}, {hit.part}{times}:", dim=True)
        yield f"  {place} {before}{style(marked, fg='yellow', reverse=True)}{after}"
    if not hits:
        yield "  It does not have this text."
    if most is not None and (hidden := len(hits[most:])):
        yield style(f"  and {hidden:,} more: name this rollout to list all", dim=True)


def _facts(ref: RolloutRef) -> Iterator[str]:
    if ref.key.attempt_id:
        yield f"attempt {ref.key.attempt_id}"
    if ref.state != "finished":
        yield "a call with no rollout" if ref.call_cursor else ref.state
    if finished := ref.finished:
        yield words.step_name(StepKey(finished.run, finished.step))
        if finished.mode != "train":
            yield finished.mode
        yield finished.ending or f"reward {words.close(finished.reward)}"
