"""Opened rollouts, runs, validation and judges, over plain HTTP."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.clients import padded
from tests.support.servers import MODEL, wait_for
from tests.support.words import system, tool_loop, user, w

VAL = {"x-rollout-mode": "val"}


def ids(rollouts):
    return [rollout["rollout_id"] for rollout in rollouts]


def test_an_opened_rollout_needs_only_its_reward(serve):
    agent = serve()
    opening = {"run": "a", "step": 3, "group_id": 7, "model": MODEL, "metadata": {"task": 1}}
    name = agent.open(**opening).json()["rollout_id"]
    assert len(bytes.fromhex(name)) == 16
    agent.chat(rollout=name)
    ending = {"reward": 1, "scores": {"f": 0.5}, "turn_rewards": [None, 2], "metadata": {"end": 2}}
    assert [agent.finish(name, **ending).json()["calls"] for _ in range(2)] == [1, 1]
    (rollout,) = agent.rollouts(run="a", step=3)
    expected = opening | ending | {"group_id": "7", "metadata": {"task": 1, "end": 2}}
    assert rollout.items() >= (expected | {"mode": "train"}).items()
    assert agent.finish(name, **ending | {"scores": {"f": 0}}).status_code == 409


@pytest.mark.parametrize(
    "other", [{"step": 4}, {"group_id": "x"}, {"run": "b"}, {"mode": "val"}, {"attempt_id": "2"}]
)
def test_a_finish_cannot_move_an_opened_rollout(serve, other):
    agent = serve()
    agent.open("r", step=3, group_id="g")
    refused = agent.finish("r", reward=1, **other)
    assert (refused.status_code, next(iter(other)) in refused.text) == (409, True)
    assert agent.finish("r", reward=1, step=3, group_id="g").status_code == 200


def test_nothing_that_an_agent_sends_moves_it_out_of_its_group(serve, fake):
    agent = serve()
    agent.open("r", step=1, group_id="g")
    tries = [
        agent.chat(rollout="r", headers=VAL),
        agent.chat(rollout="r", headers={"x-attempt-id": "2"}),
        agent.chat(rollout="r", headers={"x-rollout-id": "other"}),
        agent.chat(rollout="r/val"),
        agent.chat(rollout="r/attempts/2"),
        agent.chat(headers={"x-rollout-id": "r", "x-attempt-id": "2"}),
        agent.chat(path="/rollout/r/attempt/2/v1/chat/completions"),
        agent.chat(rollout="r", path="/v1/messages", headers=VAL),
    ]
    assert ([each.status_code for each in tries], fake.state["calls"]) == ([400] * 8, 0)
    agreeing = {"x-rollout-mode": "train", "x-rollout-id": "r"}
    assert agent.chat(rollout="r", headers=agreeing).status_code == 200
    assert agent.finish("r", reward=0).json() == {"rollout_id": "r", "attempt_id": None, "calls": 9}
    (rollout,) = agent.rollouts(step=1)
    assert {(call["mode"], call["attempt_id"]) for call in rollout["calls"]} == {("train", None)}


def test_a_call_after_the_finish_is_a_409_that_no_sdk_repeats(serve, fake):
    agent = serve()
    agent.open("r")
    agent.chat(rollout="r")
    agent.finish("r", reward=1)
    with pytest.raises(openai.ConflictError, match="has finished"):
        sdk = agent.sdk("/rollouts/r", max_retries=2)
        sdk.chat.completions.create(model=MODEL, messages=[user("Hi.")])
    (rollout,) = agent.rollouts()
    assert (len(rollout["calls"]), rollout["late_calls"], fake.state["calls"]) == (1, 1, 1)


def test_an_id_may_be_opened_again_only_until_it_is_used(serve, fake):
    agent = serve()
    assert [agent.open("r", step=1).status_code for _ in range(2)] == [200, 200]
    assert agent.open("r", step=2).status_code == 409
    running = ThreadPoolExecutor(1).submit(agent.chat, rollout="r", fake={"gather": 2})
    wait_for(lambda: fake.state["running"])
    assert agent.open("r", step=1).status_code == 409, "its call has no record yet"
    agent.chat(rollout="called", fake={"gather": 2})
    running.result()
    agent.finish("finished", reward=1)
    assert [agent.open(name, step=1).status_code for name in ("r", "called", "finished")] == [
        409
    ] * 3


def test_an_opening_holds_although_its_id_was_asked_about_before(serve):
    agent = serve(require_open=True)
    assert agent.chat(rollout="r").status_code == 403
    agent.open("r")
    assert agent.chat(rollout="r").status_code == 200


def test_require_open_makes_a_rollouts_id_its_key(serve, fake):
    agent = serve(require_open=True)
    name = agent.open().json()["rollout_id"]
    for prefix, status in [("", 403), ("/judge", 403), ("/rollouts/guess", 403)]:
        assert agent.chat(path=f"{prefix}/v1/chat/completions").status_code == status
        assert agent.chat(path=f"{prefix}/v1/messages/count_tokens").status_code == status
        assert agent.get(f"{prefix}/v1/models").status_code == status
    assert (agent.calls(), fake.state["calls"]) == ([], 0)
    assert agent.get(f"/rollouts/{name}/v1/models").status_code == 200
    assert [agent.chat(rollout=r).status_code for r in (name, f"{name}/judge")] == [200, 200]


def test_memory_is_bounded_and_what_it_forgets_the_store_knows(serve, monkeypatch):
    monkeypatch.setattr("rollfit.gateway.episodes._MOST_EPISODE_BYTES", 22_000)
    agent = serve(require_open=True)
    for number in range(12):
        agent.open(f"r{number}", mode="val", metadata={"large": "x" * 50_000})
    agent.finish("r1")
    assert [agent.chat(rollout=name).status_code for name in ("r0", "r1")] == [200, 409]
    assert agent.calls()[0]["mode"] == "val"
    episodes = agent.gateway.episodes
    wait_for(lambda: not episodes._arrived)
    kept = [episode.opened for episode in episodes._table.values()]
    assert 0 < len(kept) <= 4
    assert len(repr(kept)) < 5000


def test_what_was_opened_finished_and_discarded_survives_a_restart(serve):
    agent = serve()
    for name in ("open", "finished", "discarded"):
        agent.open(name, run=name, step=1, sampling={"temperature": 0.5})
        agent.chat(rollout=name)
    agent.finish("finished")
    agent.discard(run="discarded", from_step=0)
    agent = serve.restart(agent, require_open=True)
    statuses = [agent.chat(rollout=name).status_code for name in ("open", "finished", "discarded")]
    assert statuses == [200, 409, 403]
    assert agent.finish("open", reward=1).json()["calls"] == 2
    (rollout,) = agent.rollouts(run="open")
    assert [call["sampling"]["temperature"] for call in rollout["calls"]] == [0.5, 0.5]


def test_a_discard_takes_its_runs_later_steps_and_what_is_unfinished(serve):
    agent = serve()
    for run, step in [("a", 6), ("a", 7), ("a", 8), ("b", 7), (None, 7)]:
        for name in (f"{run}{step}", f"{run}{step}-unfinished"):
            agent.open(name, run=run, step=step)
            agent.chat(rollout=name)
        agent.finish(f"{run}{step}", reward=1)
    agent.chat(rollout="never-opened")
    counts = agent.discard(run="a", from_step=7).json()
    assert (counts["finished"], counts["unfinished"]) == (2, 5)
    assert [ids(agent.rollouts(run=run)) for run in ("a", "b", "")] == [["a6"], ["b7"], ["None7"]]
    assert len(agent.calls()) == 11, "the records stay"
    # The other run goes on as if nothing had happened.
    agent.chat(rollout="b7-unfinished")
    assert agent.finish("b7-unfinished", reward=1).json()["calls"] == 2
    free = ["a7", "a6-unfinished", "None7-unfinished", "never-opened"]
    assert [agent.open(name).status_code for name in [*free, "a6", "b7"]] == [200] * 4 + [409] * 2


@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize("finished", [False, True])
def test_after_a_discard_an_id_has_only_its_new_episode(serve, opened, finished):
    agent = serve()
    for text in ("Dead.", "New."):
        if opened:
            assert agent.open("r", step=7).status_code == 200
        agent.chat(rollout="r", fake={"text": text})
        if finished or text == "New.":
            assert agent.finish("r", reward=1, step=7).json()["calls"] == 1
        if text == "Dead.":
            agent.discard(from_step=7)
    (rollout,) = agent.rollouts(step=7)
    assert [call["choices"][0]["text"] for call in rollout["calls"]] == ["New."]


@pytest.mark.parametrize("opened", [False, True])
def test_a_dead_episodes_call_that_ends_late_stays_out_of_the_new_one(serve, fake, opened):
    agent = serve()
    dead = {"gather": 2, "text": "Dead."}
    running = ThreadPoolExecutor(1).submit(agent.chat, rollout="r", fake=dead)
    wait_for(lambda: fake.state["running"])
    agent.discard(from_step=0)
    if opened:
        assert agent.open("r").status_code == 200
    agent.chat(rollout="r", fake={"gather": 2, "text": "New."})
    running.result()
    agent.finish("r", reward=1)
    assert [call["choices"][0]["text"] for call in agent.rollouts()[0]["calls"]] == ["New."]


def test_a_new_episode_inherits_neither_placeholders_nor_retries(serve):
    agent, too_long = serve(), [system(w(300)), user("Hi.")]
    assert [agent.chat(too_long, rollout="r").status_code for _ in range(4)] == [200] * 3 + [400]
    agent.discard(from_step=0)
    assert agent.chat(too_long, rollout="r", headers={"x-stainless-retry-count": "1"}).is_success
    assert agent.calls()[-1]["retry_of"] is None


def test_a_finish_can_be_repeated_across_another_runs_discard(serve):
    agent = serve()
    agent.chat(rollout="r/attempts/9")
    first = agent.finish("r", reward=1, run="a", step=1).json()
    agent.discard(run="b", from_step=0)
    assert agent.finish("r", reward=1, run="a", step=1).json() == first
    assert len(agent.rollouts(run="a")) == 1


def test_validation_by_base_url_keeps_the_trainers_caps(serve):
    agent = serve(max_prompt_tokens=144)
    agent.open("opened", mode="val")
    for prefix in ("/val", "/rollouts/r/val", "/rollouts/opened", "/rollouts/opened/val"):
        agent.chat(padded(212), path=f"{prefix}/v1/chat/completions")
    assert {(call["mode"], call["outcome"]) for call in agent.calls(4)} == {("val", "truncated")}
    assert agent.chat(rollout="opened", headers={"x-rollout-mode": "train"}).status_code == 400


@pytest.mark.parametrize("prefix", ["/judge", "/rollouts/r/judge", "/rollouts/opened/judge"])
def test_a_judge_is_held_to_the_window_alone(serve, fake, prefix):
    caps = {"max_prompt_tokens": 144, "max_response_tokens": 2, "max_observation_tokens": 16}
    agent = serve(max_model_len=224, sampling={"temperature": 1}, **caps)
    agent.open("opened", sampling={"temperature": 0.5})
    for messages in (padded(212), tool_loop(2)):
        path = f"{prefix}/v1/chat/completions"
        reply = agent.chat(messages, path=path, max_tokens=8, temperature=0)
        assert reply.headers["x-rollfit-outcome"] == "passed"
        assert fake.bodies[-1].items() >= {"messages": messages, "max_tokens": 8}.items()
    call = agent.calls()[-1]
    assert (call["mode"], call["prompt_cap"], call["sampling"]) == (
        "judge",
        None,
        {"temperature": 0},
    )


@pytest.mark.parametrize("trainer", ["generic", "agl-0"])
def test_a_judge_that_cannot_be_served_gets_the_error(serve, fake, trainer):
    agent = serve(trainer=trainer)
    overflow = agent.chat(tool_loop(20), rollout="r/judge")
    assert (overflow.status_code, fake.state["calls"]) == (400, 0)
    assert overflow.json()["error"]["code"] == "context_length_exceeded"
    assert agent.chat(rollout="r/judge", fake={"status": 400}).status_code == 400
    assert agent.metric("rollfit_first_turn_drops_total") == 0


def test_a_judge_does_not_make_a_rollouts_attempt_ambiguous(serve):
    agent = serve()
    agent.chat(rollout="r/attempts/1/val")
    agent.chat(rollout="r/judge")
    assert agent.finish("r", reward=1).json()["attempt_id"] == "1"


BAD_OPENINGS = [
    ({"sampling": {"temprature": 1}}, "temprature"),
    ({"sampling": {"max_tokens": 9}}, "max_tokens"),
    ({"sampling": {"temperature": -1}}, "temperature"),
    ({"sampling": {"temperature": "hot"}}, "temperature"),
    ({"sampling": {"top_p": 0}}, "top_p"),
    ({"sampling": {"top_k": 1.5}}, "top_k"),
    ({"sampling": {"repetition_penalty": 0}}, "repetition_penalty"),
    ({"sampling": {"min_p": float("nan")}}, "sampling"),
    ({"sampling": []}, "sampling"),
    ({"mode": "judge"}, "mode"),
    ({"run": ""}, "run"),
    ({"run": "a\nb"}, "run"),
    ({"group_id": "\ud800"}, "group_id"),
    ({"steps": 1}, "steps"),
]
BAD_FINISHES = [
    ({"reward": 1e39}, "reward"),
    ({"reward": -(10**400)}, "reward"),
    ({"reward": float("inf")}, "reward"),
    ({"reward": True}, "reward"),
    ({"scores": {"a": 1e39}}, "scores"),
    ({"scores": {"a": None}}, "scores"),
    ({"scores": {"a\n": 1}}, "scores"),
    ({"scores": {"a" * 65: 1}}, "scores"),
    ({"scores": dict.fromkeys(map(str, range(65)), 1)}, "scores"),
    ({"turn_rewards": [1, 1e39]}, "turn_rewards"),
    ({"reward": 3e38, "turn_rewards": [3e38]}, "turn_rewards"),
    ({"run": "a\nb"}, "run"),
    ({"turn_rewards": [0] * 16_385}, "turn_rewards"),
]
BAD_METADATA = [
    {"a": "x" * 66_000},
    {"a": "x" * 2_000_000},
    {"a": 10**30},
    {"a": float("nan")},
    [1],
]


def test_bad_input_is_a_400_that_names_the_field_and_can_be_corrected(serve):
    agent = serve()
    metadata = [({"metadata": value}, "metadata") for value in BAD_METADATA]
    for route, cases in [
        ("rollouts", BAD_OPENINGS + metadata),
        ("rollouts/r/finish", BAD_FINISHES + metadata),
        ("discard", [({"run": "a"}, "from_step")]),
        ("resume", [({"cache_salt": "a/b"}, "cache_salt")]),
    ]:
        for body, field in cases:
            response = agent.post(f"/rollfit/{route}", content=json.dumps(body))
            assert response.status_code == 400, (route, field)
            problem = response.json()["error"]["message"].partition("Send a JSON object")[0]
            assert field in problem.partition("Its fields are")[0]
    assert agent.finish("r", reward=3.4e38).status_code == 200


@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize("later_turns", [0, 1])
def test_what_is_left_of_a_discarded_rollout_cannot_be_finished(serve, opened, later_turns):
    agent = serve()
    if opened:
        agent.open("r")
    for turns in range(3):
        agent.chat(tool_loop(turns), rollout="r")
    agent.discard(run="another", from_step=100)
    for turns in range(later_turns):
        agent.chat(tool_loop(3 + turns), rollout="r")
    refused = agent.finish("r", reward=1, step=7)
    assert (refused.status_code, "discarded while it ran" in refused.text) == (409, True)
    assert agent.rollouts() == []


def test_a_finish_that_expects_an_opening_needs_one(serve):
    agent = serve()
    agent.open("r", mode="val")
    agent.discard(from_step=0)
    agent.chat(rollout="r")
    assert agent.finish("r", reward=1, opened=True).status_code == 409
    assert serve(require_open=True).finish("never-opened", reward=1).status_code == 409


def test_a_discarded_call_says_so_and_a_late_one_is_counted_in_any_era(serve):
    agent = serve()
    agent.open("other-run", run="b")
    for name, step in {"kept": 6, "replayed": 7, "unfinished": None, "other-run": None}.items():
        agent.chat(rollout=name)
        if step:
            agent.finish(name, reward=1, step=step)
    agent.chat()
    agent.discard(from_step=7)
    for name in ("kept", "replayed"):
        agent.chat(rollout=name)
    agent.finish("replayed", reward=1, step=7)
    assert [call["discarded"] for call in agent.calls()] == [False, True, True] + [False] * 4
    assert [rollout["late_calls"] for rollout in agent.rollouts()] == [1, 0]
