"""The agent that the controller runs. It knows nothing of rollfit."""

import os

import httpx
import openai

TASK = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a colour."}]


def words(count, role="user", word="word"):
    return {"role": role, "content": " ".join([word] * count)}


UNCUTTABLE = words(300, "system")
# What the agent adds to its messages before each turn.
FATES = {
    "outgrows": [[], *([words(60, word=word)] for word in ["cat", "dog", "sun", "sea", "sky"])],
    "overflow on turn 1": [[UNCUTTABLE]],
    "overflow on turn 2": [[], [UNCUTTABLE]],
    "dies on turn 2": [[], [UNCUTTABLE]],
    "gives up on turn 2": [[], [UNCUTTABLE]],
    "dies of its own": [[]],
    "narrows turn 2": [[], [words(3)], [words(4)]],
    "refused on turn 2": [[], [words(3)]],
    "narrows": [[]],
    "stuck": [[], *[[{"role": "assistant", "content": "Again."}, words(110)]] * 3],
}
# What else it asks for, by fate and turn.
ASKS = {
    ("narrows", 1): {"top_p": 0.5},
    ("narrows turn 2", 2): {"top_p": 0.5},
    ("refused on turn 2", 2): {"extra_headers": {"Authorization": "Bearer wrong"}},
}


class Agent:
    def run(self):
        fate, key = os.environ["FATE"], os.environ["AGL_KEY"]
        client = openai.OpenAI(base_url=os.environ["AGL_OPENAI_BASE_URL"], api_key=key)
        messages = list(TASK)
        for turn, added in enumerate(FATES[fate], 1):
            messages += added
            # agl-server replaces the model and the temperature.
            asked = {"model": "auto", "temperature": 0.1, "seed": 0, "max_tokens": 64}
            asked |= ASKS.get((fate, turn), {})
            reply = client.chat.completions.create(messages=messages, **asked)
            if fate != "stuck":
                messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        if fate.startswith("dies"):
            raise ValueError("the agent could not parse its last reply")
        if not fate.startswith("gives up"):
            event = {"event_type": "reward", "data": {"value": 0.25}}
            headers = {"Authorization": f"Bearer {key}"}
            httpx.post(os.environ["AGL_EVENT_URL"], json=event, headers=headers).raise_for_status()
