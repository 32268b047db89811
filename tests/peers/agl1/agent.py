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
    "stuck": [[], *[[{"role": "assistant", "content": "Again."}, words(110)]] * 3],
}


class Agent:
    def run(self):
        fate, key = os.environ["FATE"], os.environ["AGL_KEY"]
        client = openai.OpenAI(base_url=os.environ["AGL_OPENAI_BASE_URL"], api_key=key)
        messages = list(TASK)
        for added in FATES[fate]:
            messages += added
            reply = client.chat.completions.create(model="auto", messages=messages, max_tokens=64)
            if fate != "stuck":
                messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        if fate.startswith("dies"):
            raise ValueError("the agent could not parse its last reply")
        if not fate.startswith("gives up"):
            event = {"event_type": "reward", "data": {"value": 0.25}}
            headers = {"Authorization": f"Bearer {key}"}
            httpx.post(os.environ["AGL_EVENT_URL"], json=event, headers=headers).raise_for_status()
