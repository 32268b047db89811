"""Conversations to fit, and a counter in which a word is a token."""

import json

from rollfit.fitting import fit as rules
from rollfit.fitting.budget import Budget, default_min_reply

IMAGE_WORDS = 9


def w(count, word="word"):
    """`count` tokens, for the word counter and for SmolLM2 alike."""
    return " ".join([word] * count)


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text=None, *call_ids, arguments="{}"):
    function = {"name": "read", "arguments": arguments}
    calls = [{"id": name, "type": "function", "function": function} for name in call_ids]
    return {"role": "assistant", "content": text} | ({"tool_calls": calls} if calls else {})


def tool(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def tool_loop(turns, size=30):
    return [system("Be brief."), user("Find the bug."), *called(turns, size)]


def demonstrated(task="Sort the parcels.", shots=1, size=6):
    """A first call that shows examples before it sets the task."""
    messages = [system("Be brief.")]
    for shot in range(shots):
        messages += [user(f"Example {shot} {w(size)}"), assistant(f"Answer {shot}")]
    return [*messages, user(task)]


def observed(turns, size=30, start=0):
    """Exchanges whose observations are user messages."""
    messages = []
    for turn in range(start, start + turns):
        messages += [assistant(f"Step {turn}"), user(f"Seen {turn} {w(size)}")]
    return messages


def called(turns, size=30, start=0):
    """Exchanges whose observations are tool results."""
    messages = []
    for turn in range(start, start + turns):
        messages += [assistant(f"Step {turn}", f"c{turn}"), tool(f"c{turn}", w(size))]
    return messages


def requests(messages, start):
    """What an agent sends on each turn of this conversation, if its first call ends at `start`."""
    ends = [at for at in range(start, len(messages)) if messages[at]["role"] == "assistant"]
    return [messages[:end] for end in [*ends, len(messages)]]


def measure(text):
    return len(text.split())


def render(body):
    if "prompt" in body:
        return body["prompt"].split()
    words = json.dumps(body["tools"]).split() if body.get("tools") else []
    for message in body["messages"]:
        content = message.get("content") or ""
        if isinstance(content, list):
            content = " ".join(part.get("text", w(IMAGE_WORDS, "<image>")) for part in content)
        words += [f"<{message['role']}>", *content.split()]
        for call in message.get("tool_calls", ()):
            words += ["<call>", *call["function"]["arguments"].split()]
        words.append("<end>")
    return [*words, "<assistant>"]


def count(body):
    return len(render(body))


def fit(
    body,
    window=256,
    truncate="all",
    *,
    counter=count,
    measure=measure,
    server_keeps=None,
    task=None,
    **limits,
):
    if isinstance(body, list):
        body = {"messages": body}
    limits.setdefault("min_reply", default_min_reply(window))
    budget = Budget(window, **limits)
    form = "completions" if "prompt" in body else "chat"
    known = {"server_keeps": server_keeps, "task": task, "measure_image": lambda _: IMAGE_WORDS}
    fitting = rules.fit(body, form, budget, truncate, measure, **known)
    return rules.run(fitting, counter)
