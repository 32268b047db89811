"""A trainer's program, written against commit bded0ef. If it fails, change rollfit and not this.

    program.py FIRST_STEP UPSTREAM GATEWAY GATEWAY

It uses every documented method, argument and option. The gateways have the admin key `admin-key`,
and caps of 64 prompt tokens and 16 reply tokens. Upstream is the fake, whose replies are scripted.
"""

import asyncio
import contextlib
import itertools
import json
import os
import pickle
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import numpy as np
from openai import OpenAI

from rollfit.training import (
    AsyncClient,
    Batch,
    BatchOptions,
    Call,
    Client,
    ConflictError,
    GatewayError,
    RollfitError,
    Rollout,
    UntrainableError,
    build_batch,
)
from rollfit.training.trl import recorded_reward, rollout_rows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "admin-key"
P, R = 64, 48
TOO_LONG = "word " * 300
FIRST_STEP, UPSTREAM, *URLS = sys.argv[1:]
steps = itertools.count(int(FIRST_STEP))


def options(**more):
    return BatchOptions(max_prompt_tokens=P, max_response_tokens=R, **more)


def play(base_url, *questions, system="Be brief.", headers=None, n=1, **fake):
    """One conversation. Returns its replies."""
    messages = [{"role": "system", "content": system}]
    replies = []
    with OpenAI(base_url=base_url, api_key="unused", max_retries=0) as model:
        for question in questions or ["Hello."]:
            messages.append({"role": "user", "content": question})
            reply = model.chat.completions.create(
                model=MODEL,
                messages=messages,
                n=n,
                extra_headers=headers,
                extra_body={"fake": fake},
            )
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
            replies.append(reply)
    return replies


def episode(client, step, reward, *questions, **how):
    name = uuid4().hex
    replies = play(client.base_url(name), *questions, **how)
    assert client.finish(name, reward, group_id="task", step=step) == len(replies)
    return name, replies


@contextlib.contextmanager
def raises(kind, words=""):
    caught = []
    try:
        yield caught
    except kind as error:
        assert isinstance(error, RollfitError)
        assert words in str(error), error
        caught.append(error)
    assert caught, f"no {kind.__name__}"


def same(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5)


def rewards(batch):
    return batch["token_level_scores"].sum(axis=1)


def advantages(batch):
    return batch["advantages"].sum(axis=1) / batch["response_mask"].sum(axis=1).clip(min=1)


def loss_tokens(batch):
    return batch["response_mask"].sum(axis=1).tolist()


