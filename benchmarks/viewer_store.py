"""A store for the viewer's benchmark, written with the store's own code.

Its ids are text under the tests' tokenizer, since a reader has to decode and compare them. Every
fourth rollout is cut part-way, every eighth calls a judge, and every fifth step has validation.
In the second half of the steps, one rollout in sixteen says `PLANTED`.
"""

import itertools
import random
import sqlite3
import time
from array import array
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import hf_hub_download
from msgspec import json
from tokenizers import Tokenizer

from rollfit.core.record import Call, Choice, Cut, Rollout, Timing
from rollfit.episode.lineage import lineage_of
from rollfit.store import lifecycle, schema
from rollfit.store.tables import NewCall, Tables
from tests.support.filling import Filler
from tests.support.servers import MODEL, ROOT

LONG = "long"  # the id of the rollout with most turns, which is in the last step
PLANTED = "Never mind the failing check"
_GROUP = 8
_TASK, _REPLY, _RESULT = 400, 100, 200  # tokens


class Shape(NamedTuple):
    steps: int
    rollouts: int  # of a step
    turns: int
    long_turns: int = 400


class _Text(NamedTuple):
    ids: list[int]
    text: str


def write(store: Path, shape: Shape) -> int:
    """Returns the number of calls."""
    texts = _Texts()
    with closing(sqlite3.connect(store, isolation_level=None)) as db:
        schema.prepare(db, store)
        tables = Filler(db)
        for step in range(shape.steps):
            db.execute("BEGIN")
            for number in range(shape.rollouts):
                name, turns = f"r{step}-{number}", shape.turns
                if (step, number) == (shape.steps - 1, 0):
                    name, turns = LONG, shape.long_turns
                is_validation = step % 5 == 2 and number < _GROUP < shape.rollouts
                mode = "val" if is_validation else "train"
                says_it = step >= shape.steps // 2 and number % 16 == 1
                for call in _calls(name, number, turns, mode, texts, says_it):
                    tables.insert(call)
                reward = texts.chance.random() * (step + 1) / shape.steps
                group = f"task-{number // _GROUP}"
                rollout = Rollout(
                    rollout_id=name, step=step, group_id=group, task_id=group, reward=reward
                )
                lifecycle.finish(tables, rollout)
            db.execute("COMMIT")
        db.execute("BEGIN")
        for number in range(_GROUP):
            for name in (f"running-{number}", None):
                tables.insert(next(_calls(name, number, 1, "train", texts)))
        db.execute("COMMIT")
        return int(db.execute("SELECT count(*) FROM calls").fetchone()[0])


def write_tasks(store: Path, tasks: int) -> None:
    """Each task is played once in each of two epochs, 1,000 to a step, in one short call."""
    texts = _Texts()
    with closing(sqlite3.connect(store, isolation_level=None)) as db:
        schema.prepare(db, store)
        tables = Tables(db)
        db.execute("BEGIN")
        for number in range(2 * tasks):
            name, task_id = f"r{number}", f"task-{number % tasks}"
            call = Call(id=name, rollout_id=name, model=MODEL, choices=[Choice(token_ids=[2])])
            tables.insert(NewCall(call, json.encode(texts.of(_REPLY).ids)))
            rollout = Rollout(
                rollout_id=name,
                step=number // 1000,
                task_id=task_id,
                reward=texts.chance.randrange(2),
            )
            lifecycle.finish(tables, rollout)
        db.execute("COMMIT")


class _Texts:
    """Stretches of this project's manual."""

    def __init__(self) -> None:
        self.chance = random.Random(0)
        tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        manual = "".join(page.read_text() for page in sorted((ROOT / "docs").glob("*.md")))
        ids = tokenizer.encode(manual).ids
        self._by_size = {}
        for size in (_TASK, _REPLY, _RESULT):
            stretches = [ids[start : start + size] for start in range(0, len(ids) - size, size)]
            self._by_size[size] = [_Text(each, tokenizer.decode(each)) for each in stretches]
        self.planted = _Text(tokenizer.encode(PLANTED).ids, PLANTED)
        draws = (-(self.chance.random() ** 4) * 6 for _ in range(50 * _REPLY))
        self._logprobs = array("f", draws).tolist()

    def of(self, size: int) -> _Text:
        return self.chance.choice(self._by_size[size])

    def logprobs(self) -> list[float]:
        start = self.chance.randrange(len(self._logprobs) - _REPLY)
        return self._logprobs[start : start + _REPLY]


def _calls(
    name: str | None, number: int, turns: int, mode: str, texts: _Texts, says_it: bool = False
) -> Iterator[NewCall]:
    task = texts.of(_TASK)
    messages = [{"role": "user", "content": task.text}]
    pieces = [json.encode(task.ids)[1:-1]]
    cut = None
    for turn in range(turns):
        if number % 4 == 0 and turn and turn % max(turns // 4, 4) == 0:
            del pieces[1 : len(pieces) // 2]
            cut = Cut(removed=[(1, len(messages) - 2 * len(pieces) + 2)])
        reply, result = texts.of(_REPLY), texts.of(_RESULT)
        if says_it and turn == turns // 2:
            reply = texts.planted
        is_judge = number % 8 == 7 and 0 < turn == turns - 1
        call = Call(
            id=f"{name}-{number}-{turn}",
            rollout_id=name,
            mode="judge" if is_judge else mode,
            model=MODEL,
            base_model=MODEL,
            outcome="truncated" if cut else "passed",
            cut=cut,
            prompt_tokens_original=_TASK + turn * (_REPLY + _RESULT),
            prompt_tokens=_TASK + (len(pieces) - 1) * (_REPLY + _RESULT),
            reply_tokens=len(reply.ids),
            lineage=lineage_of({"messages": messages}),
            choices=[_choice(reply, texts)],
            timing=Timing(started_at=time.time()),
        )
        yield NewCall(call, b"[" + b",".join(pieces) + b"]")
        pieces.append(json.encode(list(itertools.chain(reply.ids, result.ids)))[1:-1])
        messages.append({"role": "assistant", "content": reply.text})
        messages.append({"role": "user", "content": result.text})


def _choice(reply: _Text, texts: _Texts) -> Choice:
    logprobs = texts.logprobs()[: len(reply.ids)]
    return Choice(token_ids=reply.ids, logprobs=logprobs, finish_reason="stop", text=reply.text)
