"""A small run against real vLLM, over two gateways, with some of everything that a store holds.

A scripted agent reads a delivery log a page at a time, and is rewarded if its answer names the
city that the log gives. No weights change: this is no training run. Standard library only.
"""

import contextlib
import random
import types
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

from tests.support.servers import MODEL, fetch, rollfit

RUN = "parcels"
STEPS = 4
PROMPT_CAP = 256
MARKUP = '"><img src=x onerror=alert(1)><b id=injected>{{7*7}}'
STEERING = f"{MARKUP}\u202e\x1b[2J"  # which a gateway refuses in an id
_CITIES = ["Lisbon", "Oslo", "Vienna", "Dublin", "Prague", "Madrid", "Berlin", "Athens"]
_SYSTEM = {"role": "system", "content": "You track parcels. Answer in one short sentence."}


def user(text):
    return {"role": "user", "content": text}


def chat(base, messages, **fields):
    body = {"model": MODEL, "messages": messages, "max_tokens": 20, **fields}
    reply = fetch(f"{base}/chat/completions", body, timeout=600)
    return {"role": "assistant", "content": reply["choices"][0]["message"]["content"]}


def begin(url, rollout_id, **fields):
    """Opens a rollout, and gives its URL, to which /v1 is added."""
    fetch(f"{url}/rollfit/rollouts", {"rollout_id": rollout_id, "run": RUN, **fields})
    return f"{url}/rollouts/{quote(rollout_id, safe='')}"


def finish(url, rollout_id, **fields):
    fetch(f"{url}/rollfit/rollouts/{quote(rollout_id, safe='')}/finish", fields)


def _page(chance, lines):
    parcels = chance.sample(range(10, 40), lines)
    return "\n".join(f"Parcel {each} reached {chance.choice(_CITIES)}." for each in parcels)


def track(url, step, task, member, mode="train"):
    """The second member of a group gets a page that is too long, and the third a judge."""
    name = f"{mode}-{step}-{task}-{member}"
    chance = random.Random(f"{step} {task}")
    city = chance.choice(_CITIES)
    base = begin(url, name, step=step, group_id=f"parcel-{task}", mode=mode, metadata={"in": city})
    history = [_SYSTEM, user(f"Find parcel {task} in the delivery log.")]
    pages = [_page(chance, 30 if member == 1 else 3), f"Parcel {task} reached {city}."]
    seed = 100 * step + 10 * task + member
    for number, page in enumerate(pages, 1):
        history.append(chat(f"{base}/v1", history, seed=seed))
        history.append(user(f"Log, page {number}:\n{page}\nWhere is parcel {task}?"))
    answer = chat(f"{base}/v1", history, seed=seed)["content"]
    if member == 2:
        chat(f"{base}/judge/v1", [user(f"Is this polite? {answer}")], seed=seed, max_tokens=8)
    scores = {"found": float(city in answer), "words": len(answer.split())}
    finish(url, name, reward=scores["found"] - scores["words"] / 30, scores=scores)


def _oddities(url):
    """All in the last step, in groups of their own."""
    last = {"step": STEPS, "group_id": "odd"}
    base = begin(url, "refused", **last)
    chat(f"{base}/v1", [{"role": "system", "content": "Be brief. " * 200}, user("Hi.")])
    finish(url, "refused", reward=-1)

    base = begin(url, "long-task", **last)
    chat(f"{base}/v1", [_SYSTEM, user("Find the parcel. " * 100)], seed=1)
    finish(url, "long-task", reward=0.1 + 0.2)

    base = begin(url, MARKUP, step=STEPS, group_id=MARKUP, metadata={MARKUP: STEERING})
    chat(f"{base}/v1", [user(f"Say this: {STEERING}")], seed=1, n=2)
    chat(f"{base}/v1", [{"role": "system", "content": "Write a title."}, user("Hi.")], seed=1)
    finish(url, MARKUP, reward=0, scores={MARKUP: 1})

    for attempt in "12":
        headers = {"X-Attempt-Id": attempt}
        body = {"model": MODEL, "messages": [user("Hi.")], "max_tokens": 4}
        fetch(f"{url}/rollouts/twice/v1/chat/completions", body, headers=headers, timeout=600)
        finish(url, "twice", attempt_id=attempt, reward=int(attempt), run=RUN, **last)


def _leftovers(url):
    base = begin(url, "replayed", step=STEPS + 1)
    chat(f"{base}/v1", [user("Before the restart.")], max_tokens=4)
    finish(url, "replayed", reward=5)
    fetch(f"{url}/rollfit/discard", {"run": RUN, "from_step": STEPS + 1})
    chat(f"{begin(url, 'running', step=STEPS + 1)}/v1", [user("Still going.")], max_tokens=4)
    chat(f"{url}/v1", [user("I name no rollout.")], max_tokens=4)
    finish(url, "other-run", reward=1, run="another", step=1)


@contextlib.contextmanager
def played(vllm_url, folder):
    """The gateways are still running."""
    stores = [folder / "a.db", folder / "b.db"]
    flags = ["--max-prompt-tokens", PROMPT_CAP, "--store-text"]
    with contextlib.ExitStack() as stack:
        urls = [stack.enter_context(rollfit(vllm_url, store, *flags)).url for store in stores]
        _leftovers(urls[0])
        plays = [
            (urls[member % 2], step, task, member)
            for step in range(1, STEPS + 1)
            for task in (7, 8)
            for member in range(3)
        ]
        plays += [(urls[0], step, 9, 0, "val") for step in (2, STEPS)]
        with ThreadPoolExecutor(len(plays) + 1) as pool:
            jobs = [pool.submit(track, *play) for play in plays]
            for job in [*jobs, pool.submit(_oddities, urls[1])]:
                job.result()
        yield types.SimpleNamespace(urls=urls, stores=stores)
