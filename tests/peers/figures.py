"""Hold what `show`, `view` and `report` say of a step to what its trainer logged."""

import pytest

from rollfit.review.reading.steps import read_step
from rollfit.review.reading.stores import Stores
from rollfit.store.browser import StepKey

UNTRAINED = "rollfit/tokens/untrained/"


def shown_as_logged(store, run, step, logged):
    """Returns the viewer's summaries of the step's training rollouts, for their advantages."""
    key = StepKey(run, step)
    with Stores([store]) as stores:
        found = read_step(stores, key)
    figures = found.figures().train
    shown = {
        "rollfit/rollouts": figures.rollouts,
        "rollfit/reward/mean": figures.reward,
        "rollfit/drop_rate": figures.drop_rate,
        "rollfit/tokens/sampled": figures.ledger.sampled,
        "rollfit/tokens/trained": figures.ledger.trained,
    }
    for name in logged:
        if name.startswith(UNTRAINED):
            shown[name] = figures.ledger.untrained[name.removeprefix(UNTRAINED)]
    assert shown == pytest.approx({name: logged[name] for name in shown})
    return [summary for summary in found.summaries if summary.mode == "train"]
