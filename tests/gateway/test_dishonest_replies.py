"""Replies with status 200 that are not what they seem, and a 400 that is not the agent's fault."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gateway.trained import batch_of, list_marked_model
from tests.support.clients import CHAT, events, padded
from tests.support.marked_model import CLOSE, OPEN
from tests.support.servers import MODEL, wait_for
from tests.support.tiny_vision import part, picture
from tests.support.words import assistant, tool_loop, user, w
from tests.training.records import metric, untrained

both = pytest.mark.parametrize("stream", [False, True])
END = 2  # SmolLM2's end token
CALL = {"tool_calls": [{"name": "bash", "arguments": '{"command": "rm -rf /tmp/"}'}]}
NO_TOKENIZER = {"models": [{"id": MODEL, "root": "/none", "max_model_len": 256}]}
IMAGE = part(picture(1))
NAN = {"error": {"message": "Out of range float values are not JSON compliant: nan", "code": 400}}


def calling(*ids, **script):
    return CALL | {"token_ids": list(ids)} | script


def ending(call):
    return call["drop_reason"], call["choices"][0]["cut_by"]


@both
def test_tool_calls_at_a_limit_is_a_cut(serve, fake, stream):
    agent, capped = serve(), serve(max_response_tokens=8)
    agent.chat(max_tokens=8, stream=stream, fake=calling(*[50] * 8))
    agent.chat(padded(220), stream=stream, fake=calling(*[50] * 36))
    capped.chat(stream=stream, fake=calling(*[50] * 8))
    agent.chat(max_tokens=8, stream=stream, fake=calling(*[50] * 7, END))
    found = [ending(call) for call in agent.calls() + capped.calls()]
    assert found == [(None, "request"), (None, "window"), (None, None), (None, "response_cap")]


@pytest.mark.parametrize(("end_ids", "cut_by"), [(END, "request"), ([END, CLOSE], None)])
def test_only_an_end_token_at_the_limit_is_no_cut(serve, fake, tmp_path, end_ids, cut_by):
    list_marked_model(fake, tmp_path, eos_token_id=end_ids)
    agent = serve()
    agent.chat(rollout="r", max_tokens=3, fake=calling(OPEN, 50, CLOSE))
    assert ending(agent.call()) == (None, cut_by)
    assert metric(batch_of(agent, "r"), "turns/reply_cut") == (cut_by is not None)


def test_with_no_tokenizer_a_cut_still_shows(serve, fake):
    fake.configure(**NO_TOKENIZER)
    agent = serve()
    agent.chat(max_tokens=8, fake=calling(*[50] * 8))
    assert ending(agent.call()) == (None, "request")


def test_tool_calls_with_no_end_is_an_abort_and_the_agent_gets_no_command(serve, fake):
    agent = serve()
    fake.script(*[calling(50, 51, 52)] * 4)
    for path in (CHAT, "/v1/messages"):
        plain, streamed = (agent.chat(path=path, stream=stream) for stream in (False, True))
        assert (plain.status_code, b"no end token" in streamed.content) == (503, True)
        assert b"rm -rf" not in plain.content + streamed.content
    assert [call["drop_reason"] for call in agent.calls()] == ["aborted"] * 4


def test_a_hidden_abort_during_a_pause_runs_again_after_it(serve, fake):
    agent = serve()
    fake.script(calling(50, 51, delay=0.5), calling(50, END))
    running = ThreadPoolExecutor(1).submit(agent.chat)
    wait_for(lambda: fake.state["calls"])
    assert agent.post("/rollfit/pause").json()["drained"]
    agent.post("/rollfit/resume")
    assert running.result().json()["choices"][0]["token_ids"] == [50, END]


@pytest.mark.parametrize(
    ("config", "fields", "script"),
    [
        ({}, {}, calling(50, END)),
        ({}, {}, calling(50, 0)),  # another special token, which a model's files may name too
        ({}, {"stop": ["</call>"]}, calling(50, 51, stop_reason="</call>")),
        ({}, {"stop_token_ids": [51]}, calling(50, 51, stop_reason=51)),
        ({}, {}, calling(50, 51, no_ids=True)),
        ({}, {}, calling(50, 51, finish_reason="stop")),
        ({"version": "0.35.0"}, {}, calling(50, 51)),
        (NO_TOKENIZER, {}, calling(50, 51)),
        # Behind a gateway, which states no version and may drop the stop's reason.
        ({"models": [{"id": MODEL}]}, {"stop": ["</call>"]}, calling(50, 51)),
    ],
)
def test_a_reply_that_may_be_good_is_never_called_aborted(serve, fake, config, fields, script):
    fake.configure(**config)
    described = {"tokenizer": MODEL, "max_model_len": 256} if "stop" in fields else {}
    agent = serve(**described)
    assert agent.chat(fake=script, **fields).status_code == 200
    assert ending(agent.call()) == (None, None)


def test_a_tokenizer_that_is_not_the_servers_judges_no_reply(serve, fake):
    agent = serve()
    for _ in range(2):  # the first reply is the one that shows the mismatch
        assert agent.chat(fake=calling(50, 99_999, prompt_tokens=7)).status_code == 200
    assert not any("unknown_token" in call["notes"] for call in agent.calls())


@both
def test_the_400_of_nan_weights_is_the_servers_fault(serve, stream):
    agent = serve()
    script = {"events": [NAN, "[DONE]"]} if stream else {"status": 400, "body": NAN}
    response = agent.chat(stream=stream, fake=script)
    assert (response.status_code, "check the weights" in response.text) == (502, True)
    assert (agent.call()["drop_reason"], agent.call()["placeholder"]) == ("bad_output", False)


def test_a_nan_that_the_agent_sent_is_its_own(serve):
    agent = serve()
    body = {"messages": [user("Hi.")], "top_p": float("nan"), "fake": {"status": 400, "body": NAN}}
    agent.post(CHAT, content=json.dumps(body))
    assert agent.call()["drop_reason"] == "bad_request"


def test_an_id_past_the_vocabulary_is_noted(serve):
    agent = serve()
    for last in (49_151, 49_152, -1):
        agent.chat(fake={"events": [reply_of(last), "[DONE]"]}, stream=True)
    noted = ["unknown_token" in call["notes"] for call in agent.calls()]
    assert noted == [False, True, True]


def reply_of(token_id):
    choice = {"delta": {"content": "a"}, "token_ids": [token_id], "finish_reason": "stop"}
    return {"choices": [choice]}


def test_only_a_turn_that_was_shown_media_is_noted(serve):
    agent = serve()
    image = {"type": "image", "source": {"type": "url", "url": IMAGE["image_url"]["url"]}}
    agent.chat([user([{"type": "text", "text": "Look."}, IMAGE])])
    agent.chat([user([image])], path="/v1/messages")
    agent.chat([user([{"type": "text", "text": "Read."}])])
    old_image = [assistant("A"), user([IMAGE, {"type": "text", "text": w(150)}])]
    agent.chat([user("Go."), *old_image, *[assistant("A"), user(w(10))] * 12])
    assert ["saw_media" in call["notes"] for call in agent.calls()] == [True, True, False, False]


@pytest.mark.parametrize(("seed", "rows"), [(1, 1), (2, 2)])
def test_a_screenshot_that_is_replaced_by_one_of_its_size_begins_a_row(serve, seed, rows):
    agent = serve()
    reply = agent.chat([user([IMAGE])], rollout="r").json()["choices"][0]["message"]
    old = dict(reversed(part(picture(seed)).items()))
    agent.chat([user([old | {"cache_control": {}}]), reply, user([IMAGE])], rollout="r")
    (first,), (again, new) = [call["media"] for call in agent.calls()]
    assert (again == first, new == first) == (rows == 1, True)
    assert len(batch_of(agent, "r", media="keep")) == rows


def tools(**function):
    return [{"type": "function", "function": {"name": "bash", **function}}]


def test_forced_tokens_are_noted(serve, fake):
    fake.configure(version="0.24.0")
    agent = serve()
    cases = [
        ({"tools": tools(), "tool_choice": "required"}, True),
        ({"tools": tools(), "tool_choice": tools()[0]}, True),
        ({"response_format": {"type": "json_object"}}, True),
        ({"structured_outputs": {"choice": ["a"]}}, True),
        ({"thinking_token_budget": 0}, True),
        ({"tools": tools(strict=True), "fake": CALL}, True),
        ({"tools": tools(strict=True)}, False),
        ({"tools": tools(), "tool_choice": "auto", "fake": CALL}, False),
        ({"tools": tools(), "tool_choice": "none", "response_format": {"type": "text"}}, False),
    ]
    for fields, _ in cases:
        events(agent.chat(stream=True, **fields))
    noted = ["forced_tokens" in call["notes"] for call in agent.calls()]
    assert noted == [forced for _, forced in cases]


def test_the_record_tells_aliases_and_adapters_from_other_models(serve, fake):
    base = {"id": MODEL, "root": MODEL, "max_model_len": 256}
    adapter = {"id": "lora", "root": "/adapter", "parent": MODEL}
    fake.configure(models=[base, base | {"id": "alias"}, adapter, base | {"id": "j", "root": "/j"}])
    agent = serve()
    for name in (MODEL, "alias", "lora", "j", "unlisted"):
        agent.chat(model=name)
    found = [(call["base_model"], call["is_adapter"]) for call in agent.calls()]
    assert found == [(MODEL, False), (MODEL, False), (MODEL, True), ("/j", False), (None, False)]


def test_an_adapter_under_its_bases_own_name_is_the_same_policy(serve, fake):
    base = {"id": MODEL, "root": MODEL, "max_model_len": 256}
    agent = serve()
    agent.chat(rollout="before")
    adapters = [{"id": name, "root": "/adapter", "parent": MODEL} for name in (MODEL, "lora")]
    fake.configure(models=[base, *adapters])
    agent.chat(model="lora")  # which has the list read again
    agent.chat(tool_loop(12), rollout="after")
    assert agent.get("/ready").is_success
    assert [(call["window"], call["base_model"]) for call in agent.calls()] == [(256, MODEL)] * 3
    assert agent.calls()[-1]["outcome"] == "truncated"
    assert untrained(batch_of(agent, "before", "after")) == {}


@both
def test_the_translated_apis_tell_their_agents_of_a_hidden_cut(serve, fake, stream):
    agent = serve()
    fake.script(*[calling(*[50] * 8)] * 2)
    message = agent.chat(path="/v1/messages", max_tokens=8, stream=stream)
    body = {"input": "Hi.", "max_output_tokens": 8, "stream": stream}
    assert '"stop_reason":"max_tokens"' in message.text
    assert '"reason":"max_output_tokens"' in agent.post("/v1/responses", json=body).text
