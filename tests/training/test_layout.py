from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from rollfit.core.errors import ConfigError
from tests.training.records import (
    advantages,
    build,
    call,
    healthy,
    metric,
    placeholder,
    rollout,
    rows,
)

tokens = st.lists(st.integers(1, 3), min_size=1, max_size=4)


@st.composite
def episodes(draw):
    """Turns that extend their history, break it, or get a placeholder, over a tiny vocabulary."""
    calls, history = [], []
    for kind in draw(st.lists(st.sampled_from(["on", "on", "break", "drop"]), max_size=5)):
        prompt, reply = ([] if kind == "break" else history) + draw(tokens), draw(tokens)
        calls.append(placeholder() if kind == "drop" else call(prompt, reply))
        history = prompt + reply
    return rollout(draw(st.integers(-2, 2)), *calls, group_id=draw(st.sampled_from("ab")))


def trained(batch):
    """Every token under the loss, with all that the model sees before it, and its advantage."""
    return Counter(
        (str(name), advantage[index], *prompt, *response[: index + 1])
        for name, advantage, (prompt, response, mask) in zip(
            batch["rollout_id"], batch["advantages"], rows(batch), strict=True
        )
        for index in np.flatnonzero(mask)
    )


@given(st.lists(episodes(), max_size=5), st.integers(2, 40), st.integers(2, 40))
def test_the_loss_covers_the_sampled_tokens_in_their_true_context_and_nothing_else(
    rollouts, prompt_width, response_width
):
    rollouts.append(healthy())
    widths = {"max_prompt_tokens": prompt_width, "max_response_tokens": response_width}
    batch = build(*rollouts, max_drop_rate=1, **widths)
    found = Counter((name, *ids) for name, _, *ids in trained(batch).elements())
    sampled = Counter(
        (each.rollout_id, *turn.prompt_token_ids, *reply.token_ids[: index + 1])
        for each in rollouts
        for turn in each.calls
        for reply in turn.choices
        for index in range(len(reply.token_ids))
        if not turn.is_drop
    )
    assert found <= sampled
    assert (found == sampled) == (metric(batch, "turns_too_wide") == 0)
    assert set(batch["rollout_id"]) == {each.rollout_id for each in rollouts}
    assert all(prompt and response for prompt, response, _ in rows(batch))


@given(st.lists(episodes(), max_size=6), st.integers(1, 4), st.none() | st.integers(1, 4))
def test_every_rank_and_micro_batch_has_loss_and_the_loss_is_the_same(rollouts, ranks, size):
    rollouts.append(healthy())
    plain = build(*rollouts, max_drop_rate=1)
    assume(metric(plain, "loss_tokens") >= ranks)
    try:
        batch = build(*rollouts, max_drop_rate=1, ranks=ranks, micro_batch_size=size)
    except ConfigError:
        assert metric(plain, "loss_tokens") < len(plain) + ranks
        return
    for rank in np.split(batch["response_mask"], ranks):
        assert all(micro.any() for micro in np.split(rank, len(rank) // (size or len(rank))))
    assert trained(batch) == trained(plain)
    added = metric(batch, "rows_padding") + metric(batch, "rows_split")
    assert len(batch) == len(plain) + added - metric(batch, "rows_left_out")


def test_masked_rows_are_spread_and_padding_joins_no_group():
    drops = rollout(0, placeholder()), rollout(0, placeholder())
    batch = build(*drops, healthy(), healthy(), healthy(), ranks=3)
    assert batch["drop_reason"].tolist() == ["", "prompt_too_long"] * 2 + ["", "padding"]
    assert batch["uid"].tolist() == ["task"] * 5 + ["padding"]


def test_micro_batches_of_one_lose_the_masked_row_but_not_its_vote():
    rollouts = healthy(), healthy(), healthy(), rollout(0, placeholder())
    batch = build(*rollouts, ranks=2, micro_batch_size=1)
    assert [mask for *_, mask in rows(batch)] == [[1, 0], [0, 1], [1, 1], [1, 1]]
    assert advantages(batch) == pytest.approx([0.5] * 4, abs=1e-5)


def test_fewer_tokens_than_ranks_is_a_clear_error():
    with pytest.raises(ConfigError, match="2 tokens to train on, too few for 3"):
        build(healthy(), ranks=3)
