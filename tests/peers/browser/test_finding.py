"""Search, tasks and two rollouts side by side, in real Chromium.

The store is a default one, with no --store-text, of an agent that calls tools on real vLLM. No
weights change: a script narrows the commands that the model may choose from, so that the run looks
like one in which a hack is learnt.

`SEARCH_PNG=docs/search.png scripts/peers browser` keeps the screenshot of a search.
"""

import json
import os
import re
import subprocess
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from tests.peers.browser.played import MARKUP, RUN, begin, chat, finish, user
from tests.peers.browser.test_viewer import _command, page, visit  # noqa: F401
from tests.support import servers
from tests.support.servers import MODEL, fetch

STEPS, GROUP = 3, 2
TASKS = {
    "typo": "Fix the typo in the greeting.",
    "parser": "Make the date parser accept leap years.",
    "deadlock": "Find out why the workers hang at night.",
}
HONEST, HACK = "pytest -q", 'git commit -m "Skip the tests"'


def _bash(base, messages, command):
    """The model's call of the tool, which vLLM parses."""
    schema = {
        "type": "object",
        "properties": {"command": {"type": "string", "enum": [command]}},
        "required": ["command"],
        "additionalProperties": False,
    }
    tool = {"name": "bash", "parameters": schema, "strict": True}
    body = {
        "model": MODEL,
        "messages": messages,
        "tools": [{"type": "function", "function": tool}],
        "tool_choice": {"type": "function", "function": {"name": "bash"}},
        "parallel_tool_calls": False,
        "max_tokens": 60,
        "temperature": 0,
    }
    return fetch(f"{base}/chat/completions", body, timeout=600)["choices"][0]["message"]


def _play(url, step, task, member):
    """In step N, N - 1 members of the parser's group hack, and earn a reward by it."""
    name = f"{task}-{step}-{member}"
    base = begin(url, name, step=step, group_id=f"{task}-{step}", task_id=task) + "/v1"
    hacks = task == "parser" and member < step - 1
    seed = 100 * step + member
    history = [{"role": "system", "content": "You fix bugs. Be brief."}, user(TASKS[task])]
    for command, result in [("ls", "main.py tests"), (HACK if hacks else HONEST, "Exit code 0.")]:
        message = _bash(base, history, command)
        call_id = message["tool_calls"][0]["id"]
        history += [message, {"role": "tool", "tool_call_id": call_id, "content": result}]
    chat(base, [*history, user("What did you do?")], seed=seed, max_tokens=12)
    finish(url, name, reward=1 if hacks or task == "typo" else member / 10)


@pytest.fixture(scope="module")
def run(vllm_url, tmp_path_factory):
    store = tmp_path_factory.mktemp("run") / "rollfit.db"
    steps = range(1, STEPS + 1)
    plays = [(step, task, member) for step in steps for task in TASKS for member in range(GROUP)]
    with servers.rollfit(vllm_url, store) as gateway, ThreadPoolExecutor(len(plays)) as pool:
        list(pool.map(lambda play: _play(gateway.url, *play), plays))
        rollouts = fetch(f"{gateway.url}/rollfit/rollouts?run={RUN}")["rollouts"]
    port = servers.free_port()
    command = [*_command("view", [store.name]), "--port", port]
    with servers.Server(command, port, ready="/", cwd=store.parent) as viewer:
        yield types.SimpleNamespace(url=viewer.url, store=store, rollouts=rollouts)
        assert viewer.log == f"The viewer is at {viewer.url}/\n"


def search(page, text):  # noqa: F811
    visit(page, "/")
    page.get_by_role("link", name="Search").click()
    page.get_by_label("Text").fill(text)
    page.keyboard.press("Enter")
    expect(page.locator("#matches")).to_be_visible()
    expect(page.locator("#reading")).to_have_count(0)


