"""What `show`, the viewer and `batch` make of prompts that a gateway has really cut or refused."""

import re
import shutil

import pytest

from tests.operations.conftest import command  # noqa: F401
from tests.review.test_show import marked
from tests.review.test_view import listed, viewing, whole
from tests.support.servers import MODEL
from tests.support.words import assistant, system, tool, user, w


@pytest.fixture
def turns(command):  # noqa: F811
    def turns(agent, *flags):
        status, text = command("show", "r", "--store", agent.gateway.settings.store, *flags)
        assert status == 0, status
        return text.split("\nTurn ")[1:]

    return turns


def sections(turn):
    """Each change of the prompt, as its caption's first word and its text."""
    parts = re.split(r"^  (kept|added|removed|cut|reply):? \d.*\n", turn, flags=re.M)
    pairs = zip(parts[1::2], parts[2::2], strict=True)
    return [(kind, re.sub(r"^  . ", "", text, flags=re.M).strip()) for kind, text in pairs][:-1]


def chat_ml(*messages):
    return "\n".join(
        f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>" for each in messages
    )


@pytest.mark.parametrize("reply", ["Step {}.", "Go on."], ids=["distinct", "all alike"])
def test_a_cut_removes_whole_messages_and_a_new_one_is_added_whole(serve, turns, reply):
    agent = serve(max_prompt_tokens=200)
    history = [system("Be brief."), user("Read.")]
    for turn in range(9):
        agent.chat(history, rollout="r", fake={"text": reply.format(turn)})
        history += [assistant(reply.format(turn)), user(f"{turn} {w(40)}")]
    cut = [(at, turn) for at, turn in enumerate(turns(agent)) if "\n  cut: " in turn]
    newly_cut = [(at, turn) for at, turn in cut if "as before" not in turn]
    assert len(newly_cut) > 1
    for at, turn in newly_cut:
        found = sections(turn)
        new = chat_ml(user(f"{at - 1} {w(40)}"))
        assert [kind for kind, _ in found] == ["kept", "cut", "kept", "added"]
        assert found[3][1] == f"{new}\n<|im_start|>assistant"
        assert re.fullmatch(r"<\|im_start\|>.*<\|im_end\|>", found[1][1], re.S)
        assert found[1][1] in chat_ml(*history)


@pytest.mark.parametrize("size", [40, 400], ids=["old messages go", "the new one is shortened"])
def test_reasoning_that_the_agent_strips_is_not_called_a_cut(serve, turns, size):
    agent = serve(max_prompt_tokens=200)
    history = [system("Be brief."), user("Read.")]
    for turn in range(5):
        text = f"<think>Let me ponder {turn} for a while.</think>Step {turn}."
        agent.chat(history, rollout="r", fake={"text": text})
        history += [assistant(f"Step {turn}."), user(f"{turn} {w(size)}")]
    at, turn = next(each for each in enumerate(turns(agent)) if "\n  cut: " in each[1])
    found = sections(turn)
    stripped = f"<think>Let me ponder {at - 1} for a while.</think>"
    assert [text for kind, text in found if kind == "removed"] == [stripped]
    assert [kind for kind, _ in found].count("cut") == (size == 40)
    with viewing(agent.gateway.settings.store) as client:
        page = whole(client, "/rollout?id=r").partition(f'id="turn-{at + 1}"')[2]
    captions = re.findall(
        r"<summary>(Cut|No longer in the prompt):", page.partition("</article>")[0]
    )
    assert captions == ["Cut"] * (size == 40) + ["No longer in the prompt"]


def test_a_result_that_the_marker_replaced_is_a_cut_and_the_agents_own_loss_is_not(serve, turns):
    agent = serve(max_prompt_tokens=400)
    history = [system("Be brief."), user("Read.")]
    for turn in range(8):
        agent.chat(history, rollout="r", fake={"text": f"Step {turn}."})
        history += [assistant(f"Step {turn}."), tool(f"c{turn}", f"{turn} {w(60)}")]
    agent.chat([*history[:2], *history[-2:]], rollout="r")
    shown = turns(agent)
    found = sections(next(turn for turn in shown if "replaced by the marker" in turn))
    assert "removed" not in dict(found)
    assert found[found.index(("added", "[omitted]")) - 1][0] == "cut"
    assert "removed" in dict(sections(shown[-1]))
    assert "cut" not in dict(sections(shown[-1]))


