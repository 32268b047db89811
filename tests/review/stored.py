"""Stores written by hand, with the store's own code."""

import functools
import sqlite3
from contextlib import closing, contextmanager

from huggingface_hub import hf_hub_download
from msgspec import json
from msgspec.structs import replace
from tokenizers import Tokenizer

from rollfit.core.record import Choice
from rollfit.store import lifecycle, schema
from rollfit.store.tables import NewCall, Tables
from tests.support.servers import MODEL
from tests.training import records

HOSTILE = "\x1b[2J\x1b]0;x\x07\x9b1m\u202e\r<script>{{7*7}}\"'&"
ESCAPED = r"\x1b[2J\x1b]0;x\x07\x9b1m\u202e\r<script>{{7*7}}" + "\"'&"


@functools.cache
def tokenizer():
    return Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))


def ids(text):
    return tokenizer().encode(text).ids


def said(prompt, reply, **fields):
    """A call whose ids are this text under the tests' tokenizer."""
    sampled = ids(reply)
    logprobs = [-0.25] * len(sampled)
    choice = Choice(token_ids=sampled, logprobs=logprobs, text=reply, finish_reason="stop")
    return records.call(ids(prompt), choice, **{"model": MODEL, **fields})


@contextmanager
def writing(path):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        schema.prepare(database, path)
        database.execute("BEGIN")
        yield Tables(database)
        database.commit()


def add_calls(tables, calls, rollout_id=None, attempt_id=None):
    for call in calls:
        prompt = None if call.prompt_token_ids is None else json.encode(call.prompt_token_ids)
        request = None if call.request is None else json.encode(call.request)
        bare = replace(call, prompt_token_ids=None, request=None)
        named = replace(bare, rollout_id=rollout_id, attempt_id=attempt_id)
        tables.insert(NewCall(named, prompt, request, era=lifecycle.present_era(tables)))


def write(path, *rollouts):
    with writing(path) as tables:
        for rollout in rollouts:
            add_calls(tables, rollout.calls, rollout.rollout_id, rollout.attempt_id)
            lifecycle.finish(tables, replace(rollout, calls=[]))
    return path


def garble(path, call_id):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE calls SET record = zeroblob(40) WHERE id = ?", (call_id,))
