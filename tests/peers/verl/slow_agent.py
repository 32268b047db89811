"""A user's `play` for the asynchronous modes. Each task says in which step its rollouts end."""

import json
import os
import time
from pathlib import Path

import openai

from tests.peers.verl.agent import WITH_IDS, take_a_seat, words
from tests.peers.verl.faults import FATAL_LIMIT
from tests.peers.verl.versions import SHARE, newest_version

SEATS = 2
ROWS = 2 * SEATS  # of a step
TURN = 4  # tokens


def play(base_url, task):
    if task["fate"] == "exit":
        os._exit(1)
    client = openai.OpenAI(base_url=base_url, api_key="unused", max_retries=0)
    seat, log = take_a_seat(task)
    messages = task["prompt"]
    folder = Path(os.environ["TEST_VERL_FOLDER"])
    (folder / "streamed").mkdir(exist_ok=True)

    def ask(max_tokens=TURN, **more):
        prompt, reply, text = None, [], ""
        asked = {"model": "any", "messages": messages, "max_tokens": max_tokens, "stream": True}
        for chunk in client.chat.completions.create(**asked, extra_body=WITH_IDS | more):
            prompt = prompt or chunk.prompt_token_ids
            reply += getattr(chunk.choices[0], "token_ids", None) or []
            text += chunk.choices[0].delta.content or ""
            (folder / "streamed" / f"{task['name']}-{seat}-{len(reply)}").touch()
        print(json.dumps([prompt, reply]), file=log, flush=True)
        messages.extend([{"role": "assistant", "content": text}, words(4)])

    with client, log:
        if task["fate"] == "linger":
            ask(3 * SHARE, vllm_xargs={"lingers_in": str(folder)})
        else:
            ask()
        if task["fate"] == "server_fault":
            ask(FATAL_LIMIT)
        if task["fate"] == "crash":
            raise KeyError("the agent has a bug")
        if task["fate"] == "before_checkpoint":
            _wait_until(lambda: newest_version(folder) >= 2 or _rows_trained(folder) == 2 * ROWS)
        else:
            _wait_until(lambda: _may_end(folder, task))
            ask()
    return seat % SEATS


def _wait_until(condition):
    while not condition():
        time.sleep(0.1)


def _rows_trained(folder):
    return (folder / "rows.jsonl").read_text().count("\n")


def _may_end(folder, task):
    """The first steps wait for the turns that the tests expect of their weights."""
    version = newest_version(folder)
    tokens = {task["after"]: TURN} if task["after"] else {}
    if version < 2:
        tokens |= {"long": SHARE * (version + 1), "old": TURN}
    awaited = (f"{name}-{seat}-{count}" for name, count in tokens.items() for seat in range(SEATS))
    is_due = version + 1 >= task["ends_in"]
    return is_due and all((folder / "streamed" / name).exists() for name in awaited)
