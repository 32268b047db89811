"""The unpadded samples, which the padded batch and the trainers' rows are made from."""

from rollfit.training import samples
from tests.training.pages import run_block
from tests.training.records import (
    build,
    call,
    healthy,
    options,
    placeholder,
    rollout,
    rows,
    untrained,
)

ROLLOUTS = [
    rollout(3, call([1], [2]), call([1, 2, 3], [4]), call([5], [6]), rollout_id="two rows"),
    healthy(7, rollout_id="alone", group_id="other"),
    rollout(1, placeholder(), rollout_id="overflow"),
    healthy(None, rollout_id="died"),
]


def test_each_has_its_rollouts_reward_advantage_and_reason_group_by_group():
    found = samples(ROLLOUTS, options(normalize_std=False, failure_reward=None))
    assert [(s.rollout.rollout_id, s.uid, s.reward, s.advantage, s.reason) for s in found] == [
        ("two rows", "task", 3, 1, None),
        ("two rows", "task", 3, 1, None),
        ("overflow", "task", 1, -1, "prompt_too_long"),
        ("alone", "other", 7, 0, None),
    ]


def test_a_rollout_without_a_reward_is_kept_with_its_reason_and_no_sample():
    found = samples(ROLLOUTS, options(failure_reward=None))
    assert [len(found.of(scored)) for scored in found.rollouts] == [2, 1, 1, 0]
    assert found.rollouts[-1].reason == "no_reward"


def test_the_batch_only_pads_them():
    found = [sample.row for sample in samples(ROLLOUTS, options())]
    unpadded = [(row.prompt.tolist(), row.response.tolist(), row.mask.tolist()) for row in found]
    assert unpadded[0] == ([1], [2, 3, 4], [1, 0, 1])
    assert rows(build(*ROLLOUTS)) == unpadded


def test_the_page_on_batches_runs(capsys):
    page = run_block("batches.md", rollouts=ROLLOUTS)
    assert capsys.readouterr().out.startswith("(5, 256) 7\n")
    page = run_block("batches.md", 1, **page)
    for name in ("only_main", "with_sub_agents"):
        assert untrained(samples(ROLLOUTS, page[name]))["side_conversation"] == 1
    old_log_probs = page["batch"]["rollout_log_probs"] + 0.01
    assert run_block("batches.md", 2, **page, old_log_probs=old_log_probs)["gap"] > 0
