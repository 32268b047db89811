"""Tasks that share one prompt, and an agent whose rollouts meet the fates that their task lists."""

import itertools
from collections import defaultdict

from datasets import Dataset
from openai import OpenAI

FILLER = " apple" * 70  # two are too long for the window
REWARDS = {"answers": 1.0, "is cut": 0.75, "restarts": 0.5, "delegates": 0.25, "overflows": -0.5}
REWARDS["rewrites"] = 0.0
FAILURE_REWARD = -1.0
TRAINING = [
    ["answers", "is cut", "overflows", "raises"],
    ["restarts", "delegates", "answers", "answers"],
] * 2
EVALUATION = [["answers"], ["overflows"], ["raises"], ["is cut"]]

_played = defaultdict(itertools.count)


def dataset(fates):
    prompt = [{"role": "user", "content": "Play."}]
    return Dataset.from_list([{"prompt": prompt, "fates": each} for each in fates])


def play(base_url, task):
    fates = tuple(task["fates"])
    fate = fates[next(_played[fates]) % len(fates)]
    messages = [{"role": "system", "content": "Be brief."}, *task["prompt"]]
    with OpenAI(base_url=base_url, api_key="unused", timeout=300) as model:

        def ask(history, **limit):
            reply = model.chat.completions.create(
                model="any", messages=history, temperature=0, **limit
            )
            history.append({"role": "assistant", "content": reply.choices[0].message.content or ""})

        def say(text):
            messages.append({"role": "user", "content": text})
            ask(messages, max_tokens=2)

        if fate == "overflows":
            messages[0]["content"] = FILLER * 4
        ask(messages, max_tokens=5)
        if fate == "is cut":
            say(FILLER)
            say(FILLER)
        elif fate == "restarts":
            del messages[1:]
            say("Start again.")
        elif fate == "rewrites":
            for count in range(4):
                ask([messages[0], {"role": "user", "content": f"{count} are done."}], max_tokens=5)
        elif fate == "delegates":
            ask([{"role": "system", "content": "You help."}, {"role": "user", "content": "Help."}])
            say("It helped.")
        elif fate == "raises":
            raise RuntimeError("The agent has a bug.")
    return REWARDS[fate]
