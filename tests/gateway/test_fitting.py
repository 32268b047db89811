"""Overflow, clamps, trimming and counting, through a running gateway."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollfit.fitting.texts import OMITTED
from tests.support.clients import CHAT, events, padded
from tests.support.servers import MODEL, wait_for
from tests.support.tiny_vision import part, picture
from tests.support.words import assistant, system, tool, tool_loop, user, w

IMAGE = part(picture(1))
ALTERNATING = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('Conversation roles must alternate') }}{% endif %}"
    "<|im_start|>{{ m.content }}{% endfor %}"
)


@pytest.fixture
def alternating(serve, fake, tmp_path):
    (tmp_path / "t.jinja").write_text(ALTERNATING)
    fake.configure(chat_template=ALTERNATING)
    return serve(chat_template=tmp_path / "t.jinja")


def test_a_call_within_the_budget_is_not_changed(serve, fake):
    agent, messages = serve(), tool_loop(2)
    fields = {"max_tokens": 8, "novel": {"a": [1.5, None]}, "top_logprobs": 2, "logprobs": True}
    response = agent.chat(messages, rollout="r%2F1", headers={"x-attempt-id": "2"}, **fields)
    asked = {"model": MODEL, "messages": messages, **fields}
    assert fake.bodies == [asked | {"return_token_ids": True}]
    reply, call = response.json(), agent.call()
    assert reply["fake_extra"]
    assert response.headers["x-rollfit-outcome"] == call["outcome"] == "passed"
    assert response.headers["x-request-id"] == call["id"]
    assert int(response.headers["x-rollfit-prompt-tokens"]) == len(reply["prompt_token_ids"])
    assert (call["rollout_id"], call["attempt_id"], call["notes"]) == ("r/1", "2", [])
    assert call["prompt_token_ids"] == reply["prompt_token_ids"]
    (choice,), (recorded,) = reply["choices"], call["choices"]
    assert recorded["token_ids"] == choice["token_ids"]
    assert recorded["logprobs"] == [token["logprob"] for token in choice["logprobs"]["content"]]
    assert (call["request"], call["prompt_chars"]["tool:read"]) == (None, 2 * len(w(30)))


def test_the_reported_overflow(serve, fake):
    fake.configure(max_model_len=4608)
    response = serve().chat(padded(6347), max_tokens=512)
    assert (response.status_code, response.headers["x-rollfit-outcome"]) == (200, "truncated")
    agent = serve(truncate="off")
    assert agent.chat(padded(6347), max_tokens=512).json()["id"].startswith("chatcmpl-drop-")
    assert fake.state["calls"] == 1
    assert (agent.call()["prompt_tokens_original"], agent.call()["is_drop"]) == (6347, True)


def test_a_first_turn_that_is_too_long_warns_once(serve, caplog):
    agent = serve()
    for _ in range(5):
        agent.chat([user("Count to ten. " * 3000)])
    assert all(c["outcome"] == "truncated" and c["task_cut"] for c in agent.calls(5))
    assert agent.metric("rollfit_task_cuts_total", model_name=MODEL) == 5
    assert caplog.text.count("The first turn is too long") == 1
    assert "in the data or the agent" in caplog.text
    agent.gateway._warnings.summarise()
    assert "4 more like this, the latest: The first turn is too long" in caplog.text


def test_one_overflow_among_eight(serve):
    agent = serve()
    prompts = [[system(w(300 if n == 3 else 3)), user("Hi.")] for n in range(8)]
    replies = [response.json() for response in ThreadPoolExecutor(8).map(agent.chat, prompts)]
    assert ["rollfit" in reply for reply in replies] == [n == 3 for n in range(8)]
    assert agent.metric("rollfit_requests_total", outcome="passed") == 7
    assert agent.metric("rollfit_drops_total", reason="prompt_too_long") == 1


def test_a_window_that_shrank_gets_one_refit(serve, fake, monkeypatch):
    monkeypatch.setattr("rollfit.gateway.service._UPKEEP_SECONDS", 600)
    agent = serve()
    fake.configure(max_model_len=128)
    assert agent.chat(tool_loop(4), max_tokens=8).headers["x-rollfit-outcome"] == "truncated"
    assert (fake.state["calls"], agent.call()["notes"]) == (2, ["refitted"])


def test_a_window_smaller_than_stated_is_no_loop(serve, fake):
    fake.configure(max_model_len=128, stated_len=256)
    reply = serve().chat(tool_loop(4), max_tokens=8).json()
    assert (reply["rollfit"]["drop_reason"], fake.state["calls"]) == ("prompt_too_long", 1)
    assert "at least" in reply["rollfit"]["message"]


def test_a_restart_with_a_larger_window_is_noticed(serve, fake, monkeypatch):
    monkeypatch.setattr("rollfit.gateway.service._UPKEEP_SECONDS", 0.05)
    agent = serve()
    fake.configure(max_model_len=1024)
    wait_for(lambda: agent.get("/rollfit/status").json()["models"][0]["window"] == 1024)
    assert agent.chat(padded(800)).headers["x-rollfit-outcome"] == "passed"


def test_a_template_that_raises_leaves_the_verdict_to_upstream(alternating):
    dropped = alternating.chat([user("a"), user("b")]).json()["rollfit"]
    assert (dropped["drop_reason"], dropped["is_drop"]) == ("bad_request", True)
    assert "must alternate" in dropped["message"]


def test_roles_still_alternate_after_a_cut(alternating):
    messages = [user("Go."), *[assistant(w(20)), user(w(20))] * 20]
    assert alternating.chat(messages).headers["x-rollfit-outcome"] == "truncated"
    assert alternating.call()["counted_by"] == "local"


@pytest.mark.parametrize(
    ("flags", "cases"),
    [
        ({}, [(200, 200, 56), (40, 8, 8)]),
        ({"truncate": "off"}, [(254, 16, 2), (255, 16, 1), (256, 16, None)]),
        ({"max_response_tokens": 32}, [(40, 8, 8), (40, None, 32)]),
    ],
)
def test_clamps(serve, fake, flags, cases):
    agent = serve(**flags)
    for tokens, asked, forwarded in cases:
        fake.reset()
        agent.chat(padded(tokens), **({"max_tokens": asked} if asked else {}))
        sent = [(body["messages"], body["max_tokens"]) for body in fake.bodies]
        assert sent == ([(padded(tokens), forwarded)] if forwarded else [])
        call = agent.calls()[-1]
        assert (call["max_tokens_requested"], call["max_tokens"]) == (asked, forwarded)
        outcome = "passed" if asked == forwarded else "clamped" if forwarded else "dropped"
        assert (call["prompt_tokens_original"], call["outcome"]) == (tokens, outcome)


def test_the_record_names_the_limit_that_cut_a_reply(serve, fake):
    fake.configure(version="0.32.0")
    capped, free, long = serve(max_response_tokens=32), serve(), {"tokens": 300}
    capped.chat(max_tokens=8, fake=long)
    capped.chat(max_tokens=64, fake=long)
    free.chat(padded(200), max_tokens=200, fake=long)
    free.chat(padded(200), fake=long)
    free.chat(max_tokens=64, fake={"finish_reason": "length"})
    free.chat(max_tokens=64)
    found = [call["choices"][0]["cut_by"] for call in capped.calls() + free.calls()]
    assert found == ["request", "response_cap", "window", "window", "server", None]
    assert free.metric("rollfit_replies_cut_total", limit="window") == 2


def test_a_call_and_its_results_go_together(serve, fake):
    agent, opening, latest = serve(), [system("S"), user("U")], [assistant("A"), user(w(90))]
    results = [tool("a", w(60)), tool("b", w(60))]
    small, large = ([assistant(w(size), "a", "b"), *results] for size in (1, 60))
    agent.chat([*opening, *small, *latest])
    agent.chat([*opening, *large, *latest])
    stayed, went = (body["messages"] for body in fake.bodies)
    assert stayed == [*opening, small[0], tool("a", OMITTED), tool("b", OMITTED), *latest]
    assert went == [*opening, *latest]


def test_system_task_and_last_exchange_remain(serve, fake):
    agent, messages = serve(), tool_loop(10)
    agent.chat(messages)
    sent, call = fake.bodies[0]["messages"], agent.call()
    assert (sent[:2], sent[-2:]) == (messages[:2], messages[-2:])
    assert call["cut"]["removed"] == [[2, 2 + len(messages) - len(sent)]]
    cut = call["prompt_tokens_original"] - call["prompt_tokens"]
    assert agent.metric("rollfit_cut_tokens_total") == cut > 0


def test_an_image_is_counted_by_upstream_and_never_split(serve, fake):
    agent = serve()
    agent.chat([user([{"type": "text", "text": w(900)}, IMAGE])])
    assert fake.bodies[0]["messages"][0]["content"][1] == IMAGE
    call = agent.call()
    assert (call["outcome"], call["counted_by"]) == ("truncated", "server")
    assert agent.metric("rollfit_count_mismatches_total") == 0


def test_an_alias_with_a_path_on_the_server_is_counted_there(serve, fake, caplog):
    fake.configure(models=[{"id": "policy", "root": "/only/on/the/server", "max_model_len": 256}])
    agent = serve()
    response = agent.chat(tool_loop(20), model="policy")
    assert response.headers["x-rollfit-outcome"] == "truncated"
    assert (
        int(response.headers["x-rollfit-prompt-tokens"])
        == response.json()["usage"]["prompt_tokens"]
    )
    assert agent.call()["counted_by"] == "server"
    assert "--tokenizer" in caplog.text


def test_a_lora_has_its_parents_window_and_tokenizer(serve, fake, monkeypatch):
    monkeypatch.setattr("rollfit.models.catalogue._FRESH", 0)
    agent = serve()
    base = {"id": MODEL, "root": MODEL, "max_model_len": 256}
    fake.configure(models=[base, {"id": "lora-7", "root": "/adapter", "parent": MODEL}])
    agent.chat(tool_loop(20), model="lora-7")
    assert (agent.call()["outcome"], agent.call()["counted_by"]) == ("truncated", "local")
    assert agent.metric("rollfit_requests_total", model_name=MODEL) == 1


def test_a_mismatch_is_counted_said_once_and_moves_counting_to_the_server(serve, fake, caplog):
    agent = serve()
    fake.configure(chat_template="{% for m in messages %}{{ m.content }}{% endfor %}")
    for _ in range(3):
        agent.chat()
    assert [call["counted_by"] for call in agent.calls()] == ["local", "server", "server"]
    assert agent.metric("rollfit_count_mismatches_total") == 1
    assert caplog.text.count("Count mismatch") == 1


def test_an_undercount_is_recounted_on_the_server_and_served(serve, fake):
    agent = serve()
    fake.configure(chat_template="{% for m in messages %}{{ m.content * 3 }}{% endfor %}")
    assert agent.chat(tool_loop(4), max_tokens=8).headers["x-rollfit-outcome"] == "truncated"
    assert agent.call()["notes"] == ["count_mismatch", "refitted"]


def test_with_no_counter_upstream_decides(serve, fake):
    fake.configure(tokenize=False, models=[{"id": MODEL, "root": "/none", "max_model_len": 256}])
    agent = serve()
    assert agent.chat(padded(100), max_tokens=8).headers["x-rollfit-outcome"] == "passed"
    assert agent.chat(padded(200), max_tokens=200).headers["x-rollfit-outcome"] == "clamped"
    assert agent.chat(padded(300)).json()["rollfit"]["drop_reason"] == "prompt_too_long"
    assert all("uncounted" in call["notes"] for call in agent.calls(3))


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_list_keeps_each_prompts_ids(serve, fake, stream):
    agent = serve()
    body = {"prompt": ["one two", w(900)], "n": 2, "stream": stream}
    response = agent.post("/v1/completions", json=body)
    chunks = events(response)[:-1] if stream else [response.json()]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    prompts = {c["index"]: c["prompt_token_ids"] for c in choices if c.get("prompt_token_ids")}
    call = agent.call()
    assert {c["index"]: c["prompt_token_ids"] for c in call["choices"]} == prompts
    assert len(prompts[1]) == 2 < len(prompts[2]) < 256
    assert call["prompt_tokens"] == len(prompts[0]) + len(prompts[2])
    assert (call["prompt_token_ids"], call["notes"]) == (prompts[0], [])


def test_a_failure_of_tokenize_is_not_the_agents_overflow(serve, fake):
    fake.configure(tokenize="once", models=[{"id": MODEL, "root": "/none", "max_model_len": 256}])
    agent = serve()
    assert agent.chat(tool_loop(20)).status_code == 502
    assert agent.call()["drop_reason"] == "upstream_error"


def test_rare_fields_reach_upstream_with_their_meaning(serve, fake):
    fields = {"logit_bias": {"5": -math.inf}, "request_id": "mine", "top_logprobs": None}
    serve().post(CHAT, content=json.dumps({"messages": [user("Hi.")], "logprobs": 0, **fields}))
    (request,) = fake.state["requests"]
    assert (fields | {"top_logprobs": 0, "logprobs": True}).items() <= request["body"].items()
    assert "x-request-id" not in request["headers"]
