"""Keys, limits and bad input."""

import asyncio
import json
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rollfit.server.intake import Admission, Intake
from tests.support.clients import CHAT
from tests.support.servers import MODEL, wait_for
from tests.support.words import assistant, system, tool, user, w


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def test_keys_guard_their_own_routes(serve, fake):
    agent = serve(api_key="agent-key", admin_key="admin-key", upstream_key="vllm-key")
    for headers, status in [
        ({}, 401),
        (bearer("admin-key"), 401),
        (bearer("agent-key"), 200),
        ({"x-api-key": "agent-key"}, 200),
    ]:
        assert agent.chat(headers=headers).status_code == status
        assert agent.get("/rollouts/r/v1/models", headers=headers).status_code == status
    sent = [request["headers"] for request in fake.state["requests"]]
    assert [headers["authorization"] for headers in sent] == ["Bearer vllm-key"] * 2
    assert "agent-key" not in str(sent)
    routes = ["pause", "resume", "breaker/reset", "rollouts/r/finish"]
    routes = [("POST", route) for route in routes] + [("PUT", "upstreams")]
    routes += [("GET", route) for route in ("calls", "rollouts", "status", "upstreams")]
    for method, route in routes:
        for key, refused in (("agent-key", True), ("admin-key", False)):
            response = agent.request(method, f"/rollfit/{route}", headers=bearer(key))
            assert (response.status_code == 401) == refused


def test_the_agents_key_is_passed_on_and_serves_for_discovery(serve, fake):
    fake.configure(api_key="vllm-key")
    agent = serve(ready=False)
    wait_for(lambda: "--upstream-key" in agent.get("/ready").json()["reason"])
    response = agent.chat([user(w(900))], headers=bearer("vllm-key"))
    assert response.headers["x-rollfit-outcome"] == "truncated"
    assert agent.chat().status_code == 401
    assert agent.get("/ready").status_code == 200


@pytest.mark.parametrize("own", [{}, {"upstream_key": "CANARY-up", "api_key": "CANARY-client"}])
def test_no_key_reaches_a_log_record_metric_or_error(serve, fake, caplog, own):
    caplog.set_level(logging.DEBUG, "rollfit")
    agent = serve(admin_key="CANARY-admin", store_text=True, **own)
    fake.configure(api_key="another")  # its 401 quotes the key that it was sent
    seen = []
    for key in ("CANARY-client", "CANARY-wrong"):
        seen += [agent.chat(headers=bearer(key), stream=stream) for stream in (False, True)]
        seen += [agent.get(path, headers=bearer(key)) for path in ("/v1/models", "/rollfit/calls")]
    agent.headers.update(bearer("CANARY-admin"))
    seen += [
        agent.get(path) for path in ("/metrics", "/ready", "/rollfit/calls", "/rollfit/status")
    ]
    assert "Unauthorized" in agent.calls(2)[0]["message"]
    assert "CANARY" not in caplog.text + "".join(f"{r.headers}{r.text}" for r in seen)
    assert "CANARY" not in repr(agent.gateway.settings)


def test_a_clients_text_reaches_no_label_and_forges_no_log_line(serve, caplog):
    agent = serve()
    agent.chat(model="MINE\nERROR forged \x1b[0m", rollout="a%0AERROR%20forged")
    assert agent.call()["rollout_id"] == "a\nERROR forged"
    assert "MINE" not in agent.get("/metrics").text
    assert "MINE\\nERROR" in caplog.text
    assert "\nERROR forged" not in caplog.text


def test_a_body_that_is_no_json_object_gets_a_400_and_a_record(serve, fake):
    agent = serve()
    bodies = [b"", b"{", b"[]", b'"a"', b"null", b"\xff\xfe{", b"[" * 100_000, b"1" * 5000]
    for body in bodies:
        response = agent.post(CHAT, content=body)
        assert response.status_code == 400
        assert response.json()["error"]["type"] == "invalid_request_error"
    assert [call["drop_reason"] for call in agent.calls()] == ["bad_request"] * len(bodies)
    assert fake.state["calls"] == 0


def test_limits_give_a_quick_refusal(serve, fake):
    agent = serve(max_body_bytes=2000, max_in_flight=2)
    assert agent.chat([user(w(500))]).status_code == 413
    assert agent.post(CHAT, content=iter([b" " * 1500] * 2)).status_code == 413
    assert [agent.chat(rollout="r" * n).status_code for n in (256, 257)] == [200, 400]
    assert agent.chat(headers={"x-rollout-mode": "test"}).status_code == 400
    assert (agent.get(CHAT).status_code, agent.post("/chat/completions").status_code) == (405, 404)
    agent.post("/rollfit/pause")
    held = [ThreadPoolExecutor(1).submit(agent.chat) for _ in range(2)]
    wait_for(lambda: agent.metric("rollfit_requests_in_flight") == 2)
    response = agent.chat()
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    agent.post("/rollfit/resume")
    assert [call.result().status_code for call in held] + [agent.chat().status_code] == [200] * 3


@given(st.lists(st.binary(max_size=9), min_size=1))
def test_any_split_of_a_body_is_read_the_same(parts):
    messages = [{"type": "http.request", "body": part, "more_body": True} for part in parts]
    messages[-1]["more_body"] = False
    intake = Intake(1 << 20, 1)

    async def receive():
        return messages.pop(0)

    with Admission(intake) as admission:
        assert asyncio.run(admission.read(receive, {})) == b"".join(parts)
    assert (intake.requests, intake.bytes) == (0, 0)


