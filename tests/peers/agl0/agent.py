"""A group is three healthy rollouts with reward 1, then one that meets its task's fate with -1."""

import collections
import contextlib

import agentlightning as agl
import openai

GROUP = 4
TASK = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a colour."}]


def words(count, role="user"):
    return {"role": role, "content": " ".join(["word"] * count)}


UNCUTTABLE = words(300, "system")
# What the agent adds to its messages before each turn.
FATES = {
    "one turn": [[]],
    "three turns": [[], [words(4)], [words(5)]],
    "same call twice": [[], None],
    "overflow on turn 1": [[UNCUTTABLE]],
    "validation overflows": [[UNCUTTABLE]],
    "overflow on turn 2": [[], [UNCUTTABLE]],
    "five overflows": [[], *[[UNCUTTABLE]] * 5],
    "dies on turn 1": [[UNCUTTABLE]],
    "dies on turn 2": [[], [UNCUTTABLE]],
    "truncated": [[], [words(90)], [words(40)]],
    "truncated to a wide prompt": [[], [words(40)], [words(100, "system"), words(4)]],
    "cut again and again": [[], *([words(80 + turn)] for turn in range(5))],
    "task cut": [[]],
    "greedy": [[]],
    "dies of its own": [[]],
    "raw 400": [[words(6347)]],
    "raw 5xx": [[], []],
    "dies of a 5xx": [[], []],
}


def play(client, llm, fate, elsewhere):
    """`elsewhere` holds the clients for a last turn that does not go to the working rollfit."""
    messages = [TASK[0], words(300)] if fate == "task cut" else list(TASK)
    reply_tokens = 1 if fate == "one turn" else 3  # most calls are the healthy ones
    asked = {"model": llm.model, "max_tokens": reply_tokens, "seed": 0, **llm.sampling_parameters}
    if fate == "greedy":
        asked["temperature"] = 0
    for turn, added in enumerate(FATES[fate], 1):
        messages = messages[:-1] if added is None else messages + added
        if turn == len(FATES[fate]):
            client = elsewhere.get(fate, client)
        with contextlib.suppress(openai.BadRequestError, openai.InternalServerError):
            reply = client.chat.completions.create(messages=messages, **asked)
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
    if fate.startswith("dies"):
        raise ValueError("the agent could not parse its last reply")


def make_agent(client_lines, broken_url, log):
    """Runs in one runner, so a task's rollouts come in order. `log` gets each one's id and fate."""
    seen = collections.Counter()

    @agl.rollout
    def agent(task, llm, rollout):
        seen[task["data_id"]] += 1
        healthy = seen[task["data_id"]] <= task["healthy"]
        fate = "one turn" if healthy else task["fate"]
        with log.open("a") as file:
            print(rollout.rollout_id, task["fate"], healthy, sep="\t", file=file)
        direct = openai.OpenAI(base_url=llm.endpoint, api_key="unused", max_retries=0)
        scope = {"openai": openai, "llm": llm, "rollout": rollout, "client": direct}
        exec(client_lines, scope)
        broken = direct.with_options(base_url=broken_url + direct.base_url.path)
        elsewhere = {"raw 400": direct, "raw 5xx": broken, "dies of a 5xx": broken}
        play(scope["client"], llm, fate, elsewhere)
        return 1.0 if healthy else -1.0

    return agent
