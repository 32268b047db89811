"""rollfit's counts against those that capture.py took from older official releases."""

import datetime
import functools
import json
from types import SimpleNamespace

import pytest

from rollfit.engines.vllm.rendering import load_counter
from rollfit.prompts import template
from tests.peers.oracle.capture import fingerprint, templates
from tests.peers.oracle.corpus import SHAPES
from tests.support.servers import ROOT

each_version = pytest.mark.parametrize("version", ["0.20.2", "0.24.0"])


@functools.cache
def captured(version):
    return json.loads((ROOT / f"tests/data/counts-{version}.json").read_text())


@each_version
def test_the_capture_answers_todays_questions(version):
    assert captured(version)["fingerprint"] == fingerprint(version), "run capture.py again"


@each_version
@pytest.mark.parametrize("name", templates())
def test_counts_are_exact(version, name, marked, tallies, monkeypatch):
    day = datetime.datetime.fromisoformat(captured(version)["date"])
    monkeypatch.setattr(template, "datetime", SimpleNamespace(now=lambda: day))
    counter = load_counter(marked, chat_template=templates()[name], server_version=version)
    assert counter.library == "fastokens"
    chat = dict(zip(SHAPES, captured(version)[name]["chat"], strict=True))
    accepted = {shape: count for shape, count in chat.items() if count is not None}
    assert len(accepted) >= 10
    assert {shape: counter.count_chat(SHAPES[shape]) for shape in accepted} == accepted
    if not name.startswith("mirror"):
        tallies[f"{version}, trl"]["refused by vLLM"] += len(SHAPES) - len(accepted)
        tallies[f"{version}, trl"]["accepted, and exact in rollfit"] += len(accepted)


@pytest.mark.parametrize("name", ["mirror_string", "mirror_openai"])
def test_an_older_tokenize_agrees_with_its_chat_endpoint(name):
    answers = captured("0.24.0")[name]
    pairs = zip(SHAPES, answers["chat"], answers["tokenize"], strict=True)
    assert [shape for shape, chat, tokenized in pairs if chat and chat != tokenized] == []
