"""Hold what `show`, `view` and `report` say of a step to what its trainer logged."""

import pytest

from rollfit.review.steps import Step
from rollfit.review.stores import Stores
from rollfit.store.browser import StepKey

UNTRAINED = "rollfit/tokens/untrained/"


def shown_as_logged(store, run, step, logged):
    """Returns the viewer's lines of the step's training rollouts, for their advantages."""
    key = StepKey(run, step)
    with Stores([store]) as stores:
        found = Step(stores, key).read_now(stores.places(key))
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
    return [line for line in found.lines if line.mode == "train"]
