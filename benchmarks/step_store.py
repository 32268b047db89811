"""Write rollouts straight into a store, with the store's own code: quicker than playing them."""

import itertools
import sqlite3
import time
import uuid
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
from msgspec import json

from rollfit.core.record import Call, Choice, Rollout, Timing
from rollfit.core.sampling import NEUTRAL
from rollfit.episode.lineage import lineage_of
from rollfit.store import lifecycle, schema
from rollfit.store.tables import NewCall
from tests.support.filling import Filler

GROUP = 8
_VOCABULARY = 150_000
_REPLY_SHARE = 0.32  # of what a turn adds: 256 tokens of 800
_SAME_IN_EVERY_CALL = {
    "model": "bench",
    "base_model": "bench",
    "weight_version": 1,
    "cache_salt": "0123456789abcdef",
    "sampling": NEUTRAL,
    "sampling_pinned": True,
    "upstream": "http://127.0.0.1:8000",
    "counted_by": "local",
}


def write(store: Path, run: str | None, step: int, rollouts: int, turns: int, growth: int) -> None:
    """Each rollout is one conversation, whose every turn adds `growth` tokens."""
    draw = np.random.default_rng(step)
    with closing(sqlite3.connect(store, isolation_level=None)) as db:
        schema.prepare(db, store)
        tables = Filler(db)
        for number in range(rollouts):
            name = uuid.uuid4().hex
            db.execute("BEGIN")
            for call in itertools.islice(calls(name, growth, draw), turns):
                tables.insert(call)
            group = str(number // GROUP)
            reward = draw.random()
            finished = Rollout(rollout_id=name, run=run, step=step, group_id=group, reward=reward)
            lifecycle.finish(tables, finished)
            db.execute("COMMIT")


def calls(rollout_id: str, growth: int, draw: np.random.Generator) -> Iterator[NewCall]:
    reply_tokens = round(growth * _REPLY_SHARE)
    prompt = json.encode(_ids(growth, draw))
    messages = [{"role": "user", "content": _text(growth, draw)}]
    for turn in itertools.count(1):
        choice = Choice(
            token_ids=_ids(reply_tokens, draw),
            logprobs=(-draw.random(reply_tokens, np.float32)).tolist(),
            finish_reason="stop",
            text=_text(reply_tokens, draw),
        )
        call = Call(
            id=uuid.uuid4().hex,
            rollout_id=rollout_id,
            response_id=f"chatcmpl-{uuid.uuid4().hex}",
            prompt_tokens_original=turn * growth,
            prompt_tokens=turn * growth,
            reply_tokens=reply_tokens,
            lineage=lineage_of({"messages": messages}),
            choices=[choice],
            timing=Timing(started_at=time.time()),
            **_SAME_IN_EVERY_CALL,
        )
        yield NewCall(call, prompt)
        added = choice.token_ids + _ids(growth - reply_tokens, draw)
        prompt = b",".join([prompt[:-1], json.encode(added)[1:]])
        messages.append({"role": "assistant", "content": choice.text})
        messages.append({"role": "user", "content": f"Result {turn}."})


def _ids(count: int, draw: np.random.Generator) -> list[int]:
    """By Zipf's law, as in real text."""
    return (_VOCABULARY ** draw.random(count)).astype(int).tolist()


def _text(tokens: int, draw: np.random.Generator) -> str:
    """Four characters a token."""
    return draw.bytes(2 * tokens).hex()
