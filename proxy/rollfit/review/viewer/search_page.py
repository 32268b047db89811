"""The page of a search."""

from itertools import islice
from typing import NamedTuple

from rollfit.review.display.search_summary import (
    first_match,
    matches,
    runs_that_match,
    search_charts,
)
from rollfit.review.reading.detokenizing import Detokenizers
from rollfit.review.reading.hits import Hit
from rollfit.review.reading.search import Search, SearchTerms
from rollfit.review.reading.stores import RolloutRef
from rollfit.review.viewer import addresses
from rollfit.review.viewer.addresses import SearchQuery
from rollfit.review.viewer.cache import StepCache
from rollfit.review.viewer.pages import WebPage, paged
from rollfit.store.browser import StepKey

_ROLLOUTS_A_PAGE = 25
_HITS_A_ROLLOUT = 4
_MOST_CHARTED_RUNS = 3
_SECONDS = 0.4  # for so long a request searches, before it answers with what there is


class _ShownRollout(NamedTuple):
    ref: RolloutRef
    step: StepKey | None
    hits: list[tuple[Hit, str]]  # each with the URL of its turn
    has_more: bool


def search(cache: StepCache, detokenizers: Detokenizers, query: SearchQuery) -> WebPage:
    runs = [run for run in dict.fromkeys(key.run for key in cache.sizes) if run]
    values: dict[str, object] = {"query": query, "runs": runs}
    if not query.q:
        return WebPage("search.html", values)

    def ask(step: int | None, seconds: float) -> Search:
        terms = SearchTerms(query.q, query.run, step, query.mode)
        return cache.surveys.ask(terms, lambda: Search(cache.stores, detokenizers, terms), seconds)

    # The charts have every step, also when only one is listed. What is asked last goes on first.
    charted = ask(None, _SECONDS if query.step is None else 0)
    listed = charted if query.step is None else ask(query.step, _SECONDS)

    page = paged(range(listed.matching), query.page, _ROLLOUTS_A_PAGE)
    refs = islice(listed.found(skip=(page.number - 1) * _ROLLOUTS_A_PAGE), _ROLLOUTS_A_PAGE)
    charts = [
        (first_match(steps), search_charts(steps, lambda key: query.url(**key._asdict())))
        for steps in list(runs_that_match(charted).values())[:_MOST_CHARTED_RUNS]
    ]
    steps = [found for key, found in charted.sections.items() if isinstance(key, StepKey)]
    values |= {
        "is_whole": charted.is_whole and listed.is_whole,
        "is_list_whole": listed.is_whole,
        "steps": len(steps),
        "steps_searched": sum(findings.is_whole for findings in steps),
        "problems": charted.problems,
        "matches": matches(listed),
        "charts": charts,
        "page": page,
        "rollouts": [_shown(listed, ref) for ref in refs],
    }
    return WebPage("search.html", values)


def _shown(search: Search, ref: RolloutRef) -> _ShownRollout:
    hits = list(islice(search.hits(ref), _HITS_A_ROLLOUT + 1))
    text = search.terms.text
    linked = [(hit, addresses.of_turn(ref, hit.turn, q=text)) for hit in hits[:_HITS_A_ROLLOUT]]
    step = StepKey(ref.finished.run, ref.finished.step) if ref.finished else None
    return _ShownRollout(ref, step, linked, len(hits) > len(linked))
