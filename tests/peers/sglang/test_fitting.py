"""Limits and counts, against a real SGLang that generates."""

import httpx
import pytest

from rollfit.engines.sglang import replies
from tests.peers.sglang.official import Official
from tests.peers.sglang.real import BARE_CACHE, BARE_WINDOW, WINDOW, called
from tests.peers.sglang.shapes import FOR_THE_SERVER, SHAPES
from tests.support.clients import CHAT, events, padded
from tests.support.words import assistant, system, user, w

LONGEST = BARE_CACHE - 6
ROOM = BARE_WINDOW - LONGEST


def uncuttable(tokens):
    return [system(w(tokens - 15)), user("a")]


def test_it_is_found_with_no_flag(gateway, bare):
    (model,) = gateway.get("/rollfit/status").json()["models"]
    assert (model["engine"], model["server_version"]) == ("sglang", "1.0.1")
    assert (model["window"], model["counted_by"], model["shortcomings"]) == (WINDOW, "local", [])
    # This one's name is no tokenizer's, and its /v1/models states more than its cache holds.
    (model,) = bare.get("/rollfit/status").json()["models"]
    assert (model["name"], model["window"], model["counted_by"]) == ("tiny", BARE_WINDOW, "local")
    assert "--tool-call-parser" in bare.server.log


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("prompt", "limit", "wording"),
    [
        (LONGEST + 1, 1, "Input length"),
        (LONGEST, 7, "Requested token count"),
        (40, WINDOW + 1, "max_completion_tokens is too large"),
    ],
)
def test_each_of_its_overflows_is_recognised(bare_url, prompt, limit, wording, stream):
    body = {"messages": padded(prompt), "max_tokens": limit, "stream": stream}
    reply = httpx.post(bare_url + CHAT, json=body, timeout=300)
    drop = replies.classify(reply.status_code, reply.content, None)
    assert (drop.reason, drop.is_refusal) == ("prompt_too_long", True)
    assert drop.cause.startswith(wording)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("prompt", "limit", "outcome"),
    [(LONGEST, ROOM, "passed"), (LONGEST, ROOM + 1, "clamped"), (LONGEST - 10, 10**6, "clamped")],
)
def test_the_reply_gets_the_room_that_is_left(bare, prompt, limit, outcome, stream):
    body = {"messages": uncuttable(prompt), "max_tokens": limit, "ignore_eos": True}
    _, call = called(bare, **body, stream=stream)
    assert call["outcome"] == outcome
    assert (len(call["prompt_token_ids"]), call["max_tokens"]) == (prompt, BARE_WINDOW - prompt)
    (choice,) = call["choices"]
    assert len(choice["token_ids"]) == call["max_tokens"]
    assert choice["cut_by"] == {"passed": "request", "clamped": "window"}[outcome]


def test_with_a_large_cache_a_prompt_may_have_the_window_less_six(gateway):
    _, call = called(gateway, messages=uncuttable(WINDOW - 6), max_tokens=7, ignore_eos=True)
    assert (call["outcome"], call["prompt_tokens"], call["reply_tokens"]) == ("clamped", 506, 6)
    _, call = called(gateway, messages=uncuttable(WINDOW - 5), max_tokens=1)
    assert (call["drop_reason"], call["upstream"]) == ("prompt_too_long", None)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", [LONGEST + 1, BARE_WINDOW - 1, WINDOW + 50])
def test_a_prompt_over_its_limit_gets_a_placeholder_and_is_never_sent(bare, prompt, stream):
    response, call = called(bare, messages=uncuttable(prompt), max_tokens=1, stream=stream)
    assert (call["drop_reason"], call["placeholder"]) == ("prompt_too_long", True)
    assert call["upstream"] is None
    assert f"at most {LONGEST} can be served" in call["message"]
    reply = events(response)[0] if stream else response.json()
    assert reply["rollfit"]["drop_reason"] == "prompt_too_long"


def test_a_history_that_only_its_margin_refuses_is_cut(bare):
    history = [user("Go."), assistant(w(200)), user("On."), assistant("Hm.")]
    short = called(bare, messages=[*history, user("a")], max_tokens=1)[1]["prompt_tokens"]
    _, call = called(bare, messages=[*history, user(w(LONGEST + 2 - short))], max_tokens=1)
    assert (call["outcome"], call["prompt_tokens_original"]) == ("truncated", LONGEST + 1)
    assert call["prompt_tokens"] == len(call["prompt_token_ids"]) < LONGEST


def test_completions_have_the_same_limits(bare):
    _, call = called(bare, "completions", prompt=[7] * LONGEST, max_tokens=1)
    assert call["outcome"] == "passed"
    _, call = called(bare, "completions", prompt=[7] * (LONGEST + 1), max_tokens=1)
    assert (call["outcome"], call["prompt_tokens_original"]) == ("truncated", LONGEST + 1)
    _, call = called(bare, "completions", prompt=w(LONGEST - 60), max_tokens=100)
    assert (call["outcome"], call["max_tokens"], call["notes"]) == ("clamped", 60 + ROOM, [])


def test_a_prompt_that_nobody_can_count_is_sent_again_without_its_limit(bare):
    body = {"messages": [user("a")], "max_tokens": 100}
    _, call = called(bare, **body, input_ids=[7] * LONGEST)
    assert (call["outcome"], call["max_tokens"]) == ("clamped", None)
    _, call = called(bare, **body, input_ids=[7] * (LONGEST + 1))
    assert (call["drop_reason"], call["placeholder"]) == ("prompt_too_long", True)


def test_smollm2s_text_is_split_as_sglang_splits_it_and_not_as_transformers_does(gateway):
    _, call = called(gateway, **SHAPES["awkward text"], max_tokens=1)
    assert (call["counted_by"], call["prompt_tokens_original"]) == ("local", call["prompt_tokens"])


def test_counts_are_exact_on_every_shape(bare, tiny_weights, tally):
    """The tiny model has SmolLM2's template."""
    official = Official(str(tiny_weights))
    official.start(official.tokenizer.chat_template)
    for shape, body in SHAPES.items():
        _, call = called(bare, **body, max_tokens=1)
        ids = official.ids(body)
        if ids is None:
            # Kwargs that collide with its own arguments get a 500.
            expected = "upstream_error" if "chat_template_kwargs" in body else "bad_request"
            assert call["drop_reason"] == expected, shape
            tally["shapes that the server refuses"] += 1
            continue
        assert call["prompt_token_ids"] == ids, shape
        assert call["prompt_tokens_original"] == len(ids), shape
        assert call["counted_by"] == ("server" if shape in FOR_THE_SERVER else "local"), shape
        tally[f"shapes that the server accepts, counted exactly by: {call['counted_by']}"] += 1
    assert bare.metric("rollfit_count_mismatches_total") == 0
