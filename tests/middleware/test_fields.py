"""What real vLLM with the middleware makes of the field `rollfit`."""

import json
import uuid

import httpx
import pytest

from rollfit import __version__
from rollfit.core import middleware
from tests.middleware.chats import ask, post
from tests.support import by_heart

SO_FAR = {"reply_ids": [5, 6], "reply_logprobs": [-1, -1]}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}


def test_it_announces_itself(reciter):
    answer = httpx.get(reciter.url + middleware.PATH)

    assert middleware.is_announced(answer.content)
    assert answer.json()["version"] == __version__


@pytest.mark.parametrize("stream", [False, True])
def test_ids_are_run_in_place_of_the_messages(reciter, stream):
    whole = ask(reciter, stream=stream)
    too_long = [{"role": "user", "content": [{"type": "text", "text": "x" * by_heart.WINDOW}]}]

    fields = {"prompt_ids": whole["prompt_ids"]}
    reply = ask(reciter, stream=stream, messages=too_long, rollfit=fields)

    assert reply == whole | {"logprobs": pytest.approx(whole["logprobs"], abs=1e-3)}


@pytest.mark.parametrize("so_far", [{}, SO_FAR])
def test_the_salt_still_parts_the_cache(reciter, so_far):
    def cached(salt):
        fields = {"prompt_ids": [7] * 100, **so_far}
        answer = post(reciter, rollfit=fields, cache_salt=salt, max_tokens=3).json()
        return (answer["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)

    first, second = uuid.uuid4().hex, uuid.uuid4().hex
    assert [cached(first), cached(first), cached(second)] == [0, 96, 0]


@pytest.mark.parametrize("stream", [False, True])
def test_what_is_wrong_gets_a_400_and_the_engine_lives(reciter, stream):
    vocabulary = json.loads((by_heart.trained() / "seed-0/config.json").read_text())["vocab_size"]
    image = [{"role": "user", "content": [IMAGE]}]
    wrong = [
        ("Expected `object`", {"rollfit": [1]}),
        ("unknown field `ids`", {"rollfit": {"ids": [1]}}),
        ("length >= 1", {"rollfit": {"prompt_ids": []}}),
        (">= 0", {"rollfit": {"prompt_ids": [-1]}}),
        ("got `bool`", {"rollfit": {"prompt_ids": [True]}}),
        ("got `float`", {"rollfit": {"prompt_ids": [1.5]}}),
        (">= 0", {"rollfit": {"routes": {"start": -1}}}),
        ("unknown field `end`", {"rollfit": {"routes": {"end": 1}}}),
        ("not below", {"rollfit": {"prompt_ids": [vocabulary]}}),
        ("not below", {"rollfit": {"prompt_ids": [2**70]}}),
        ("not below", {"rollfit": SO_FAR | {"reply_ids": [1, vocabulary]}}),
        ("one finite logprob", {"rollfit": {"reply_ids": [1]}}),
        ("maximum context length", {"rollfit": {"prompt_ids": [1] * (by_heart.WINDOW + 1)}}),
        ("max_tokens", {"rollfit": {"prompt_ids": [1] * by_heart.WINDOW}}),
        ("media", {"rollfit": {"prompt_ids": [1]}, "messages": image}),
        ("more than the 1", {"rollfit": SO_FAR, "max_tokens": 1}),
        ("`n`", {"rollfit": SO_FAR, "n": 2, "temperature": 1}),
        ("`use_beam_search`", {"rollfit": SO_FAR, "use_beam_search": True}),
        ("`presence_penalty`", {"rollfit": SO_FAR, "presence_penalty": 1}),
        ("`frequency_penalty`", {"rollfit": SO_FAR, "frequency_penalty": 1}),
        ("`bad_words`", {"rollfit": SO_FAR, "bad_words": ["two calls"]}),
        ("`thinking_token_budget`", {"rollfit": SO_FAR, "thinking_token_budget": 0}),
        ("`structured_outputs`", {"rollfit": SO_FAR, "response_format": {"type": "json_object"}}),
        # This grammar is the parser's, and not in the request.
        ("`structured_outputs`", {"rollfit": SO_FAR, "tool_choice": "required"}),
    ]
    for cause, fields in wrong:
        response = post(reciter, stream=stream, **fields)
        assert (response.status_code, cause in response.text) == (400, True), response.text

    assert ask(reciter, max_tokens=1)["ids"]