def test_stored_text_shows_a_refused_call_on_every_api(serve, turns):
    agent = serve(store_text=True, max_prompt_tokens=60, truncate="off")
    long = w(100)
    agent.chat([user("Hi.")], rollout="r", fake={"text": "Hello."})
    agent.chat([user("Hi."), assistant("Hello."), user(long)], rollout="r")
    for route, body in [
        ("completions", {"prompt": long}),
        ("responses", {"instructions": "Be brief.", "input": long}),
        ("messages", {"messages": [user([{"type": "text", "text": long}])], "max_tokens": 9}),
        ("responses", {"input": "Unknown.", "previous_response_id": "1"}),
    ]:
        agent.post(f"/rollouts/r/v1/{route}", json={"model": MODEL, **body})
    assert [marked(turn, "?") for turn in turns(agent)] == [
        "",
        f"assistant: Hello.\nuser: {long}",
        long,
        f"system: Be brief.\nuser: {long}",
        f"user: {long}",
        "Unknown.",
    ]
    assert marked(turns(agent, "--turn", 2)[0], "?").startswith("user: Hi.\n")
    with viewing(agent.gateway.settings.store) as client:
        assert f"user: {long}" in whole(client, "/rollout?id=r&turn=2")


@pytest.mark.parametrize("api", ["chat", "messages"])
def test_a_cut_message_is_shown_with_its_text_and_its_tool_call(serve, turns, api):
    agent = serve(store_text=True, max_prompt_tokens=120)
    text = f"Thinking {w(200)}"
    if api == "chat":
        call = assistant(text, "c1", arguments='{"path": "a.txt"}')
        agent.chat([user("Read."), call, tool("c1", "Empty.")], rollout="r")
    else:
        use = {"type": "tool_use", "id": "c1", "name": "read", "input": {"path": "a.txt"}}
        result = {"type": "tool_result", "tool_use_id": "c1", "content": "Empty."}
        messages = [user("Read."), assistant([{"type": "text", "text": text}, use]), user([result])]
        body = {"model": MODEL, "system": "Be brief.", "messages": messages, "max_tokens": 9}
        agent.post("/rollouts/r/v1/messages", json=body)
    (turn,) = turns(agent)
    said, called = marked(turn, "?").split("\n")
    assert said == f"assistant: {text}"
    assert '"name": "read"' in called
    assert "a.txt" in called


def test_a_batch_tells_its_gateway_the_options_that_it_was_built_with(
    serve,
    command,  # noqa: F811
    tmp_path,
    monkeypatch,
):
    agent = serve()
    for name, finish_reason in [("r", "length"), ("whole", "stop")]:
        agent.chat(rollout=name, fake={"finish_reason": finish_reason})
        agent.finish(name, reward=1, run="a", step=1)
    store = ["--store", agent.gateway.settings.store]
    batch = ["batch", *store, "--run", "a", "--step", 1, "--cut-replies", "mask"]
    batch += ["--max-prompt-tokens", 64, "--max-response-tokens", 8]

    assert command(*batch, "--out", tmp_path / "a.npz")[0] == 0
    assert "reply_cut" not in command("show", "r", *store)[1]
    assert command(*batch, "--out", tmp_path / "b.npz", "--url", agent.url)[0] == 0
    assert "no loss: reply_cut" in command("show", "r", *store)[1]

    agent.stop_gateway()
    monkeypatch.setattr("rollfit.cli.batch._RETRY_SECONDS", 0)
    assert agent.url in command(*batch, "--out", tmp_path / "c.npz", "--url", agent.url)[0]
    assert not (tmp_path / "c.npz").exists()


@pytest.mark.parametrize("replace", [shutil.move, shutil.copyfile])
def test_the_viewer_follows_a_store_that_is_replaced_after_its_gateway_stopped(serve, replace):
    old, new = serve(), serve()
    store = old.gateway.settings.store
    with viewing(store) as client:
        for agent, name in [(old, "old"), (new, "new")]:
            agent.chat(rollout=name)
            agent.finish(name, reward=1, step=1)
            assert listed(client, "step=1") == ["old"]
            agent.stop_gateway()
        replace(new.gateway.settings.store, store)
        assert listed(client, "step=1") == ["new"]
