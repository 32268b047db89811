"""The gateway finds out which replicas have the middleware, and keeps its field from agents."""

import pytest

from rollfit.training import BatchOptions, Client
from tests.support import by_heart
from tests.support.servers import MODEL, wait_for
from tests.support.words import assistant, tool, user

FIELDS = {"prompt_ids": [1, 2], "reply_ids": [3], "reply_logprobs": [0]}


def has_middleware(agent):
    return [each["middleware"] for each in agent.get("/rollfit/status").json()["upstreams"]]


def second_turn(agent, rollout):
    """Its record."""
    agent.open(rollout).raise_for_status()
    reply = agent.chat(rollout=rollout).json()["choices"][0]["message"]["content"]
    agent.chat([user("Hi."), assistant(reply), user("Go on.")], rollout=rollout).raise_for_status()
    return agent.calls(2, rollout_id=rollout)[1]


def test_an_opened_rollout_is_one_row_on_real_vllm(serve, reciter):
    """The agent leaves the reasoning out, so no rendered prompt would extend a reply."""
    agent = serve(reciter.url, keep_reasoning=True)
    agent.open("r", group_id="g", step=0).raise_for_status()
    messages = list(by_heart.CHAT["messages"])
    for _ in range(3):
        answer = agent.chat(rollout="r", **by_heart.CHAT | {"messages": messages})
        calls = answer.raise_for_status().json()["choices"][0]["message"]["tool_calls"]
        messages.append({"role": "assistant", "content": by_heart.TEXT, "tool_calls": calls})
        messages += [tool(call["id"], "Sun.") for call in calls]
    agent.finish("r", reward=1).raise_for_status()

    assert has_middleware(agent) == [True]
    assert [call["rendered_because"] for call in agent.calls(3)] == ["first_turn", None, None]
    options = BatchOptions(max_prompt_tokens=512, max_response_tokens=512, other_sampling="keep")
    with Client(agent.url) as client:
        assert len(list(client.samples(0, options))) == 1


def test_each_replica_gets_ids_in_the_way_that_it_takes_them(serve, three_fakes):
    with_it, without_it, ignoring = three_fakes
    with_it.configure(version="0.32.0", middleware=True)
    without_it.configure(version="0.32.0")
    ignoring.configure(version="0.32.0", ignores_ids=True)
    agent = serve([fake.url for fake in three_fakes])
    wait_for(lambda: has_middleware(agent) == [True, False, False])

    for number in range(40):
        second_turn(agent, f"r{number}")

    ways = {"rollfit", "kv_transfer_params"}
    used = [{name for body in fake.bodies for name in ways & body.keys()} for fake in three_fakes]
    assert used == [{"rollfit"}, {"kv_transfer_params"}, set()]


def test_a_replica_is_asked_again_after_a_restart(serve, fake):
    """Only its metrics show these restarts, since it answered all along."""
    fake.configure(version="0.24.0", started_at=1000)
    agent = serve()
    agent.post("/rollfit/resume", json={"weight_version": 0}).raise_for_status()
    assert second_turn(agent, "before")["rendered_because"] == "unsupported_server"

    fake.configure(middleware=True, started_at=2000)
    wait_for(lambda: has_middleware(agent) == [True], timeout=20)
    assert second_turn(agent, "with")["prompt_source"] == "extended"

    fake.configure(middleware=False, started_at=3000)
    wait_for(lambda: has_middleware(agent) == [False], timeout=20)
    assert second_turn(agent, "after")["rendered_because"] == "unsupported_server"


@pytest.mark.parametrize("fields", [{"rollfit": FIELDS}, {"extra_body": {"rollfit": FIELDS}}])
def test_an_agent_cannot_send_its_field(serve, fake, fields):
    fake.configure(version="0.32.0", middleware=True)
    agent = serve()
    agent.open("opened").raise_for_status()
    chat = {"messages": [user("Hi.")], "max_tokens": 4}
    bodies = {
        "chat/completions": chat,
        "completions": {"prompt": "Hi."},
        "responses": {"input": "Hi."},
        "messages": chat,
        "messages/count_tokens": chat,
    }
    for base in ("", "/rollouts/opened", "/rollouts/opened/judge"):
        for route, body in bodies.items():
            answer = agent.post(f"{base}/v1/{route}", json=body | {"model": MODEL} | fields)
            assert answer.status_code == 400, route
            assert "Only the gateway may send" in answer.text
    assert not fake.bodies