odd_text = st.sampled_from(["", "2", "true", "\udc80", "\x00", w(400), "user", "tool", "assistant"])
keys = st.sampled_from("role content text type function arguments name id tool_calls".split())  # noqa: SIM905
junk = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | odd_text | st.just(10**30),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=4),
    max_leaves=8,
)
sound = st.sampled_from([system("S"), user(w(300)), assistant(w(99), "a"), tool("a", w(200))])
message = sound | st.builds(lambda base, key, value: base | {key: value}, sound, keys, junk) | junk
FIELDS = """model max_tokens max_completion_tokens min_tokens n stream stream_options logprobs echo
    tools prompt input truncate_prompt_tokens kv_transfer_params chat_template_kwargs"""


@pytest.mark.slow
def test_no_request_gives_a_500_and_each_has_one_record(serve, fake, caplog):
    agent, sent = serve(store_text=True, max_observation_tokens=50, max_drop_rate=1), []

    @settings(max_examples=600, suppress_health_check=list(HealthCheck))
    @given(
        st.sampled_from(["chat/completions"] * 3 + ["completions", "responses", "messages"]),
        st.lists(message, max_size=6) | junk,
        st.dictionaries(st.sampled_from(FIELDS.split()), junk, max_size=3),
    )
    def check(route, messages, fields):
        base = {"prompt": w(300)} if route == "completions" else {"messages": messages}
        body = {"model": MODEL, **base, **fields}
        # Upstream refuses them all, so that a 500 can only be ours.
        body["fake"] = {"status": 400, "body": {"error": "\ud800 This is no request."}}
        response = agent.post(f"/v1/{route}", content=json.dumps(body))
        assert response.status_code in (200, 400), body
        sent.append(response.headers["x-request-id"])

    check()
    assert [call["id"] for call in agent.calls()] == sent
    assert "fault in rollfit" not in caplog.text


def test_finishing_is_repeatable_and_attempts_never_merge(serve):
    agent = serve()
    for attempt in ("1", "2", "2"):
        agent.chat(rollout=f"a%2Fb/attempts/{attempt}")
    agent.chat(rollout="c/attempts/9")
    agent.chat(rollout="c", headers={"x-rollout-mode": "val"})

    def finish(rollout, **body):
        return agent.post(f"/rollfit/rollouts/{rollout}/finish", json=body)

    assert "2 attempts" in finish("a%2Fb", reward=1).json()["error"]["message"]
    done = {"reward": 1, "group_id": 7, "step": 3, "attempt_id": "2"}
    assert [finish("a%2Fb", **done).json()["calls"] for _ in range(2)] == [2, 2]
    assert finish("a%2Fb", **done | {"reward": 0}).status_code == 409
    assert finish("c", step=4).json() == {"rollout_id": "c", "attempt_id": "9", "calls": 1}
    for bad in ({"reward": "high"}, {"rewards": 1}, {"step": 1.5}, {"step": 10**30}):
        assert finish("d", **bad).status_code == 400
    assert agent.post("/rollfit/rollouts/d/finish", content='{"reward": NaN}').status_code == 400
    assert agent.get("/rollfit/calls?after=x").status_code == 400

    page = agent.get("/rollfit/rollouts?step=3").json()
    (rollout,) = page["rollouts"]
    assert (rollout["rollout_id"], rollout["group_id"], rollout["reward"]) == ("a/b", "7", 1.0)
    assert [call["attempt_id"] for call in rollout["calls"]] == ["2", "2"]
    assert agent.get(f"/rollfit/rollouts?step=3&after={page['next']}").json()["rollouts"] == []
    first = agent.get("/rollfit/calls", params={"rollout_id": "a/b", "limit": 2}).json()
    rest = agent.get("/rollfit/calls", params={"rollout_id": "a/b", "after": first["next"]}).json()
    assert [len(each["calls"]) for each in (first, rest)] == [2, 1]


def test_an_upstream_key_keeps_the_agents_key_from_upstream_in_either_header(serve, fake):
    agent = serve(upstream_key="vllm-key")
    agent.chat(headers={"x-api-key": "agent-key", "proxy-authorization": "Basic agent-key"})
    assert "agent-key" not in str(fake.state["requests"])


def test_a_key_in_anthropics_header_reaches_upstream_as_a_bearer_token(serve, fake):
    serve().chat(headers={"x-api-key": "vllm-key"})
    assert fake.state["requests"][0]["headers"]["authorization"] == "Bearer vllm-key"


def test_only_the_whole_key_opens_a_route(serve):
    agent = serve(api_key="agent-key")
    for key in ("agent", "agent-key-2", "AGENT-KEY"):
        assert agent.chat(headers=bearer(key)).status_code == 401
    assert agent.chat(path="/v1/messages/count_tokens").status_code == 401


def test_a_key_that_an_error_event_quotes_is_hidden(serve):
    agent = serve()
    script = {"events": [{"error": {"message": "No such key: CANARY-client", "code": 401}}]}
    response = agent.chat(headers=bearer("CANARY-client"), stream=True, fake=script)
    assert "No such key: [key]" in response.text
    assert agent.call()["message"] == "No such key: [key]"
