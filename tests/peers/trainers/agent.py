"""An agent with a few fates, under the gateway's prompt cap of 128 tokens."""

from openai import OpenAI

from tests.support.servers import MODEL

FILLER = " apple" * 70
FATES = {
    # fate: (system prompt, the user's turns, reward)
    "one turn": ("Be brief.", ["Name a fruit."], 1.0),
    "two turns": ("Be brief.", ["Name a colour.", "Name another."], 1.0),
    "truncated": ("Be brief.", ["Count the apples.", FILLER, FILLER], 1.0),
    "overflow": (FILLER * 4, ["Name a fruit."], 0.0),
}


def play(base_url, fate):
    system, questions, reward = FATES[fate]
    messages = [{"role": "system", "content": system}]
    with OpenAI(base_url=base_url, api_key="unused") as model:
        for question in questions:
            messages.append({"role": "user", "content": question})
            reply = model.chat.completions.create(model=MODEL, messages=messages, seed=0)
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
    return reward
