"""On real SGLang, a trainer gets rows whose logprobs are those that it computes itself."""

import subprocess

import numpy as np
import pytest
import torch
from transformers import LlamaForCausalLM

from rollfit.training import BatchOptions, Client
from tests.peers.sglang.real import BARE_WINDOW, called, control
from tests.support import tiny_model
from tests.support.clients import events
from tests.support.servers import environment
from tests.support.words import assistant, system, user, w

EXACT = 1e-3
LARGE = 0.1
AGENTS_OWN = {"temperature": 1.5, "top_p": 0.5, "top_k": 3, "repetition_penalty": 1.3}
OPTIONS = BatchOptions(max_prompt_tokens=100, max_response_tokens=300)


def own_logprobs(weights, ids, temperature=1.0):
    """Of each token but the first, by transformers, over the whole vocabulary."""
    model = LlamaForCausalLM.from_pretrained(weights, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([ids[:-1]])).logits[0]
    return (logits / temperature).log_softmax(-1)[range(len(ids) - 1), ids[1:]].numpy()


def error(weights, call, temperature=1.0):
    (choice,) = call["choices"]
    ids = call["prompt_token_ids"] + choice["token_ids"]
    own = own_logprobs(weights, ids, temperature)[-len(choice["token_ids"]) :]
    return np.abs(own - choice["logprobs"]).max()


def pinned_call(bare, name, pin, **fields):
    bare.open(name, sampling=pin).raise_for_status()
    body = {"max_tokens": 16, "ignore_eos": True, **fields}
    bare.chat([system(w(60)), user("Go.")], rollout=name, **body).raise_for_status()
    return bare.calls(1, rollout_id=name)[0]


def test_a_pin_replaces_the_agents_sampling_and_the_models_defaults(bare, tiny_weights):
    call = pinned_call(bare, "cool", {"temperature": 0.5, "top_k": 0}, **AGENTS_OWN, min_tokens=16)
    assert error(tiny_weights, call, temperature=0.5) < EXACT
    assert "min_tokens" not in call["sampling"]
    assert "raw_logprobs" not in call["notes"]
    call = pinned_call(bare, "neutral", {"temperature": 1, "seed": 0})
    assert error(tiny_weights, call) < EXACT
    # The model's file has a top_k of 20, and a draw among those never has such a logprob.
    ids = call["prompt_token_ids"] + call["choices"][0]["token_ids"]
    assert own_logprobs(tiny_weights, ids)[-16:].min() < -8
    _, unpinned = called(bare, messages=[user("Go.")], max_tokens=16, ignore_eos=True)
    assert error(tiny_weights, unpinned) > LARGE
    assert unpinned["default_sampling"]["top_k"] == 20


def test_token_in_makes_each_rollout_one_row_of_a_batch(bare, tiny_weights, tally):
    """A random model's text hardly ever tokenises back to the ids that it sampled."""
    with Client(bare.url, run="token-in") as client:
        for number in range(4):
            pin = {"temperature": 1.0, "seed": number}
            opening = {"group_id": "task", "step": 0, "sampling": pin}
            with client.rollout(f"extends-{number}", **opening) as rollout:
                play(bare, f"extends-{number}", stream=number % 2 == 1)
                rollout.reward = number
        samples = list(client.samples(0, OPTIONS, expected=4))
        batch = client.batch(0, OPTIONS, expected=4)
    assert len(samples) == 4
    for number in range(4):
        calls = bare.calls(rollout_id=f"extends-{number}")
        assert [call["prompt_source"] for call in calls] == ["rendered"] + ["extended"] * 4
        tally["follow-up turns that extend the sampled ids"] += 4
    for sample in samples:
        row = sample.row
        sampled = np.flatnonzero(row.mask)
        own = own_logprobs(tiny_weights, [*row.prompt, *row.response])
        own = own[-len(row.response) :]
        assert np.abs(own[sampled] - row.logprobs[sampled]).max() < EXACT
    assert batch.metrics["rollfit/tokens/trained"] == batch.metrics["rollfit/tokens/sampled"] == 240


def play(gateway, rollout, *, stream):
    messages = [user("Go.")]
    for _ in range(5):
        body = {"max_tokens": 12, "ignore_eos": True, "stream": stream}
        response = gateway.chat(messages, rollout=rollout, **body).raise_for_status()
        if stream:
            deltas = [chunk["choices"][0]["delta"] for chunk in events(response)[:-1]]
            text = "".join(delta.get("content") or "" for delta in deltas)
        else:
            text = response.json()["choices"][0]["message"]["content"]
        messages += [assistant(text), user("On.")]


def doctor(gateway, *flags):
    command = [environment("dev") / "bin/python", "-m", "rollfit", "doctor", "--url", gateway.url]
    return subprocess.run([*command, *flags], capture_output=True, text=True, timeout=800)


def test_doctor_passes_and_gives_only_sglangs_flags(bare):
    result = doctor(bare, "--timeout", "600")
    assert result.returncode == 0, result.stdout
    levels = {line[6:20].strip(): line[:5].strip() for line in result.stdout.splitlines()}
    for check in ("counts", "ids, plain", "ids, streamed", "overflow", "logprobs", "token-in"):
        assert levels[check] == "ok", result.stdout
    assert f"{BARE_WINDOW} tokens for 'tiny' on SGLang 1.0.1" in result.stdout
    assert (levels["server"], levels["defaults"]) == ("warn", "warn")
    assert "--tool-call-parser" in result.stdout
    assert "Not neutral" in result.stdout and "top_k 20" in result.stdout
    assert "--sampling-defaults openai" in result.stdout
    assert "vLLM" not in result.stdout


@pytest.fixture
def load(bare_url, tiny_weights):
    def load(weights):
        """As a trainer that leaves the prefix cache as it is."""
        control(bare_url, "update_weights_from_disk", model_path=str(weights), flush_cache=False)

    yield load
    load(tiny_weights)
    control(bare_url, "flush_cache")


def test_the_salt_keeps_an_older_cache_from_newer_weights(bare, tiny_weights, load, tmp_path):
    pin = {"temperature": 1}
    tiny_model.build(tmp_path, seed=1)
    with Client(bare.url) as client:
        client.resume(weight_version=1)
        before = pinned_call(bare, "before", pin)
        assert error(tiny_weights, before) < EXACT
        load(tmp_path)
        assert error(tmp_path, pinned_call(bare, "unannounced", pin)) > LARGE
        client.pause()
        client.resume(weight_version=2)
        after = pinned_call(bare, "after", pin)
    assert error(tmp_path, after) < EXACT
    assert (after["counted_by"], after["base_model"]) == ("local", before["base_model"])
