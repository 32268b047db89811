"""A store with every kind of page, and ways to damage it."""

import contextlib
import json
import random
import shutil
import sqlite3

from rollfit.core.record import Call, Choice, Opening, Rollout
from rollfit.store import lifecycle, schema
from rollfit.store.tables import NewCall
from tests.support.filling import Filler

PAGE = 1024
STEPS, GROUP, TURNS = 3, 24, 3


def write_run(path):
    """Each step's rollouts take turns. Half are opened, and every fourth call has no rollout."""
    draw = random.Random(0)
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        schema.prepare(db, path)
        tables = Filler(db)
        db.execute("BEGIN")
        for step in range(STEPS):
            histories = {f"step-{step}-rollout-{number}": [] for number in range(GROUP)}
            for name in list(histories)[::2]:
                opening = Opening(rollout_id=name, step=step, group_id="g")
                lifecycle.open_rollout(tables, opening, has_running_call=False)
            for turn in range(TURNS):
                for name, ids in [*histories.items(), (None, [])]:
                    ids += draw.choices(range(50_000), k=draw.choice([130, 130, 900]))
                    reply = draw.choices(range(50_000), k=8)
                    choice = Choice(token_ids=reply, logprobs=[-draw.random() for _ in reply])
                    call = Call(id=f"{name or step}/{turn}", rollout_id=name, choices=[choice])
                    tables.insert(NewCall(call, json.dumps(ids).encode()))
                    ids += reply
            for name in histories:
                finished = Rollout(rollout_id=name, step=step, group_id="g", reward=draw.random())
                lifecycle.finish(tables, finished)
        db.execute("COMMIT")


def overwrite(path, start, size=2048, seed=None):
    """With noise, or with no seed, with zeros."""
    data = bytes(size) if seed is None else random.Random(seed).randbytes(size)
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(data)


def rows_on_pages(path, start, size=2048):
    """How many rows have a part on the pages that hold these bytes, at most."""
    data = path.read_bytes()
    pages = [data[at : at + PAGE] for at in range(start - start % PAGE, start + size, PAGE)]
    # A table's leaf states its number of rows. Any other page has the rest of one row, or none.
    return sum(int.from_bytes(page[3:5]) if page[0] == 13 else 1 for page in pages)


def roots(path):
    """Where each table and index begins. That of a large one is an inner page."""
    with contextlib.closing(sqlite3.connect(path)) as db:
        rows = db.execute("SELECT name, rootpage FROM sqlite_master WHERE rootpage")
        return {name: (page - 1) * PAGE for name, page in rows}


def place_of(path, text, kind=13):
    """Where these bytes are, in a page of this kind: 13 is a table's leaf, and 10 an index's."""
    data, at = path.read_bytes(), -1
    while True:
        at = data.index(text, at + 1)
        if data[at - at % PAGE] == kind:
            return at


def as_if_killed(path, name):
    """Copy an open store's file and log as they stand."""
    for suffix in ("", "-wal"):
        shutil.copy(f"{path}{suffix}", path.with_name(name + suffix))
    return path.with_name(name)
