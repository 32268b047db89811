"""An agent whose task says what it does. It notes each play in a file of the working folder."""

import json
import os
import threading
import time
import urllib.request
from collections import Counter
from pathlib import Path

from rollfit.training import EnvironmentFault

print("The agent is loading.")

_lock = threading.Lock()
_plays = Counter()


def play(base_url, task):
    """`rewards` go to a task's plays in turn. "raise" and "fault" in place of one do that."""
    with _lock:
        turn = _plays[task["id"]]
        _plays[task["id"]] += 1
        with open("plays", "a") as plays:
            print(task["id"], file=plays)
    print("The agent is playing.")
    messages = [{"role": "user", "content": "Hello."}]
    for _ in range(task.get("turns", 1)):
        messages += [ask(base_url, messages, task), {"role": "user", "content": "Go on."}]
    while task.get("waits") and os.environ.get("HOLD"):
        time.sleep(0.05)

    rewards = task.get("rewards", [1])
    reward = rewards[turn % len(rewards)]
    if reward == "raise":
        raise ValueError("a bug of the agent's")
    if reward == "fault" or Path(f"broken-{task['id']}").exists():
        raise EnvironmentFault("no sandbox")
    return {"reward": reward, "turns": task.get("turns", 1)}


def ask(base_url, messages, task):
    body = {"model": "policy", "messages": messages, "temperature": 0, **task.get("body", {})}
    headers = {"content-type": "application/json"}
    request = urllib.request.Request(
        f"{base_url}/chat/completions", json.dumps(body).encode(), headers
    )
    with urllib.request.urlopen(request, timeout=60) as reply:
        (choice,) = json.load(reply)["choices"]
    return {"role": "assistant", "content": choice["message"]["content"]}
