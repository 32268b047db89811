"""A seeded, scripted coding agent for a rollfit in front of the stand-in for vLLM.

Its rollouts meet every outcome, several drop reasons and reply limits. Standard library only.
"""

import contextlib
import json
import random
import urllib.error
from urllib.parse import quote

from tests.support.servers import MODEL, fake_vllm, fetch, rollfit

_WORDS = ["the", "file", "test", "line", "value", "error", "return", "import", "class", "path"]
_RESULT_WORDS = {"read_file": 260, "run_tests": 130, "search": 60}
_TOOLS = [{"type": "function", "function": {"name": name}} for name in _RESULT_WORDS]
_FAULTS = [
    {"status": 500, "body": {"error": {"message": "The engine failed."}}},
    {"status": 400, "body": {"error": {"message": "Conversation roles must alternate."}}},
    {"finish_reason": "abort"},
]


@contextlib.contextmanager
def gateway(store):
    caps = ["--max-prompt-tokens", 2048, "--max-response-tokens", 192]
    with (
        fake_vllm("--max-model-len", 2560) as upstream,
        rollfit(upstream.url, store, *caps) as server,
    ):
        yield server


def _quoted_id(number):
    return quote(f"task-{number // 4}/{number % 4}", safe="")


def finish(url, number):
    """With a made-up reward, and two groups of four to a step."""
    reward = round(random.Random(number).random(), 2)
    body = {"reward": reward, "group_id": f"task-{number // 4}", "step": number // 8}
    fetch(f"{url}/rollfit/rollouts/{_quoted_id(number)}/finish", body)


def rollout(url, number):
    chance = random.Random(number)

    def text(about):
        return " ".join(chance.choices(_WORDS, k=round(about * chance.uniform(0.3, 1.7))))

    messages = [
        {"role": "system", "content": text(70) if number % 16 != 5 else "rule " * 2300},
        {"role": "user", "content": text(150) if number % 16 != 3 else "task " * 2200},
    ]
    base = f"{url}/rollouts/{_quoted_id(number)}/v1"
    turns = chance.randint(6, 20) if number % 16 != 3 else 3
    for turn in range(turns):
        script = {"tokens": min(300, round(chance.lognormvariate(3.9, 0.8)) + 2)}
        if number % 6 == 1 and turn == turns - 1:
            script = _FAULTS[number // 6 % 4 % 3]
        body = {"model": MODEL, "messages": messages, "tools": _TOOLS, "fake": script}
        body |= {"max_tokens": 128 if number % 4 else 256, "stream": turn == 1}
        try:
            reply = fetch(f"{base}/chat/completions", body)
        except urllib.error.HTTPError:
            return
        if "chatcmpl-drop-" in str(reply):
            return
        tool = chance.choice(list(_RESULT_WORDS))
        function = {"name": tool, "arguments": json.dumps({"path": f"src/{turn}.py"})}
        call = {"id": f"call-{turn}", "type": "function", "function": function}
        messages += [
            {"role": "assistant", "content": text(35), "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": text(_RESULT_WORDS[tool])},
        ]
