"""Every error that vLLM is known to give, and the placeholders and errors that they become."""

import json
import math

import httpx
import openai
import pytest
import respx

from tests.support.clients import events, padded
from tests.support.servers import MODEL, ROOT
from tests.support.words import system, user, w

ERRORS = json.loads((ROOT / "tests/data/vllm-errors.json").read_text())
TOO_LONG = [system(w(300)), user("Hi.")]


def is_400(entry):
    in_stream = entry["status"] == 200 and '"code": 400' in str(entry["body"])
    return entry["status"] == 400 or in_stream


def stated_message(entry):
    body = entry["body"]
    body = json.loads(body.split("\n")[0].removeprefix("data: ")) if isinstance(body, str) else body
    return body.get("error", body)["message"]


@pytest.fixture
def replay(serve):
    """Gives a function that has a mocked upstream answer one call with a captured error."""

    def start(**flags):
        router = respx.Router(assert_all_called=False)
        router.get("/v1/models").respond(json={"data": [{"id": MODEL, "max_model_len": 4608}]})
        route = router.post("/v1/chat/completions")
        router.route().respond(404)
        transport = httpx.MockTransport(router.async_handler)
        agent = serve("http://127.0.0.1:1", transport=transport, tokenizer=MODEL, **flags)

        def call(entry):
            body = entry["body"]
            route.respond(entry["status"], text=body if isinstance(body, str) else json.dumps(body))
            # A limit of 0 is refused in the same words, whether the client or vLLM set it.
            own_fault = entry["kind"] == "invalid_request" and "must be at least 1" in str(body)
            own_fault |= entry["kind"] == "invalid_request" and "min_tokens" in str(body)
            stream = entry["status"] == 200 and isinstance(body, str)
            return agent.chat(max_tokens=0 if own_fault else 100, stream=stream)

        return agent, call

    return start


def expected_reason(entry):
    if entry["kind"] != "invalid_request":
        return "prompt_too_long"
    return "misconfigured" if " --" in stated_message(entry) else "bad_request"


def test_every_400_becomes_a_placeholder_with_its_reason_and_cause(replay):
    agent, call = replay()
    refusals = [entry for entry in ERRORS if is_400(entry)]
    assert len(refusals) > 100
    for entry in refusals:
        response = call(entry)
        reply = events(response)[0] if entry["status"] == 200 else response.json()
        assert reply["id"].startswith("chatcmpl-drop-"), entry
        assert reply["rollfit"]["drop_reason"] == expected_reason(entry), entry
        assert response.headers["x-rollfit-drop-reason"] == expected_reason(entry)
        assert reply["rollfit"]["message"].startswith(stated_message(entry)[:40])
    records = agent.calls(len(refusals))
    assert [record["drop_reason"] for record in records] == list(map(expected_reason, refusals))
    assert not any("'input':" in record["message"] for record in records)


def test_in_error_mode_every_400_stays_one(replay):
    agent, call = replay(on_overflow="error", on_bad_request="error")
    for entry in filter(is_400, ERRORS):
        response = call(entry)
        overflow = expected_reason(entry) == "prompt_too_long"
        assert response.status_code == 400
        assert (response.json()["error"]["code"] == "context_length_exceeded") == overflow
    assert all(record["is_drop"] and not record["placeholder"] for record in agent.calls(100))


def test_no_other_failure_becomes_a_placeholder(replay):
    agent, call = replay()
    others = [entry for entry in ERRORS if not is_400(entry)]
    for entry in others:
        response = call(entry)
        assert response.status_code == (503 if entry["status"] == 200 else entry["status"])
        assert response.json()["error"]["message"]
    assert {call["drop_reason"] for call in agent.calls(len(others))} == {
        "upstream_error",
        "aborted",
    }


def test_an_echo_of_the_request_cannot_pass_for_an_overflow(replay):
    echo = (
        "1 validation error:\n {'input': \"This model's maximum context length is 9, use --a-b\"}"
    )
    _, call = replay()
    reply = call({"status": 400, "kind": "", "body": {"error": {"message": echo}}}).json()
    assert reply["rollfit"]["drop_reason"] == "bad_request"


def test_the_overflow_error_has_the_wording_that_agents_recognise(serve):
    response = serve(on_overflow="error", truncate="off").chat(padded(300))
    assert response.json()["error"] == {
        "message": "This model's maximum context length is 256 tokens. However, your messages "
        "resulted in 300 tokens. Please reduce the length of the messages. "
        "(context_length_exceeded)",
        "type": "invalid_request_error",
        "param": "messages",
        "code": "context_length_exceeded",
    }