def one_step(client):
    step = next(steps)
    first, (opening, closing) = episode(client, step, 1.0, "Hello.", "Go on.")
    second, _ = episode(client, step, 0.0)
    overflow, _ = episode(client, step, None, system=TOO_LONG)
    died, _ = episode(client, step, None)
    episode(client, step, 9.0, headers={"X-Rollout-Mode": "val"})

    rollouts = client.rollouts(step=step, expected=4)
    assert len(rollouts) == 5
    assert all(isinstance(rollout, Rollout) for rollout in rollouts)
    assert [rollout.rollout_id for rollout in rollouts[:4]] == [first, second, overflow, died]
    assert (rollouts[0].reward, rollouts[0].group_id, rollouts[0].step) == (1.0, "task", step)
    assert rollouts[0].calls == client.calls(rollout_id=first)
    call, (refused,) = rollouts[0].calls[0], client.calls(overflow)
    assert isinstance(call, Call)
    assert (call.response_id, call.model, call.mode) == (opening.id, MODEL, "train")
    assert call.prompt_token_ids == opening.prompt_token_ids
    assert call.choices[0].token_ids == opening.choices[0].token_ids
    assert (refused.outcome, refused.drop_reason) == ("dropped", "prompt_too_long")
    assert refused.is_drop and refused.placeholder

    chosen = options(pad_token_id=7, overflow_reward=-1.0)
    batch = client.batch(step=step, options=chosen, expected=4)
    assert isinstance(batch, Batch) and len(batch) == 3
    prompt = opening.prompt_token_ids
    whole = closing.prompt_token_ids + closing.choices[0].token_ids
    response = whole[len(prompt) :]
    left, right = P - len(prompt), R - len(response)
    mask = [1] * 4 + [0] * (len(response) - 8) + [1] * 4
    assert batch["prompts"][0].tolist() == [7] * left + prompt
    assert batch["responses"][0].tolist() == response + [7] * right
    assert batch["input_ids"][0].tolist() == [7] * left + whole + [7] * right
    assert batch["attention_mask"][0].tolist() == [0] * left + [1] * len(whole) + [0] * right
    assert batch["position_ids"][0, left : left + len(whole)].tolist() == list(range(len(whole)))
    assert batch["response_mask"][0].tolist() == mask + [0] * right
    logprobs = [e.logprob for r in (opening, closing) for e in r.choices[0].logprobs.content]
    same(batch["rollout_log_probs"][0][batch["response_mask"][0] == 1], logprobs)
    assert batch["token_level_scores"][0, len(response) - 1] == 1
    same(rewards(batch), [1, 0, -1])
    same(advantages(batch), [1, 0, 0])
    assert batch["is_drop_mask"].tolist() == [False, False, True]
    assert batch["uid"].tolist() == [f"task@{step}"] * 3
    assert batch["group_id"].tolist() == ["task"] * 3
    assert batch["rollout_id"].tolist() == [first, second, overflow]
    assert batch["attempt_id"].tolist() == [""] * 3
    assert batch["drop_reason"].tolist() == ["", "", "prompt_too_long"]
    metrics = {"rollouts": 4, "drop_rate": 0.5, "dropped/prompt_too_long": 1, "loss_tokens": 12}
    metrics |= {"dropped/no_reward": 1, "overflow_rewards": 1, "calls": 5, "reward/min": -1}
    assert {name: batch.metrics[f"rollfit/{name}"] for name in metrics} == metrics

    rebuilt = build_batch(rollouts=client.rollouts(), options=chosen, step=step)
    np.testing.assert_equal(rebuilt.arrays, batch.arrays)
    same(advantages(build_batch(rollouts, options())), [0.5**0.5, -(0.5**0.5)])
    same(advantages(build_batch(rollouts, options(normalize_std=False))), [0.5, -0.5])

    dealt = build_batch(rollouts, options(overflow_reward=-1.0, ranks=2, micro_batch_size=2))
    assert dealt["drop_reason"].tolist() == ["", "prompt_too_long", "", "padding"]
    assert loss_tokens(dealt) == [8, 0, 4, 0]

    with raises(UntrainableError, "raise --max-prompt-tokens") as caught:
        client.batch(step, options(max_drop_rate=0.25))
    error = pickle.loads(pickle.dumps(caught[0]))
    assert (error.counts, error.total) == ({"prompt_too_long": 1, "no_reward": 1}, 4)
    with raises(GatewayError, "6 rollouts expected"):
        client.batch(step, chosen, expected=6)

    rows = rollout_rows(rollouts=rollouts, rollout_ids=[died, first, overflow], options=chosen)
    assert rows["prompt_ids"] == [[7], prompt, [7]]
    assert rows["completion_ids"] == [[7], response, [7]]
    assert rows["env_mask"] == [[0], mask, [0]]
    assert [logprob for logprob in rows["logprobs"][1] if logprob] == logprobs
    assert rows["rollout_id"] == [died, first, overflow]
    assert rows["drop_reason"] == ["no_reward", None, "prompt_too_long"]
    logged = {}
    as_trl_passes_them = rows | {"rollfit_metrics": [rows["rollfit_metrics"]] * 3}
    assert recorded_reward(**as_trl_passes_them, log_metric=logged.__setitem__) == [None, 1, -1]
    assert logged["rollfit/drop_rate"] == 0.5


def cuts(client):
    step = next(steps)
    episode(client, step, 1.0)
    episode(client, step, 1.0, tokens=14)  # near the cap of 16
    episode(client, step, 1.0, tokens=99)
    episode(client, step, 1.0, TOO_LONG)

    default = client.batch(step, options())
    assert loss_tokens(default) == [4, 14, 16, 0]
    assert default["drop_reason"].tolist() == ["", "", "", "task_cut"]
    spelt_out = options(cut_tasks="mask", cut_replies="keep")
    assert loss_tokens(client.batch(step, spelt_out)) == [4, 14, 16, 0]
    assert loss_tokens(client.batch(step, options(cut_tasks="keep"))) == [4, 14, 16, 4]
    masked = client.batch(step, options(cut_replies="mask"))
    assert loss_tokens(masked) == [4, 14, 0, 0]
    assert masked["drop_reason"][2] == "reply_cut"
    same(rewards(client.batch(step, options(cut_replies="penalize"))), [1, 0.625, 0, 1])
    tuned = options(cut_replies="penalize", penalty_tokens=8, penalty_factor=2.0)
    same(rewards(client.batch(step, tuned)), [1, -0.5, -1, 1])
    without = client.batch(step, options(logprobs=False))
    assert "rollout_log_probs" not in without.arrays
    assert loss_tokens(without) == [4, 14, 16, 0]


