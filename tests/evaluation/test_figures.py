"""An eval's statistics, against their definitions."""

import itertools
import math
import statistics
import tracemalloc
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollfit.core.record import Call, Rollout
from rollfit.evaluation.figures import Figures
from rollfit.training.samples import ScoredRollout

REWARDS = st.sampled_from([-1.0, 0.0, 0.5, 1.0, 2.0])


def scored(group, reward, prompt_tokens=10):
    return ScoredRollout(
        rollout=Rollout(rollout_id="r", group_id=group, reward=reward, scores={"style": 1.0}),
        calls=[Call(id="c", prompt_tokens=5, prompt_tokens_original=prompt_tokens)],
        sampled=0,
        untrained=Counter(),
        counts=Counter(),
        server_fault=False,
        staleness=0,
        reason=None,
        reward=reward,
    )


def metrics_of(tasks, n):
    figures = Figures(map(str, range(len(tasks))), n, solved=1)
    for group, rewards in enumerate(tasks):
        for reward in rewards:
            figures.add(scored(str(group), reward))
    return {name.removeprefix("rollfit/"): value for name, value in figures.metrics().items()}


@given(st.lists(st.lists(REWARDS, max_size=6), min_size=1, max_size=5))
def test_pass_at_k_is_the_share_of_all_draws_of_k_that_solve_the_task(tasks):
    metrics = metrics_of(tasks, n=6)
    wanted = {}
    for k in (1, 2, 4, 6):
        draws = [list(itertools.combinations(task, k)) for task in tasks if len(task) >= k]
        if draws:
            shares = [statistics.mean(max(draw) >= 1 for draw in own) for own in draws]
            wanted[f"pass@{k}"] = statistics.mean(shares)
    assert {name: metrics[name] for name in metrics if "pass@" in name} == pytest.approx(wanted)
    assert metrics["tasks/always_solved"] == sum(min(task) >= 1 for task in tasks if task)
    assert metrics["tasks/never_solved"] == sum(max(task) < 1 for task in tasks if task)
    assert metrics["missing"] == sum(6 - len(task) for task in tasks)


@given(st.lists(st.lists(REWARDS, min_size=3, max_size=3), min_size=1, max_size=5))
def test_the_standard_error_is_that_of_the_tasks_means(tasks):
    values = tasks[0] if len(tasks) == 1 else [statistics.mean(task) for task in tasks]
    wanted = statistics.stdev(values) / math.sqrt(len(values))
    assert metrics_of(tasks, n=3)["reward/stderr"] == pytest.approx(wanted, abs=1e-7)


def test_one_rollout_has_no_standard_error():
    assert "reward/stderr" not in metrics_of([[1.0]], n=1)


def test_the_cap_holds_99_of_100_prompts_as_they_were_asked():
    figures = Figures(["a"], 200, solved=1)
    for tokens in range(200, 0, -1):
        figures.add(scored("a", 1.0, prompt_tokens=tokens))
    assert figures.metrics()["rollfit/caps/prompt_tokens"] == 198


def test_nothing_is_kept_of_a_rollout():
    figures = Figures(["a"], 10_000, solved=1)
    tracemalloc.start()
    for index in range(2000):
        figures.add(scored("a", index / 7))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 16_000, "under a pointer for each"


def test_a_play_that_raised_has_solved_nothing_whatever_reward_it_is_given():
    figures = Figures(["a"], 2, solved=0)
    crashed = scored("a", 0.0)
    crashed.rollout.metadata["agent_error"] = "KeyError"
    figures.add(crashed)
    figures.add(scored("a", 0.0))
    assert figures.metrics()["rollfit/pass@1"] == 0.5