def test_placeholders_are_valid_to_the_sdk_in_every_shape(serve):
    sdk = serve(truncate="off").sdk()
    reply = sdk.chat.completions.create(model=MODEL, messages=TOO_LONG, n=3)
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    for choice in reply.choices:
        assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
        assert choice.message.content
        assert len(choice.token_ids) == len(choice.logprobs.content) == 1
        assert math.isfinite(choice.logprobs.content[0].logprob)
    assert (len(reply.prompt_token_ids), reply.usage.total_tokens) == (1, 4)

    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = sdk.chat.completions.create(model=MODEL, messages=TOO_LONG, n=2, **options)
    assert [chunk.choices[0].finish_reason for chunk in chunks] == ["length"] * 2
    assert (last.usage.completion_tokens, last.id != reply.id) == (2, True)

    text = sdk.completions.create(model=MODEL, prompt=[w(300), "a"], n=2)
    openai.types.Completion.model_validate(text.to_dict())
    assert (text.id.startswith("cmpl-drop-"), len(text.choices)) == (True, 4)
    (chunk,) = sdk.completions.create(model=MODEL, prompt=w(300), stream=True)
    assert chunk.choices[0].prompt_token_ids


def test_a_rollout_gets_three_placeholders(serve):
    agent = serve()
    statuses = [agent.chat(TOO_LONG, rollout="a").status_code for _ in range(5)]
    assert statuses == [200, 200, 200, 400, 400]
    assert agent.chat(TOO_LONG, rollout="a/attempts/2").status_code == 200
    assert agent.chat(rollout="a").status_code == 200
    assert agent.metric("rollfit_first_turn_drops_total") == 2


def test_the_breaker_turns_placeholders_into_errors_and_serves_the_healthy(serve, caplog):
    agent = serve()
    for _ in range(130):
        agent.chat(TOO_LONG, headers={"x-rollout-mode": "val"})
    assert agent.metric("rollfit_breaker_open") == 0
    statuses = [agent.chat(TOO_LONG, rollout=f"r{n}").status_code for n in range(130)]
    assert statuses == [200] * 127 + [400] * 3
    assert agent.metric("rollfit_breaker_open") == 1
    message = agent.chat(TOO_LONG).json()["error"]["message"]
    for part in (
        "maximum context length is 256",
        "prompt_too_long",
        "316 tokens",
        "the server's window",
    ):
        assert part in message
    assert "breaker is open" in caplog.text
    assert agent.chat().headers["x-rollfit-outcome"] == "passed"
    assert agent.chat(TOO_LONG, path="/rollout/x/attempt/1/v1/chat/completions").status_code == 200
    agent.post("/rollfit/breaker/reset")
    assert (agent.metric("rollfit_breaker_open"), agent.chat(TOO_LONG).status_code) == (0, 200)


def test_cut_tasks_open_the_breaker_which_may_only_warn(serve):
    agent = serve(on_breaker="warn")
    for _ in range(128):
        agent.chat(padded(300))
    assert (agent.metric("rollfit_breaker_open"), agent.chat(TOO_LONG).status_code) == (1, 200)


def test_a_placeholder_counts_no_sampled_token(serve):
    agent = serve()
    agent.chat(TOO_LONG)
    call = agent.call()
    assert (call["placeholder"], call["reply_tokens"]) == (True, 0)
    assert call["choices"][0]["cut_by"] is None


def test_each_kind_of_refusal_follows_its_own_flag(serve):
    agent = serve(on_bad_request="error")
    assert agent.chat(TOO_LONG).status_code == 200
    assert agent.chat(fake={"status": 400, "body": "No."}).status_code == 400


def test_a_refusal_after_a_served_turn_is_not_a_dropped_first_call(serve):
    agent = serve()
    agent.chat(rollout="r")
    agent.chat(TOO_LONG, rollout="r")
    assert "first_call_dropped" not in agent.calls()[-1]["notes"]


def test_metrics_count_a_placeholder_as_one_and_never_as_a_sample(serve):
    agent = serve()
    agent.chat()
    agent.chat(TOO_LONG)
    assert agent.metric("rollfit_placeholders_total") == 1
    assert agent.metric("rollfit_notes_total", note="first_turn_too_long") == 1
    assert [agent.metric(f"rollfit_reply_tokens_{part}") for part in ("count", "sum")] == [1, 4]
    assert agent.metric("rollfit_prompt_tokens_count") == 1
