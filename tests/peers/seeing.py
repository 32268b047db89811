"""An agent that is sent screenshots, for the trainers' suites. Its window is 160 tokens."""

import itertools
from collections import defaultdict

from openai import OpenAI

from tests.support.tiny_vision import picture, rotated_jpeg, user

# The trainer and the server must both resize with these. They shrink the last awkward image.
PIXELS = {"min_pixels": 4 * 32 * 32, "max_pixels": 12 * 32 * 32}
AWKWARD = [rotated_jpeg(1), picture(2, mode="RGBA"), picture(3, 192, 128)]
FATES = ["stays within the window", "goes past the window", "replaces an image", "also reads text"]

_played = defaultdict(itertools.count)


def play(base_url, task):
    """A task's rollouts meet each fate in turn, and no two have the same reward."""
    seat = next(_played[task["name"]]) % len(FATES)
    fate, messages = FATES[seat], list(task["prompt"])
    with OpenAI(base_url=base_url, api_key="unused", timeout=300) as model:

        def ask(history):
            reply = model.chat.completions.create(model="any", messages=history, max_tokens=2)
            history.append({"role": "assistant", "content": reply.choices[0].message.content or ""})

        def show(file, text="Now?"):
            messages.append(user(text, file))
            ask(messages)

        ask(messages)
        if fate == "stays within the window":
            for file in AWKWARD:
                show(file)
        elif fate == "goes past the window":
            for seed in range(10, 15):
                show(picture(seed), "And now? " * 4)
        elif fate == "replaces an image":
            show(picture(20))
            messages[-2] = user("Now?", picture(21))  # which has the same ids
            show(picture(22))
        else:
            ask([{"role": "system", "content": "You help."}, {"role": "user", "content": "Help."}])
    return float(seat)
