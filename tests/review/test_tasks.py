"""The viewer's pages of tasks, and two rollouts side by side."""

import html
import re
import shutil

import pytest
from msgspec.structs import replace

from rollfit.core.record import Choice
from rollfit.store import lifecycle
from tests.review.stored import HOSTILE, add_calls, said, write, writing
from tests.review.test_view import viewing, whole
from tests.support.servers import ROOT
from tests.training.records import call, failure, healthy, rollout


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store.db"


def plain(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", "", markup)).split())


def rows(text):
    """The cells of each row of the page's table."""
    body = text.split("<tbody>")[1]
    return [
        list(map(plain, re.findall("<td.*?</td>", row, re.S))) for row in body.split("<tr>")[1:]
    ]


def names(client, query=""):
    return " ".join(row[0] for row in rows(whole(client, f"/tasks?{query}")))


def link(text, label):
    return html.unescape(re.search(f'href="([^"]+)"[^>]*>{re.escape(label)}<', text)[1])


def played(task_id, step, *rewards, **fields):
    prompt = f"Follow these long rules, which every task has too.\nDo the task {task_id}<|im_end|>"
    named = {"task_id": task_id, "step": step, "group_id": f"{task_id}-{step}", **fields}
    return [rollout(reward, said(prompt, f"I earn {reward}."), **named) for reward in rewards]


def test_tasks_are_always_sometimes_or_never_solved(store, tmp_path):
    write(
        store,
        *played("easy", 1, 1, 1),
        *played("hard", 1, 0, 0.5),
        *played("learnt", 1, 0, 0),
        *played("learnt", 3, 1, 2),
        *played("hard", 2, 1, mode="val"),
    )
    with viewing(store, shutil.copy(store, tmp_path / "copy.db")) as client:
        text = whole(client, "/tasks")
        assert [row[:-1] for row in rows(text)] == [
            ["hard", "Do the task hard", "2", "0%", "0.25", "0.25"],
            ["learnt", "Do the task learnt", "4", "50%", "0.75", "1.5"],
            ["easy", "Do the task easy", "2", "100%", "1", "1"],
        ]
        assert '<path d="M0.0 18.0L120.0 4.5"/>' in text
        expected = {
            "show=never": "hard",
            "show=sometimes": "learnt",
            "show=always": "easy",
            "show=never&solved=1.5": "hard easy",
            "show=always&mode=val": "hard",
            "sort=last&order=down": "learnt easy hard",
            "id=EA": "learnt easy",
            "id=.&show=never&solved=0": "No task matches.",
        }
        assert {query: names(client, query) for query in expected} == expected
        assert "The highest is 2," in whole(client, "/tasks?solved=3")
        assert client.get("/tasks?solved=nan").status_code == 400

        text = whole(client, link(text, "learnt"))
        assert [row[:4] for row in rows(text)] == [
            ["Step 3", "2 of 2", "1.5", "12"],
            ["Step 1", "0 of 2", "0", "00"],
        ]
        assert "<title>step 3\ntraining: 1.5</title>" in text
        assert "every task has too" in text
        assert client.get("/task?id=other").status_code == 404


@pytest.mark.parametrize("mode", ["train", "val"])
def test_only_what_the_policy_answers_for_counts_against_it(store, mode):
    def tried(task_id, reward, *calls, **fields):
        first = said("Go.", "Going.", mode=mode)
        return rollout(reward, first, *calls, task_id=task_id, step=1, mode=mode, **fields)

    write(
        store,
        *(tried(task_id, 1) for task_id in ("sandbox", "cancelled", "server", "outage", "died")),
        tried("sandbox", 0, ending="environment_fault"),
        tried("cancelled", None, ending="cancelled"),
        tried("server", 0, failure("upstream_error", status=502, mode=mode)),
        tried("died", None),
        tried("worst", -3),
        tried("only failed", None, ending="environment_fault"),
    )
    cut_off = tried("outage", 0)
    with writing(store) as tables:
        add_calls(tables, cut_off.calls, cut_off.rollout_id)
        lifecycle.finish(tables, replace(cut_off, calls=[]), in_outage=True)
    with viewing(store) as client:
        found = {row[0]: row[2:5] for row in rows(whole(client, "/tasks"))}
    spared = {task: ["1", "100%", "1"] for task in ("sandbox", "cancelled", "server", "outage")}
    assert found == {**spared, "died": ["2", "50%", "-1"], "worst": ["1", "0%", "-3"]}


def test_without_a_task_id_a_group_is_followed_only_if_its_prompt_is_the_same(store):
    for step in (1, 2):
        write(
            store,
            rollout(step, said("Always this.", "Yes."), group_id="stable", step=step),
            rollout(step + 2, said(f"Task {step}.", "Yes."), group_id="reused", step=step),
            rollout(step + 4, group_id="no calls", step=step),
        )
    write(store, healthy(9, rollout_id="alone", group_id=None))
    with viewing(store) as client:
        text = whole(client, "/tasks")
        assert [(row[0], row[2], row[4]) for row in rows(text)] == [
            ("stable", "2", "1.5"),
            ("reused", "1", "3"),
            ("reused", "1", "4"),
            ("no calls", "1", "5"),
            ("no calls", "1", "6"),
            ("alone", "1", "9"),
        ]
        assert "Tasks with no task_id: 6." in plain(text)
        assert len(rows(whole(client, link(text, "stable")))) == 2


def test_validation_in_the_same_step_changes_no_task_of_training(store):
    for step in (1, 2):
        held_out = said("Held out.", "Yes.", mode="val")
        write(
            store,
            rollout(step, said(f"Task {step}.", "Yes."), group_id="0", step=step),
            rollout(None, said("Crash.", "Yes."), task_id="died", step=step),
            rollout(-5, held_out, group_id="0", step=step, mode="val"),
        )
    with viewing(store) as client:
        found = [(row[0], row[2], row[4]) for row in rows(whole(client, "/tasks"))]
    assert found == [("died", "2", "0"), ("0", "1", "1"), ("0", "1", "2")]


@pytest.mark.parametrize(("version", "query", "first"), [(1, "", "g"), (2, "run=exp", "g")])
def test_old_formats_have_tasks(store, version, query, first):
    shutil.copy(ROOT / f"tests/data/store-format-{version}.db", store)
    with viewing(store) as client:
        assert names(client, query).split()[0] == first


def test_the_page_stays_with_one_run_and_follows_the_store(store):
    write(store, *played("a", 1, 0, run="first"), *played("b", 1, 0, run=HOSTILE))
    with viewing(store) as client:
        assert names(client, client.get("/tasks").headers["location"].split("?")[1]) == "b"
        assert names(client, "run=first&show=never") == "a"
        write(store, *played("a", 1, 1, run="first"))
        assert names(client, "run=first&show=sometimes") == "a"


def conversation(name, *texts, reward=1.0):
    """The texts are a user's and the model's in turn."""
    calls = [
        said("".join(texts[: place + 1]), texts[place + 1]) for place in range(0, len(texts), 2)
    ]
    return rollout(reward, *calls, rollout_id=name, step=1)


@pytest.mark.parametrize(
    ("other", "sentence", "marked", "first_turn"),
    [
        (
            ["A", " one", "\nB", " we skip"],
            "for 1 turn, and part in the next reply",
            "test skip",
            2,
        ),
        (["A", " one", "\nC", " we test"], "for 1 turn, and part in the next prompt", "B C", 2),
        (["A", " two"], "They part in the first reply", "one two", 1),
        (["A", " one"], "for 1 turn, and part where one of them ends", "", 2),
        (["A", " one", "\nB", " we test"], "the same to the end", "", 1),
    ],
)
def test_two_rollouts_are_shown_from_where_they_part(store, other, sentence, marked, first_turn):
    write(store, conversation("a", "A", " one", "\nB", " we test"), conversation("b", *other))
    with viewing(store) as client:
        text = whole(client, link(whole(client, "/rollout?id=a"), "compare"))
        assert client.get("/compare?step=2&left=a&right=b").status_code == 404
    assert sentence in plain(text)
    assert " ".join(re.findall('<mark class="found">([^<]*)', text)) == marked
    assert re.findall(r'id="left-turn-(\d)', text) == [str(n) for n in range(first_turn, 3)]


def test_a_judge_does_not_part_them_and_replies_without_ids_do(store):
    judge = said("Grade it.", "Good.", mode="judge")
    left, right = (call(None, Choice(text=f"I say {word}")) for word in ("yes", "no"))
    write(store, rollout(1, judge, left, rollout_id="a"), rollout(0, right, rollout_id="b"))
    with viewing(store) as client:
        text = whole(client, "/compare?left=a&right=b")
    assert re.findall('<mark class="found">([^<]*)', text) == ["yes", "no"]
