"""The page that has two rollouts of a step side by side, from where they part."""

from itertools import zip_longest

from rollfit.core.errors import HttpError
from rollfit.review.display.parting import Side, parting
from rollfit.review.reading.detokenizing import Detokenizers
from rollfit.review.reading.hits import excerpt
from rollfit.review.reading.stores import RolloutRef, Stores
from rollfit.review.viewer.addresses import TURNS_A_PAGE, CompareQuery
from rollfit.review.viewer.cache import StepCache
from rollfit.review.viewer.pages import WebPage, paged
from rollfit.review.viewer.rollout_page import read_rollout, shown_turn
from rollfit.store.browser import StepKey

_MARKED_CHARACTERS = 80


async def compare(cache: StepCache, detokenizers: Detokenizers, query: CompareQuery) -> WebPage:
    key = StepKey(query.run, query.step)
    named = [(query.left, query.left_attempt), (query.right, query.right_attempt)]
    both = [await read_rollout(cache, detokenizers, _find(cache.stores, key, *it)) for it in named]
    left, right = sides = [Side(each.transcript, each.detokenizers) for each in both]
    parted = parting(left, right)
    shared = parted.shared_turns if parted else 0
    page = paged(list(zip_longest(left.turns, right.turns))[shared:], query.page, TURNS_A_PAGE)
    rows = [
        [turn and shown_turn(each, turn) for each, turn in zip(both, turns, strict=True)]
        for turns in page.items
    ]
    excerpts = []
    if parted and any(parted.texts):
        stop = parted.at + _MARKED_CHARACTERS
        excerpts = [excerpt(text, parted.at, stop) for text in parted.texts]
    values = {
        "query": query,
        "key": key,
        "sides": sides,
        "group": both[0].group,
        "is_provisional": any(each.is_provisional for each in both),
        "problems": list(dict.fromkeys(problem for each in both for problem in each.problems)),
        "parted": parted,
        "excerpts": excerpts,
        "page": page,
        "rows": rows,
    }
    return WebPage("compare.html", values)


def _find(stores: Stores, key: StepKey, rollout_id: str, attempt_id: str) -> RolloutRef:
    for ref in stores.find(rollout_id):
        is_in_step = ref.finished and (ref.finished.run, ref.finished.step) == key
        if is_in_step and ref.state == "finished" and ref.key.attempt_id == attempt_id:
            return ref
    raise HttpError(404, f"No rollout {rollout_id!r} has finished in this step.")