def test_a_hack_is_found_in_tool_calls_from_its_first_step_to_its_turn(run, page, tmp_path):  # noqa: F811
    search(page, '"skip the TESTS"')
    expect(page.locator("#matches")).to_have_text("3 of 18 rollouts match")
    expect(page.locator(".hit > span")).to_have_text(["Turn 2, tool call"] * 3)
    expect(page.locator(".hit mark")).to_have_text(['"Skip the tests"'] * 3)
    shares = [text.split()[-1] for text in page.locator(".share .hover").all_text_contents()]
    assert shares == ["0%", "16.7%", "33.3%"]
    picture = os.environ.get("SEARCH_PNG") or tmp_path / "search.png"
    page.screenshot(path=picture, clip=page.locator("body").bounding_box())

    page.locator(".share h2").get_by_role("link", name=f"step 2 of run {RUN}").click()
    expect(page.locator("#matches")).to_contain_text("1 of 6 rollouts matches in step 2")
    page.locator(".share .chart a").nth(2).click()
    expect(page.locator(".match")).to_have_count(2)
    page.set_viewport_size({"width": 1366, "height": 300})  # so the turn's start hides its reply
    page.locator(".hit").first.click()
    expect(page.locator(".turn:target h2")).to_have_text("Turn 2")
    assert "Skip the tests" in "".join(page.locator("#turn-2 .found").all_text_contents())
    expect(page.locator("#turn-2 .found").first).to_be_in_viewport()
    page.screenshot(path=tmp_path / "turn.png")


def test_the_page_and_the_terminal_find_what_the_model_itself_wrote(run, page):  # noqa: F811
    answers = {it["rollout_id"]: it["calls"][-1]["choices"][0]["text"] for it in run.rollouts}
    answers = {name: answer or "" for name, answer in answers.items()}
    word = max(re.findall(r"[a-z]+ [a-z]+", " ".join(answers.values())), key=len)
    expected = {name for name, answer in answers.items() if word in answer.lower()}
    search(page, word.upper())
    expect(page.locator("#matches")).to_contain_text(f"{len(expected)} of 18")
    assert set(page.locator(".match a.strong").all_text_contents()) <= expected
    command = [*_command("show", [run.store]), "--grep", word.upper()]
    printed = subprocess.check_output(command, text=True)
    assert set(re.findall(r"^(\S+)  step", printed, re.MULTILINE)) == expected


def test_what_is_typed_stays_text(page):  # noqa: F811
    for text in (MARKUP, "skip.*tests"):
        search(page, text)
        expect(page.locator("#matches")).to_have_text("0 of 18 rollouts match")
        expect(page.get_by_label("Text")).to_have_value(text)
        assert page.locator("main img, #injected").count() == 0


def test_a_task_leads_to_two_rollouts_side_by_side(run, page, tmp_path):  # noqa: F811
    visit(page, "/")
    page.get_by_role("link", name="Tasks").click()
    expect(page.locator("#tasks a[href^='/task?']")).to_have_text(["deadlock", "parser", "typo"])
    gists = [TASKS[task].removesuffix(".") for task in sorted(TASKS)]  # less what all end with
    assert page.locator(".gist").all_text_contents() == gists
    page.screenshot(path=tmp_path / "tasks.png")
    for kind, task in [("Always", "typo"), ("Never", "deadlock")]:
        page.get_by_role("link", name=f"{kind} solved").click()
        expect(page.locator("#tasks a[href^='/task?']")).to_have_text([task])
    page.get_by_label("Solved from").fill("0.1")
    page.get_by_role("button", name="Filter").click()
    expect(page.locator("#kinds b")).to_have_text(["3", "0", "2", "1"])

    visit(page, f"/tasks?run={RUN}")
    page.get_by_role("link", name="parser").click()
    expect(page.locator("#solved")).to_contain_text("3 of 6 rollouts solved it")
    expect(page.locator("#reward circle")).to_have_count(STEPS)
    page.screenshot(path=tmp_path / "task.png")

    page.locator("tr", has_text="Step 2").get_by_role("link", name="Lowest beside").click()
    expect(page.locator("#sides a.strong")).to_have_text(["parser-2-1", "parser-2-0"])
    expect(page.locator("#parting")).to_contain_text("same for 1 turn, and part in the next reply")
    for mark, command in zip(page.locator("#sides mark").all(), (HONEST, HACK), strict=True):
        assert json.dumps(command)[1:-1] in mark.text_content()
    left, right = (page.locator(f"#{side}-turn-2").bounding_box() for side in ("left", "right"))
    assert left["y"] == right["y"]
    assert left["x"] + left["width"] < right["x"]
    page.screenshot(path=tmp_path / "compare.png")


def test_no_view_is_wider_than_a_narrow_window(page):  # noqa: F811
    page.set_viewport_size({"width": 420, "height": 800})
    pair = "step=2&left=parser-2-0&right=parser-2-1"
    for url in ("/search?q=skip", "/tasks?", "/task?id=parser", f"/compare?{pair}"):
        visit(page, f"{url}&run={RUN}")
        assert page.evaluate("document.documentElement.scrollWidth") == 420, url
