"""A grader that is called at the agent's base URL, under a name that the policy stands in for."""

import json

import pytest

from rollfit.core.record import Call, Choice
from rollfit.gateway.request.answers import Answers, quotes_any
from tests.gateway.trained import batch_of, notes
from tests.support.servers import MODEL
from tests.support.words import assistant, user
from tests.training.records import metric, untrained

LONG = " ".join(f'Step {number} gives "é{number * number}" \\times 😀.\n' for number in range(60))


@pytest.mark.parametrize(
    ("answer", "prompt", "quotes"),
    [
        ("42", "Is 42 right?", True),
        ("42", "Is 1420 right?", False),
        ("北京", "答案是北京吗", True),
        ("<think>Hm.</think>\nIt is  Oslo.\n", "Grade: It is\nOslo.", True),
        ("<think>Hm.</think>It is Oslo.", "Hm.", False),
        ('Say "é"\n\\times 😀', json.dumps({"answer": 'Say "é"\n\\times 😀'}), True),
        ('It\'s\n"so"', repr('It\'s\n"so"'), True),
        (LONG, json.dumps(json.dumps(LONG)), True),
        (LONG, f"Grade: {LONG[:100]}...", True),
        (LONG, f"Grade: ...{LONG[-100:]}", True),
        (LONG, LONG[500:1300], True),
        (LONG, LONG[500:540], False),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_what_counts_as_a_quote(answer, prompt, quotes):
    answers = Answers()
    answers.remember(Call(id="1", model="policy", choices=[Choice(text=answer)]))
    assert answers.under_other_names("policy") == []
    for body in ({"messages": [user([{"type": "text", "text": prompt}])]}, {"prompt": prompt}):
        assert quotes_any(body, answers.under_other_names("grader")) == quotes


GRADE = [user("Is this right? It is Oslo.")]


@pytest.fixture
def answered(serve):
    agent = serve()
    agent.open("r", step=0, group_id="g", model=MODEL)
    agent.chat([user("Which port?")], rollout="r", model="policy", fake={"text": "It is Oslo."})
    return agent


def test_a_restart_forgets_no_answer(serve, answered):
    agent = serve.restart(answered)
    agent.chat(GRADE, rollout="r", model="gpt-5")
    assert "quotes_answer" in notes(agent)[1]


def test_a_grade_has_no_loss_and_is_not_the_main_conversation(answered):
    agent = answered
    for grader in ("gpt-5", "claude"):
        agent.chat(GRADE, rollout="r", model=grader)
    calls = agent.calls()
    assert [call["model_requested"] for call in calls] == ["policy", "gpt-5", "claude"]
    assert ["quotes_answer" in each for each in notes(agent)] == [False, True, True]
    for options in ({}, {"conversations": "main"}):
        batch = batch_of(agent, "r", **options)
        assert metric(batch, "tokens/trained") == calls[0]["reply_tokens"]


def test_a_sub_agent_under_a_second_name_and_the_agents_own_quotes_stay_trained(serve):
    agent = serve()
    agent.open("r", step=0, group_id="g", model=MODEL)
    task = [user("Which port?")]
    agent.chat(task, rollout="r", fake={"text": "I will ask."})
    agent.chat([user("Read the log.")], rollout="r", model="small", fake={"text": "It is Oslo."})
    agent.chat([*task, assistant("I will ask."), user("It is Oslo.")], rollout="r")
    assert [call["model_requested"] for call in agent.calls()] == [None, "small", None]
    assert untrained(batch_of(agent, "r")) == {}
