"""A reply that goes on from a cut is the reply that was never cut, on real vLLM."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.middleware.chats import ask, cut, post
from tests.support import by_heart

streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


def assert_the_same_at_every_cut(reciter, **fields):
    """Also at the last token, since an abort may hide a reply's end. Gives the whole reply."""
    whole = ask(reciter, **fields)

    def check(at):
        # No weights give these logprobs, so a reply that began again would show.
        marked = whole | {"logprobs": [-7.5] * at + whole["logprobs"][at:]}
        expected = marked | {"logprobs": pytest.approx(marked["logprobs"], abs=1e-3)}
        assert ask(reciter, **fields, rollfit=cut(marked, at)) == expected, f"cut at {at}"

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(check, range(1, len(whole["ids"]) + 1)))
    return whole


@streamed_or_not
def test_reasoning_text_and_two_tool_calls(reciter, stream):
    whole = assert_the_same_at_every_cut(reciter, stream=stream)

    assert whole["reasoning"].strip() == by_heart.REASONING
    assert whole["content"].strip() == by_heart.TEXT
    calls = [call | {"arguments": json.loads(call["arguments"])} for call in whole["calls"]]
    assert calls == by_heart.CALLS
    assert whole["finish_reason"] == "tool_calls"
    assert whole["usage"]["completion_tokens"] == len(whole["ids"])
    # These tokens end inside a character: two in ☀, one in ü, and two each in 東 and 京.
    assert [text for text, _ in whole["spelling"]].count("") == 7


@streamed_or_not
@pytest.mark.parametrize(
    ("fields", "reasoning", "ending"),
    [
        ({"stop": ["two cities"]}, "They ask about", ("stop", "two cities")),
        (
            {"stop": ["two cities"], "include_stop_str_in_output": True},
            "They ask about two cities",
            ("stop", "two cities"),
        ),
        # The first " two" is among the tokens that cannot end the reply.
        (
            {"stop": [" two"], "min_tokens": 8},
            "They ask about two cities, so I need",
            ("stop", " two"),
        ),
        ({"max_tokens": 6}, "They ask about two", ("length", None)),
    ],
    ids=["stop", "stop_is_kept", "min_tokens", "max_tokens"],
)
def test_stop_strings_and_limits_count_from_the_start(reciter, stream, fields, reasoning, ending):
    whole = assert_the_same_at_every_cut(reciter, stream=stream, **fields)

    assert whole["reasoning"].strip() == reasoning
    assert (whole["finish_reason"], whole["stop_reason"]) == ending


@streamed_or_not
def test_a_stop_id(reciter, stream):
    stop_id = ask(reciter, max_tokens=4)["ids"][-1]

    whole = assert_the_same_at_every_cut(reciter, stream=stream, stop_token_ids=[stop_id])

    assert (len(whole["ids"]), whole["stop_reason"]) == (4, stop_id)


def test_a_reply_ends_with_the_window(reciter):
    prompt_ids = ask(reciter, max_tokens=1)["prompt_ids"]
    prompt_ids = (prompt_ids * by_heart.WINDOW)[-(by_heart.WINDOW - 5) :]
    whole = ask(reciter, rollfit={"prompt_ids": prompt_ids})
    assert (len(whole["ids"]), whole["finish_reason"]) == (5, "length")

    for at in (4, 5):
        reply = ask(reciter, rollfit={"prompt_ids": prompt_ids, **cut(whole, at)})
        assert reply == whole | {"logprobs": pytest.approx(whole["logprobs"], abs=1e-3)}


@streamed_or_not
def test_logprobs_need_not_be_asked_for(reciter, stream):
    whole = ask(reciter, stream=stream)

    reply = ask(reciter, stream=stream, logprobs=False, rollfit=cut(whole, 30))

    assert reply == whole | {"logprobs": [], "spelling": []}


def test_new_tokens_keep_their_alternatives(reciter):
    so_far = cut(ask(reciter, max_tokens=2), 2)

    answer = post(reciter, max_tokens=4, top_logprobs=3, rollfit=so_far).json()

    tokens = answer["choices"][0]["logprobs"]["content"]
    assert [len(token["top_logprobs"]) for token in tokens] == [1, 1, 3, 3]


def test_the_model_reads_the_earlier_tokens(reciter):
    """They are not its own reply here, so the same ids after them would give other logprobs."""
    weights = reciter.weights(seed=0)
    reciter.load(weights)
    earlier = ask(reciter, max_tokens=12)["ids"][::-1]
    so_far = {"reply_ids": earlier, "reply_logprobs": [-1] * 12}

    reply = ask(reciter, max_tokens=20, rollfit=so_far, cache_salt="reads")

    own = reciter.logprobs(weights, reply["prompt_ids"], reply["ids"])
    assert reply["ids"][:12] == earlier
    assert reply["logprobs"] == pytest.approx([-1] * 12 + own[12:], abs=1e-3)