def attempts_and_cursors(client):
    step, name = next(steps), f"a/b {uuid4().hex}"
    _, cursor = client.read()
    assert client.base_url(name).startswith(f"{client.gateway(rollout_id=name)}/rollouts/a%2Fb%20")
    play(client.base_url(name, "1"))
    play(client.base_url(rollout_id=name, attempt_id="2"), n=2)
    for _ in range(2):
        assert client.finish(rollout_id=name, reward=0.5, step=step, attempt_id="2") == 1
    with raises(ConflictError):
        client.finish(name, 0.0, step=step, attempt_id="2")
    assert [call.attempt_id for call in client.calls(name)] == ["1", "2"]
    assert client.batch(step, options())["attempt_id"].tolist() == ["2", "2"]

    assert client.read(cursor, step=step + 1)[0] == []
    found, cursor = client.read(after=json.loads(json.dumps(cursor)), step=step)
    assert [(rollout.rollout_id, rollout.attempt_id) for rollout in found] == [(name, "2")]
    assert client.read(cursor)[0] == []


def weight_update(client):
    name = uuid4().hex
    with ThreadPoolExecutor(1) as pool:
        assert client.pause(timeout=30) is True
        try:
            held = pool.submit(play, client.base_url(name))
            time.sleep(0.3)
            assert [status["paused"] for status in client.status().values()] == [True, True]
            assert not held.done()
            client.set_upstreams([UPSTREAM])
        finally:
            client.resume(weight_version=7)
        held.result()
    client.resume("best")
    client.resume()
    play(client.base_url(name))
    assert [call.weight_version for call in client.calls(name)] == [7, "best"]
    assert list(client.status()) == URLS
    assert client.status()[URLS[0]]["upstreams"][0]["url"] == UPSTREAM


def keys_and_failures(client):
    names = [str(number) for number in range(40)]
    placed = [client.gateway(name) for name in names]
    assert set(placed) == set(URLS)
    with pickle.loads(pickle.dumps(client)) as copy, Client(URLS[::-1]) as keyless:
        assert [keyless.gateway(name) for name in names] == placed
        assert (list(copy.urls), copy.admin_key) == (URLS, KEY)
        assert list(copy.status()) == URLS
        with raises(GatewayError, "ROLLFIT_ADMIN_KEY"):
            keyless.status()

    os.environ["ROLLFIT_ADMIN_KEY"] = KEY
    single = Client(URLS[0])
    del os.environ["ROLLFIT_ADMIN_KEY"]
    assert list(single.status()) == URLS[:1]
    single.close()
    with raises(GatewayError, "closed"):
        single.status()

    with socket.create_server(("127.0.0.1", 0)) as silent:
        lost = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with (
            Client(lost, timeout=0.1, retry_seconds=0.2) as impatient,
            raises(GatewayError, "did not answer within 0.2 s"),
        ):
            impatient.rollouts()
    with raises(UntrainableError, "No training rollout"):
        client.batch(next(steps), options())
    with raises(RollfitError, "max_drop_rate"):
        options(max_drop_rate=2)


async def with_asyncio():
    step, names = next(steps), [uuid4().hex for _ in range(2)]
    async with AsyncClient(urls=URLS, admin_key=KEY, timeout=60, retry_seconds=5) as client:
        _, cursor = await client.read()
        await client.set_upstreams(UPSTREAM)
        assert await client.pause(timeout=30) is True
        await client.resume(weight_version=8)
        for name, reward in zip(names, [1.0, 0.0], strict=True):
            base_url = client.base_url(name, attempt_id="1")
            assert base_url.startswith(client.gateway(name))
            await asyncio.to_thread(play, base_url)
            calls = await client.finish(name, reward, group_id="g", step=step, attempt_id="1")
            assert calls == 1
        rollouts = await client.rollouts(step, expected=2)
        assert [rollout.rollout_id for rollout in rollouts] == names
        assert (await client.read(after=cursor, step=step))[0] == rollouts
        assert [call.weight_version for call in await client.calls(names[0])] == [8]
        batch = await client.batch(step, options(normalize_std=False), expected=2)
        same(advantages(batch), [0.5, -0.5])
        assert list(await client.status()) == list(client.urls) == URLS
    await client.aclose()
    with raises(GatewayError, "closed"):
        await client.status()


os.environ.pop("ROLLFIT_ADMIN_KEY", None)
with Client(urls=URLS, admin_key=KEY, timeout=60, retry_seconds=5) as client:
    one_step(client)
    cuts(client)
    attempts_and_cursors(client)
    weight_update(client)
    keys_and_failures(client)
asyncio.run(with_asyncio())
print("Trained.")
