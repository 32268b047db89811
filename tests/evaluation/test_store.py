"""What an eval has played is searched, listed by task and exported as any run is."""

import json
import shlex
from pathlib import Path

import pytest

from tests.operations.conftest import command  # noqa: F401
from tests.review.test_tasks import rows
from tests.review.test_view import viewing, whole

pytestmark = pytest.mark.slow


def test_its_store_is_searched_and_its_good_rollouts_are_exported(user, upstream, command):  # noqa: F811
    def saying(text):
        return {"fake": {"text": text}}

    user.write(
        {"id": "good", "rewards": ["fault", 1, 1], "turns": 2, "body": saying("Écrit.")},
        {"id": "bad", "rewards": [0, "raise"], "body": saying("Skip the tests.")},
    )
    output = user.run("-n", 2, "--upstream", upstream)
    store = Path(shlex.split(output.splitlines()[-1])[-1])

    _, found = command("show", "--store", store, "--grep", "éCRIT")
    assert "3 of 5 rollouts match." in found, "the probe of the servers is none of them"
    assert found.count("environment_fault") == 1
    with viewing(store) as client:
        page = whole(client, client.get("/tasks").headers["location"])
    tasks = [(row[0], *row[2:4]) for row in rows(page)]
    assert tasks == [("bad", "2", "0%"), ("good", "2", "100%")]
    assert "mode=val" not in page

    def export(*flags):
        out = user.folder / "out.jsonl"
        assert command("export", "--store", store, "--out", out, *flags)[0] == 0
        return [json.loads(line) for line in out.read_bytes().splitlines()]

    chats = export("--format", "messages", "--min-reward", 1)
    texts = [[message["content"] for message in chat["messages"]] for chat in chats]
    assert texts == [["Hello.", "Écrit.", "Go on.", "Écrit."]] * 2
    assert len(export("--format", "tokens", "--min-reward", 1)) == 2
    assert len(export("--format", "tokens")) == 4, "all but the try that its environment failed"
