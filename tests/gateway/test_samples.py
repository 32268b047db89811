"""What agents and servers do wrong, from the call through the gateway's record to the batch."""

import pytest

from rollfit.training import BatchOptions, Client
from rollfit.training.trl import rollout_rows
from tests.support.servers import MODEL
from tests.support.tiny_vision import part, picture
from tests.support.words import user, w
from tests.training.records import advantages, metric, rows, untrained

WINDOW = 1024
SYSTEM = {"role": "system", "content": "You fix bugs."}
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]
IMAGE = part(picture(1))


@pytest.fixture
def agent(serve, fake):
    fake.configure(max_model_len=WINDOW)
    return serve()


def options(**changes):
    return BatchOptions(max_prompt_tokens=512, max_response_tokens=512, **changes)


def ask(agent, messages, rollout="r", **fields):
    return agent.chat(messages, rollout=rollout, **fields).json()["choices"][0]["message"]


def batch_of(agent, rewards=None, **changes):
    for name, reward in (rewards or {"r": 1}).items():
        agent.finish(name, reward=reward, group_id="g", step=0).raise_for_status()
    with Client(agent.url) as client:
        return client.batch(0, options(**changes))


@pytest.mark.parametrize(
    ("reason", "content", "script"),
    [
        ("impossible_logprobs", "Hi.", {"logprobs": [-1, -9999, -1, -1]}),
        ("unknown_token", "Hi.", {"token_ids": [5, 6, 10**6, 2]}),
        ("saw_media", [{"type": "text", "text": "What is this?"}, IMAGE], {}),
    ],
)
def test_a_turn_that_is_wrong_to_train_on_has_no_loss_and_a_reason(reason, content, script, agent):
    ask(agent, [user("Hi.")], "good")
    ask(agent, [user(content)], fake=script)
    batch = batch_of(agent, {"good": 1, "r": 0})
    assert (untrained(batch), batch["drop_reason"].tolist()) == ({reason: 4}, ["", reason])
    assert batch["input_ids"].max() < 10**6
    assert batch["rollout_log_probs"].min() > -9999


def test_only_the_policys_reply_is_trained_on(serve, fake):
    fake.configure(models=[{"id": name, "max_model_len": WINDOW} for name in (MODEL, "judge")])
    agent = serve()
    ask(agent, [user("Hi.")])
    ask(agent, [user("Grade this long and thorough answer.")], model="judge", fake={"tokens": 2})
    assert agent.chat([user("Title?")], rollout="r", model="missing").status_code == 404
    batch = batch_of(agent, max_drop_rate=0)
    assert (batch["model"].tolist(), untrained(batch)) == ([MODEL], {"other_model": 2})


def test_a_title_and_a_rejected_reply_are_told_from_the_main_conversation(agent):
    history = [SYSTEM, user(w(200))]
    ask(agent, history, fake={"text": "Not JSON"})
    history += [ask(agent, history), user("Go on.")]
    ask(agent, history)
    ask(agent, [user("Write a title.")], fake={"tokens": 2})
    batch = batch_of(agent)
    assert [metric(batch, f"conversations/{kind}") for kind in ("side", "abandoned")] == [1, 1]
    assert (len(batch), untrained(batch)) == (3, {})
    main = batch_of(agent, conversations="main")
    assert untrained(main) == {"abandoned": 3, "side_conversation": 2}
    with Client(agent.url) as client:
        trl = rollout_rows(client.rollouts(0), ["r"], options())
    assert [(trl["prompt_ids"][0], trl["completion_ids"][0], trl["env_mask"][0])] == rows(main)


def test_a_cut_history_and_a_changing_system_prompt_are_one_conversation(serve):
    agent = serve(max_prompt_tokens=200)
    history = [user("Fix it.")]
    for turn in range(6):
        clock = {"role": "system", "content": f"It is {turn} o'clock."}
        script = {"tool_calls": [{"name": "read", "arguments": f'{{"file":  {turn}}}'}]}
        reply = ask(agent, [clock, *history], tools=TOOLS, fake=script)
        history += [
            reply,
            {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": w(60)},
        ]
    batch = batch_of(agent, conversations="main")
    assert metric(batch, "calls_truncated") > 1
    assert (untrained(batch), metric(batch, "conversations/side")) == ({}, 0)


def test_a_delivered_turn_that_is_sent_again_keeps_its_loss(agent):
    history = [user("Fix it.")]
    reply = ask(agent, history, fake={"text": "First"})
    ask(agent, history, fake={"text": "First"}, headers={"x-stainless-retry-count": "0"})
    ask(agent, [*history, reply, user("Go on.")])
    ask(agent, history, fake={"text": "First"}, headers={"x-stainless-retry-count": "1"})
    assert agent.calls(4)[3]["retry_of"] == agent.calls()[1]["id"]
    assert "superseded" not in untrained(batch_of(agent))


@pytest.mark.parametrize("forcing", [{"tool_choice": "required"}, {"thinking_token_budget": 2}])
def test_forced_tokens_are_counted_and_masked(forcing, agent):
    ask(agent, [user("Hi.")], "good")
    ask(agent, [user("Hi.")], tools=TOOLS, **forcing)
    batch = batch_of(agent, {"good": 1, "r": 0})
    assert (metric(batch, "turns/forced_tokens"), untrained(batch)) == (1, {"forced_tokens": 4})
    assert untrained(batch_of(agent, {"r": 0}, forced_tokens="keep")) == {}


@pytest.mark.parametrize("fault", [{"status": 500, "body": {}}, {"finish_reason": "abort"}])
def test_a_server_fault_takes_its_rollout_out_of_the_group(fault, agent):
    rewards = {"a": 1, "b": 1, "c": 1, "r": 0}
    for name in rewards:
        reply = ask(agent, [user("Hi.")], name)
    assert agent.chat([user("Hi."), reply, user("On.")], rollout="r", fake=fault).is_server_error
    batch = batch_of(agent, rewards)
    assert (advantages(batch), metric(batch, "server_faults")) == ([0, 0, 0], 1)
    kept = batch_of(agent, rewards, server_faults="keep")
    assert advantages(kept)[3] == pytest.approx(-1.5, abs=1e-5)


def test_a_flood_of_tool_calls_keeps_its_loss_though_the_next_task_is_cut(serve, fake):
    fake.configure(max_model_len=WINDOW)
    agent = serve(max_prompt_tokens=400)
    history = [user(w(340))]
    flood = ask(agent, history, fake={"tool_calls": [{"name": "ls", "arguments": "{}"}] * 9})
    results = [
        {"role": "tool", "tool_call_id": each["id"], "content": "ok"}
        for each in flood["tool_calls"]
    ]
    ask(agent, [*history, flood, *results])
    first, second = agent.calls(2)
    assert (first["task_cut"], second["task_cut"]) == (False, True)
    batch = batch_of(agent, {"r": -1})
    assert (metric(batch, "loss_tokens"), untrained(batch)) == (
        first["reply_tokens"],
        {"task_cut": 4},
    )


def test_weight_versions_and_late_calls_reach_the_batch(agent):
    history = [user("Hi.")]
    for version in (1, 40):
        agent.post("/rollfit/resume", json={"weight_version": version})
        history += [ask(agent, history), user("On.")]
    batch = batch_of(agent)
    assert (batch["weight_version_min"].tolist(), batch["weight_version_max"].tolist()) == (
        [1],
        [40],
    )
    ask(agent, history)
    batch = batch_of(agent, max_staleness=4)
    assert (untrained(batch), metric(batch, "calls_late")) == ({"stale_weights": 4}, 1)
