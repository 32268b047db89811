"""What harnesses send by default, on templates and servers that refuse it as it is written."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from rollfit.fitting.folding import with_system_folded
from tests.support.servers import MODEL, wait_for
from tests.support.words import assistant, system, tool, tool_loop, user, w

STRICT = """
{%- if reasoning_effort is defined and reasoning_effort not in ('low', 'medium') %}
    {{- raise_exception('Unexpected reasoning effort ' ~ reasoning_effort) }}
{%- endif %}
{%- for m in messages %}
    {%- if m.role == 'system' and not loop.first %}
        {{- raise_exception('The system message must come first.') }}
    {%- elif m.role == 'user' and not loop.first and loop.previtem.role == 'user' %}
        {{- raise_exception('Roles must alternate.') }}
    {%- endif %}
    {{- '<|im_start|>' ~ m.role ~ '\\n' ~ m.content ~ '<|im_end|>' }}
{%- endfor %}"""
LATE = [system("Be brief."), user("Go."), system("Today is Monday.")]
FOLDED = [system("Be brief."), user("Go.\n\nToday is Monday.")]
WHO_REFUSES = {
    "the template here": {},
    "the server's count": {"models": [{"id": MODEL, "root": "/none", "max_model_len": 256}]},
    "the call itself": {
        "models": [{"id": MODEL, "root": "/none", "max_model_len": 256}],
        "tokenize": False,
    },
}


@pytest.fixture
def strict(serve, fake, tmp_path):
    def start(config=None, **flags):
        (tmp_path / "t.jinja").write_text(STRICT)
        fake.configure(chat_template=STRICT, **(config or {}))
        return serve(chat_template=tmp_path / "t.jinja", **flags)

    return start


def notes(agent):
    return [note for note in agent.calls()[-1]["notes"] if note != "uncounted"]


@pytest.mark.parametrize("who", WHO_REFUSES)
def test_only_what_is_refused_is_adapted_and_noted(strict, fake, who):
    agent = strict(WHO_REFUSES[who])
    for messages, effort, expected in [
        (FOLDED, "low", []),
        (LATE, "low", ["system_folded"]),
        (FOLDED, "high", ["effort_left_out"]),
        (LATE, "high", ["effort_left_out", "system_folded"]),
    ]:
        before = fake.state["calls"]
        response = agent.chat(messages, reasoning_effort=effort)
        assert (response.headers["x-rollfit-outcome"], notes(agent)) == ("passed", expected)
        assert fake.bodies[-1]["messages"] == FOLDED
        assert fake.bodies[-1].get("reasoning_effort") == {"low": "low", "high": None}[effort]
        resends = len(expected) if who == "the call itself" else 0
        assert fake.state["calls"] - before == 1 + resends


def test_a_template_that_accepts_them_gets_them_as_written(serve, fake):
    agent = serve()
    agent.chat(LATE, reasoning_effort="high")
    assert (fake.bodies[0]["messages"], fake.bodies[0]["reasoning_effort"]) == (LATE, "high")
    assert agent.call()["notes"] == []


def test_the_messages_api_and_its_count_are_adapted_alike(strict):
    agent = strict()
    body = {"system": "Be brief.", "messages": LATE[1:], "output_config": {"effort": "high"}}
    usage = agent.post("/v1/messages", json=body).json()["usage"]
    assert notes(agent) == ["effort_left_out", "system_folded"]
    counted = agent.post("/v1/messages/count_tokens", json=body).json()
    assert counted == {"input_tokens": usage["input_tokens"]}


@pytest.mark.parametrize(
    ("messages", "folded"),
    [
        ([system("a"), system("b"), user("U")], [system("a\n\nb"), user("U")]),
        (
            [user("U"), assistant("A"), system("S"), user("V")],
            [user("U"), assistant("A"), user("S\n\nV")],
        ),
        (
            [user("U"), assistant("A"), system("S"), user("V"), assistant("A"), user("W")],
            [user("U"), assistant("A"), user("S\n\nV"), assistant("A"), user("W")],
        ),
        (
            [user("U"), assistant("A", "c"), tool("c", "T"), system("S")],
            [user("U"), assistant("A", "c"), tool("c", "T\n\nS")],
        ),
        (
            [user("U"), assistant("A", "c"), system("S"), tool("c", "T")],
            [user("U"), assistant("A", "c"), tool("c", "S\n\nT")],
        ),
        (
            [user([{"type": "text", "text": "U"}]), system("S")],
            [user([{"type": "text", "text": text} for text in "US"])],
        ),
    ],
)
def test_a_folded_message_keeps_its_text_and_its_place(strict, fake, messages, folded):
    strict().chat(messages)
    assert fake.bodies[-1]["messages"] == folded


def test_folded_turns_extend_each_other_and_are_still_fitted(strict):
    agent, messages, prompts = strict(), LATE, []
    for turn in range(12):
        prompts.append(agent.chat(messages, rollout="r").json()["prompt_token_ids"])
        messages = [
            *messages,
            assistant("A", f"c{turn}"),
            tool(f"c{turn}", w(20)),
            system("Go on."),
        ]
    assert prompts[3][: len(prompts[2])] == prompts[2]
    last = agent.calls()[-1]
    assert (last["outcome"], last["task_cut"]) == ("truncated", False)


def test_an_effort_of_none_still_turns_thinking_off(strict, fake):
    strict().chat(reasoning_effort="none")
    assert fake.bodies[-1]["chat_template_kwargs"] == {"enable_thinking": False}


def test_a_refusal_that_no_adaptation_cures_is_no_loop(serve, fake):
    refusal = {"status": 400, "body": {"error": "No such system, and no such effort."}}
    reply = serve().chat(LATE, reasoning_effort="high", fake=refusal).json()
    assert (reply["rollfit"]["drop_reason"], fake.state["calls"]) == ("bad_request", 3)


@pytest.mark.parametrize("summarises", [False, True])
def test_an_agent_that_loops_on_refusals_is_named_with_the_remedy(serve, caplog, summarises):
    agent = serve(truncate="off")
    for _ in range(8):
        agent.chat(tool_loop(20), rollout="stuck")
        if summarises:
            agent.chat(rollout="stuck")
    assert caplog.text.count("rollout 'stuck' is looping") == 1
    assert "model_info" in caplog.text


def test_an_agent_that_compacts_now_and_then_is_not_looping(serve, caplog):
    agent = serve(on_overflow="compact")
    for _ in range(8):
        for turns in (1, 2, 3, 20):
            agent.chat(tool_loop(turns), rollout="fine")
    assert (agent.metric("rollfit_drops_total"), "looping" in caplog.text) == (8, False)


def test_a_404_for_a_name_says_which_are_served(serve):
    agent = serve()
    for path in ("/v1/chat/completions", "/v1/messages"):
        response = agent.chat(path=path, model="claude-haiku")
        assert response.status_code == 404
        assert f"Upstream serves `{MODEL}`" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("opened", "forwarded"),
    [
        ("lora-2", {None: "lora-2", "gpt-5": "lora-2", MODEL: "lora-2", "alias": "lora-2"}),
        ("lora-2", {"lora-2": "lora-2", "lora-1": "lora-1", "judge": "judge"}),
        (MODEL, {"gpt-5": MODEL, "alias": MODEL, "lora-1": "lora-1"}),
    ],
)
def test_an_opened_rollouts_model_replaces_the_agents(serve, fake, opened, forwarded):
    base = {"id": MODEL, "root": MODEL, "max_model_len": 256}
    others = [base | {"id": "alias"}, base | {"id": "judge", "root": "/judge"}]
    adapters = [{"id": f"lora-{n}", "root": f"/{n}", "parent": MODEL} for n in (1, 2)]
    fake.configure(models=[base, *others, *adapters])
    agent = serve()
    agent.open("r", model=opened)
    for asked, expected in forwarded.items():
        agent.chat(rollout="r", model=asked).raise_for_status()
        assert fake.bodies[-1]["model"] == agent.calls()[-1]["model"] == expected
        assert notes(agent) == ["model_replaced"] * (asked != expected)
    assert agent.chat(rollout="r/judge", model="gpt-5").status_code == 404


def test_folding_never_joins_two_of_the_users_own_messages():
    messages = [user("U"), assistant("A"), system("S"), user("V"), user("W")]
    folded = with_system_folded({"messages": messages})["messages"]
    assert folded == [user("U"), assistant("A"), user("S\n\nV"), user("W")]


def test_an_adapter_loaded_during_the_pause_serves_the_very_first_call(serve, fake, monkeypatch):
    monkeypatch.setattr("rollfit.gateway.service._UPKEEP_SECONDS", 600)
    monkeypatch.setattr("rollfit.models.catalogue._FRESH", 0)
    agent = serve()
    agent.post("/rollfit/pause")
    agent.open("r", model="step-2")
    held = ThreadPoolExecutor(1).submit(agent.chat, rollout="r")
    wait_for(lambda: agent.metric("rollfit_requests_in_flight"))
    base = {"id": MODEL, "root": MODEL, "max_model_len": 256}
    fake.configure(models=[base, {"id": "step-2", "root": "/2", "parent": MODEL}])
    agent.post("/rollfit/resume")
    assert held.result().json()["model"] == agent.call()["model"] == "step-2"
