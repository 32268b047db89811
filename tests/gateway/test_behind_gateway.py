"""In front of Agent Lightning's gateway, which lists no models and cannot count."""

import pytest

from tests.support.servers import MODEL
from tests.support.words import system, tool_loop, user, w

AGL0 = "/rollout/r1/attempt/a1/v1/chat/completions"
AGL1 = "/proxy/rollout/r1/attempt/0/mode/val/openai/v1/chat/completions"
TOO_LONG = [system(w(300)), user("Hi.")]


@pytest.fixture
def behind(serve, fake):
    fake.configure(models=[], tokenize=False)
    return lambda **flags: serve(tokenizer=MODEL, max_model_len=256, **flags)


@pytest.mark.parametrize(("path", "attempt", "mode"), [(AGL0, "a1", "train"), (AGL1, "0", "val")])
def test_its_urls_are_relayed_unchanged_and_read(behind, fake, path, attempt, mode):
    agent = behind()
    response = agent.chat(tool_loop(20), path=path, model="any", fake={"no_ids": True})
    assert (response.status_code, fake.state["requests"][0]["path"]) == (200, path)
    call = agent.call()
    assert (call["rollout_id"], call["attempt_id"], call["mode"]) == ("r1", attempt, mode)
    assert (call["outcome"], call["is_drop"]) == ("truncated", False)
    assert call["notes"] == ["prompt_ids_missing", "reply_ids_missing"]


def test_ids_are_found_where_litellm_moves_them(behind):
    choice = {"finish_reason": "stop", "provider_specific_fields": {"token_ids": [5, 2]}}
    agent = behind()
    agent.chat(path=AGL0, fake={"status": 200, "body": {"choices": [choice]}})
    assert agent.call()["choices"][0]["token_ids"] == [5, 2]


def test_only_its_event_route_is_relayed(behind):
    agent, path = behind(), "/api/rollouts/r1/attempt/0/events"
    response = agent.post(path, json={"event_type": "reward"})
    assert (response.status_code, response.json()["path"]) == (201, path)
    for unlisted in ("/api/models", "/api/rollouts/%2E%2E/attempt/0/events", "/pause", "/tokenize"):
        assert "no such route" in agent.post(unlisted, json={}).json()["error"]["message"]
    assert agent.calls() == []


@pytest.mark.parametrize(
    ("flags", "path", "prompt", "reply"),
    [
        ({}, "/v1/chat/completions", 1, [2]),
        ({}, AGL0, 257, [2]),
        ({"max_prompt_tokens": 200}, AGL0, 257, [2]),  # the trainer may take up to the window
        ({}, AGL1, 0, []),
        ({"trainer": "generic"}, AGL0, 1, [2]),
        ({"trainer": "agl-0"}, "/v1/chat/completions", 257, [2]),
    ],
)
def test_the_profile_shapes_the_placeholder(behind, flags, path, prompt, reply):
    placeholder = behind(**flags).chat(TOO_LONG, path=path).json()
    (choice,) = placeholder["choices"]
    assert (len(placeholder["prompt_token_ids"]), choice["token_ids"]) == (prompt, reply)
    assert len(choice["logprobs"]["content"]) == len(reply)
    assert placeholder.get("response_token_ids") == ([reply] if prompt > 1 else None)


def test_agl_0_never_gets_a_400_for_looping(behind):
    agent = behind()
    assert {agent.chat(TOO_LONG, path=AGL0).status_code for _ in range(5)} == {200}


@pytest.mark.parametrize("path", [AGL0, AGL1])
def test_a_task_that_the_trainer_would_train_on_is_cut_only_if_asked(behind, path):
    for flags, outcome in [({}, "dropped"), ({"truncate": "all"}, "truncated")]:
        agent = behind(**flags)
        agent.chat([user(w(400))], path=path)
        assert agent.calls()[-1]["outcome"] == outcome


def test_two_turns_cut_to_the_same_prompt_are_noted(behind, caplog):
    agent = behind(truncate="all")
    for middle in ("one", "one", "two"):
        agent.chat([user(f"{w(400)} {middle} {w(400)}")], path=AGL1)
    assert ["repeated_prompt" in call["notes"] for call in agent.calls()] == [False, False, True]
    assert "cut to the same prompt" in caplog.text
