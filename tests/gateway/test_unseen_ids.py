"""Ids that the agent never got, and tokens whose ids the gateway never got."""

import pytest

from tests.gateway.trained import batch_of, trained_ids
from tests.support.words import user
from tests.training.records import metric, untrained

both = pytest.mark.parametrize("stream", [False, True])


@both
@pytest.mark.parametrize(
    ("kept", "behind", "fields", "stop_reason"),
    [
        ("Run it. Observation:", " all is well", {}, "Observation:"),
        ("Run it. Observation:", " all is well", {}, None),  # a gateway left the reason out
        ("Run it. Observation:", " and Observation: again<|im_end|>", {}, "Observation:"),
        ("Run it. Observation:", "", {}, "Observation:"),
        ("Observation: too early. Observation:", " so", {"min_tokens": 5}, "Observation:"),
        ("It never stops.<|im_end|>", "", {}, None),
    ],
)
def test_ids_behind_a_stop_string_have_no_loss(serve, stream, kept, behind, fields, stop_reason):
    agent = serve()
    encode = agent.gateway.models.known[0].vocabulary.encode
    script = {"token_ids": encode(kept) + encode(behind), "stop_reason": stop_reason}
    agent.chat(rollout="r", stop=["Never", "Observation:"], stream=stream, fake=script, **fields)
    batch = batch_of(agent, "r", other_sampling="keep")
    assert trained_ids(batch) == [encode(kept)]
    assert untrained(batch).get("past_stop", 0) == len(encode(behind))


def test_a_stop_string_on_real_vllm_leaves_no_id_behind(serve, vllm_url):
    agent = serve(vllm_url)
    asked = [user("Count from one to ten in words.")]
    agent.chat(asked, stop=["e"], temperature=0, max_tokens=16)
    (choice,) = agent.call()["choices"]
    assert (choice["finish_reason"], choice["tokens_past_stop"]) == ("stop", 0)


@both
def test_hidden_ids_are_counted_from_the_usage_on_real_vllm(serve, vllm_url, stream):
    agent = serve(vllm_url)
    three = {"max_tokens": 3, "ignore_eos": True, "stream": stream}
    agent.chat(rollout="shown", **three)
    agent.chat(rollout="hidden", include_reasoning=False, **three)
    hidden = agent.calls()[1]
    assert (hidden["reply_tokens"], hidden["choices"][0]["token_ids"]) == (3, None)
    batch = batch_of(agent, "shown", "hidden")
    assert (metric(batch, "tokens/sampled"), untrained(batch)) == (6, {"ids_missing": 3})


def chunk(index, **fields):
    return {"choices": [{"index": index, "delta": {"content": "a"}, **fields}]}


@pytest.mark.parametrize(
    ("events", "choices"),
    [
        ([chunk(0), chunk(0, token_ids=[5], finish_reason="stop")], 1),
        ([chunk(0, token_ids=[5], finish_reason="stop"), chunk(1, finish_reason="stop")], 2),
    ],
)
def test_a_reply_with_only_some_of_its_ids_is_no_sample(serve, events, choices):
    agent = serve()
    usage = {"choices": [], "usage": {"prompt_tokens": 32, "completion_tokens": 6}}
    agent.chat(stream=True, n=choices, fake={"events": [*events, usage, "[DONE]"]})
    assert (agent.call()["drop_reason"], agent.call()["reply_tokens"]) == ("bad_output", 6)
