"""The examples in the docstrings of the planner and of what it works with."""

import pytest

from rollfit.fitting.caps import cap_to_shed
from rollfit.fitting.estimates import steady_ratio
from rollfit.fitting.plan import ExchangeSize, Planner
from tests.support.words import fit

USUAL = ExchangeSize(total=300, result_saving=250, user_turns=0)
HUGE = USUAL._replace(total=3000, result_saving=2950)


def plan_for(exchanges):
    planner = Planner(exchanges, cuttable=lambda *_: 2900, from_person=True)
    return planner.plan(opening=300, high_mark=2400)


def test_the_worked_example_is_not_cut_at_the_high_mark():
    assert plan_for([USUAL] * 7) is None


@pytest.mark.parametrize(
    ("latest", "made_at", "removed", "without_results"),
    [
        (7, 7, [0], [1, 2, 3]),
        (8, 7, [0], [1, 2, 3]),
        (9, 7, [0], [1, 2, 3]),
        (10, 10, [0, 1, 2, 3], [4, 5, 6]),
    ],
)
def test_the_worked_example(latest, made_at, removed, without_results):
    plan = plan_for([USUAL] * (latest + 1))
    assert plan.made_at == made_at
    assert [index for index in range(latest + 1) if plan.removes(index)] == removed
    assert list(plan.omit_results) == without_results
    assert (plan.size, plan.excess) == (1650, 0)


def test_the_worked_example_shortens_a_huge_exchange():
    plan = plan_for([USUAL] * 11 + [HUGE])
    assert (plan.keep_from, plan.protected) == (11, {11})
    assert (plan.size, plan.excess) == (1675, 1625)


def test_the_worked_example_spares_a_persons_message():
    spoken = USUAL._replace(user_turns=100)
    plan = plan_for([spoken, *[USUAL] * 6, spoken])
    assert (plan.keep_from, plan.spared, plan.omit_results) == (2, {0}, range(2, 5))
    assert plan.size == 1450


def test_the_largest_texts_lose_the_most():
    assert cap_to_shed([300, 50, 600], excess=500) == 200


def test_a_ratio_near_one_stays_put():
    assert {steady_ratio(ratio) for ratio in (0.97, 1.0, 1.02)} == {1.0}


@pytest.mark.parametrize(("length", "tail"), [(400, 100), (499, 199), (500, 100)])
def test_the_tail_of_a_completions_prompt_moves_in_strides(length, tail):
    ids = list(range(length))
    result = fit({"prompt": ids}, window=None, prompt_cap=300)
    assert result.body["prompt"] == ids[:100] + ids[-tail:]
