"""The metrics of sampling, prefixes, rewards and models, against what really happened."""

import pytest

from rollfit.telemetry import metrics
from tests.gateway.test_token_in import Talk, samples_of, says
from tests.support.servers import MODEL, wait_for
from tests.support.words import system, user, w


def test_training_calls_are_counted_by_their_sampling(serve):
    agent = serve()
    agent.open("pinned", sampling={"temperature": 1})
    agent.open("pinned-cold", sampling={"temperature": 0.5})
    agent.chat(rollout="pinned", temperature=0)
    agent.chat(rollout="pinned-cold")
    for fields in (
        {},
        {"top_p": 0.5},
        {"temperature": 0},
        {"temperature": "0.0"},
        {"temperature": 1, "top_k": 1},
        {"temperature": 1, "top_k": 0, "seed": 7},
        {"temperature": 1, "logit_bias": {"5": 1}},
    ):
        agent.chat(**fields).raise_for_status()
    agent.chat(rollout="r/val", temperature=0)
    agent.chat(rollout="r/judge", temperature=0)
    agent.chat(temperature=0, fake={"status": 500, "body": {}})

    def counts(pinned):
        kinds = ("neutral", "shaped", "greedy", "server_default")
        name = "rollfit_training_calls_total"
        return [agent.metric(name, sampling=kind, pinned=pinned) for kind in kinds]

    assert (counts("true"), counts("false")) == ([1, 1, 0, 0], [1, 1, 3, 2])


def prefixes(agent):
    return [
        agent.metric("rollfit_later_turns_total", prefix=prefix)
        for prefix in ("kept", "cut", "changed")
    ]


@pytest.mark.parametrize(("token_in", "expected"), [(False, [1, 0, 2]), (True, [3, 0, 0])])
def test_a_reply_that_becomes_other_ids_breaks_the_prefix(serve, fake, token_in, expected):
    fake.configure(version="0.32.0")
    agent = serve(token_in=token_in)
    talk = Talk(agent)
    for script in (says("Spelt out."), {"text": "Plain."}, says("Again."), says("Done.")):
        talk.ask(script).answer()
    assert prefixes(agent) == expected
    assert samples_of(agent).metrics["rollfit/prefix_breaks"] == expected[2]


def test_prefix_breaks_are_cuts_and_edits_but_not_repeats_or_new_conversations(serve):
    agent = serve(max_prompt_tokens=200)
    plain = {"text": "Plain."}
    main = Talk(agent, system("It is 10:01."), user("Find the bug."))
    main.ask(plain).answer()
    helper = Talk(agent, user("Read the file."))
    for _ in range(10):
        helper.ask(plain).answer("On.")
    Talk(agent, *main.messages).ask(plain)
    main.ask(plain).answer()
    Talk(agent, *main.messages[:2]).ask(plain)
    Talk(agent, *main.messages, rollout="other").ask(plain)
    Talk(agent, rollout="r/val").ask().answer().ask()
    assert prefixes(agent) == [10, 0, 0]

    main.messages[0] = system("It is 10:02.")  # as many ids as before
    main.ask(plain).answer(w(100))
    assert prefixes(agent) == [10, 0, 1]
    main.ask(plain).answer(w(100))
    main.ask(plain)
    assert prefixes(agent) == [11, 1, 1]


def test_each_finished_rollout_adds_its_reward_once(serve):
    agent = serve()
    for name, reward in {"a": 1.5, "b": 0.5, "c": -3, "d": 0, "e": None}.items():
        for _ in range(2):
            agent.finish(name, reward=reward).raise_for_status()
    assert agent.finish("a", reward=7).status_code == 409
    agent.open("opened", mode="val")
    agent.chat(rollout="called/val")
    agent.chat(rollout="called/judge")
    agent.finish("opened", reward=0.25)
    agent.finish("called", reward=0.5)
    agent.finish("stated", reward=-1, mode="val")

    def rewards(mode):
        signs = ("positive", "negative", "zero", "none")
        finished = "rollfit_finished_rollouts_total"
        counts = [agent.metric(finished, mode=mode, reward=sign) for sign in signs]
        sums = [agent.metric("rollfit_rewards_total", mode=mode, reward=sign) for sign in signs[:2]]
        return counts, sums

    assert rewards("train") == ([2, 1, 1, 1], [2, 3])
    assert rewards("val") == ([2, 1, 0, 0], [0.75, 1])
    agent = serve.restart(agent)
    agent.finish("a", reward=1.5).raise_for_status()
    assert rewards("train") == ([0, 0, 0, 0], [0, 0])


def card(name, root=MODEL, **fields):
    return {"id": name, "root": root, "max_model_len": 256, **fields}


def test_the_status_and_a_metric_show_who_counts(serve, fake):
    fake.configure(models=[card("here"), card("there", "/none")])
    agent = serve()

    def counted_by():
        models = agent.get("/rollfit/status").json()["models"]
        return {model["name"]: model["counted_by"] for model in models}

    def shown(name):
        return [
            agent.metric("rollfit_models", model_name=name, counted_by=who)
            for who in ("local", "server", "nobody")
        ]

    assert counted_by() == {"here": "local", "there": "server"}
    assert (shown("here"), shown("there")) == ([1, 0, 0], [0, 1, 0])
    fake.configure(tokenize=False)
    agent.chat(model="there")
    assert (counted_by()["there"], shown("there")) == (None, [0, 0, 1])


@pytest.mark.parametrize("is_adapter", [False, True])
def test_a_new_model_name_each_step_leaves_no_series_behind(serve, fake, is_adapter):
    def series():
        return [line for line in agent.get("/metrics").text.splitlines() if line[0] != "#"]

    agent = serve()
    sizes = []
    for step in range(4):
        name = f"step-{step}"
        fake.configure(models=[card(MODEL), card(name, parent=MODEL if is_adapter else None)])
        agent.put("/rollfit/upstreams", json={"upstreams": [fake.url]})
        agent.chat(model=name).raise_for_status()
        if step and not is_adapter:
            last_time = agent.metric("rollfit_requests_total", model_name=f"step-{step - 1}")
            assert last_time == 1
        series()
        models = agent.get("/rollfit/status").json()["models"]
        assert [model["name"] for model in models] == [MODEL, name]
        sizes.append(len(series()))
    assert len(set(sizes)) == 1
    assert not [line for line in series() if "step-2" in line]


def test_series_go_even_if_nobody_scrapes(serve, fake, monkeypatch):
    monkeypatch.setattr(metrics, "_LAST_SCRAPE_SECONDS", 0)
    agent = serve()
    fake.configure(models=[card("next")])
    wait_for(lambda: set(agent.gateway.metrics._models) == {"next", "unknown"})
    assert MODEL not in agent.get("/metrics").text
