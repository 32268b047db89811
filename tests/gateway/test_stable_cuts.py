"""A 120-turn tool rollout whose turns are about 3% of the window, on a real tokenizer."""

from statistics import mean

import pytest

from benchmarks.prefix_cache import extending, rollout, sliding
from rollfit.fitting.texts import OMITTED


@pytest.mark.slow
@pytest.mark.parametrize("window", [2048, 4608, 16384])
def test_cuts_are_stable_and_leave_the_window_well_used(serve, fake, window):
    fake.configure(max_model_len=window)
    agent = serve()
    counter = agent.gateway.models.known[0].counter
    histories = list(rollout(120, window * 3 // 100, counter.count_text))
    for messages in histories:
        agent.chat(messages, rollout="r", max_tokens=256)
    calls = agent.calls(120)
    first = next(turn for turn, call in enumerate(calls) if call["outcome"] == "truncated")

    def intact(messages, cut):
        gone = {at for span in cut["removed"] for at in range(*span)}
        gone |= {*cut["replaced"], *cut["shortened"]}
        results = [m for at, m in enumerate(messages) if m["role"] == "tool" and at not in gone]
        assert OMITTED not in [result["content"] for result in results]
        return sum(counter.count_text(result["content"]) for result in results) / window

    stable = extending([call["prompt_token_ids"] for call in calls[first - 1 :]])
    used = mean(call["prompt_tokens"] / window for call in calls[first:])
    results = mean(
        intact(m, call["cut"]) for m, call in zip(histories, calls, strict=True) if call["cut"]
    )
    slid = [
        sliding(m, window - 256, lambda m: counter.count_chat({"messages": m})) for m in histories
    ]
    naive = extending(slid[first - 1 :])
    print(f"{window}: {stable:.0%} extend ({naive:.0%}), {used:.0%} used, {results:.0%} results")
    assert stable >= 0.85 > 0.3 > naive
    assert used >= 0.70
    assert results >= 0.40
