"""A user's `play`. A task lists a fate and a reward for each seat in its group.

Each rollout writes down the ids that it was sent, so the test needs nothing from the gateway.
"""

import itertools
import json
import os
from pathlib import Path

import openai

from tests.peers.verl.faults import FATAL_LIMIT

WITH_IDS = {"return_token_ids": True}
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}


def words(count, role="user"):
    return {"role": role, "content": " ".join(["word"] * count)}


UNCUTTABLE = words(300, "system")


def one_turn(ask, messages):
    ask(messages)


def three_turns(ask, messages):
    for _ in range(3):
        ask(messages)
        messages.append(words(4))


def with_tools(ask, messages):
    ask(messages, tools=[TOOL])


def truncated(ask, messages):
    for count in (65, 75, 0):
        ask(messages)
        messages.append(words(count))


def sub_agents(ask, messages):
    ask(messages)
    for count in (2, 3, 4):
        ask([words(count, "system"), words(count)])


def interleaved(ask, messages):
    ask(messages)
    ask([words(2, "system"), words(2)])
    ask([*messages, words(4)])


def masked_last_row(ask, messages):
    ask(messages)
    ask([words(2, "system"), words(300)])  # a task that is cut


def overflow_on_turn_1(ask, messages):
    ask([UNCUTTABLE, *messages])


def overflow_on_turn_2(ask, messages):
    ask(messages)
    ask([*messages, UNCUTTABLE])


def crash_at_once(ask, messages):
    raise KeyError("the agent has a bug")


def crash_after_a_turn(ask, messages):
    ask(messages)
    raise ValueError("the agent could not parse the reply")


def server_fault(ask, messages):
    ask(messages)
    ask([*messages, words(4)], max_tokens=FATAL_LIMIT)


def take_a_seat(task):
    folder = Path(os.environ["TEST_VERL_FOLDER"], "plays")
    for seat in itertools.count():
        try:
            return seat, (folder / f"{task['name']}-{seat}.jsonl").open("x")
        except FileExistsError:
            continue


def play(base_url, task):
    client = openai.OpenAI(base_url=base_url, api_key="unused", max_retries=0)
    seat, log = take_a_seat(task)

    def ask(messages, **more):
        # Neither the model nor the temperature is the trainer's.
        asked = {"model": "any", "temperature": 0, "max_tokens": 5} | more
        reply = client.chat.completions.create(messages=messages, extra_body=WITH_IDS, **asked)
        (choice,) = reply.choices
        print(json.dumps([reply.prompt_token_ids, choice.token_ids]), file=log)
        messages.append({"role": "assistant", "content": choice.message.content or ""})

    seat %= len(task["fates"])  # a validation task is played again and again
    with client, log:
        globals()[task["fates"][seat]](ask, task["prompt"])
    return task["rewards"][seat]


def compute_score(data_source, solution_str, ground_truth, **_):
    """A recipe's reward function, for the seats whose reward is None."""
    letters = len(solution_str) + ord(ground_truth[0])
    return {"score": letters % 17 / 4, "acc": letters % 5 / 4, "pred": solution_str[-3:]}
