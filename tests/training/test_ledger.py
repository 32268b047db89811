"""Every sampled token is accounted for, and the accounting is cheap."""

import pickle
import random
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from rollfit.core.packed import PackedCall, PackedChoice, PackedPrompt, PackedRollout
from rollfit.core.record import Call, Choice, Rollout
from rollfit.training import build_batch, samples
from rollfit.training.samples import ledger
from rollfit.training.samples.packing import pack
from rollfit.training.trl import rollout_rows
from tests.training.records import (
    build,
    call,
    choice,
    failure,
    healthy,
    metric,
    options,
    placeholder,
    rollout,
    rows,
    untrained,
)

# A fault of one turn, by the reason that it should get: the call's fields, and the choice's.
ALIEN = {
    "judge": ({"mode": "judge"}, {}),
    "superseded": ({}, {}),
    "fragment": ({"is_drop": True, "drop_reason": "disconnected"}, {}),
    "other_model": ({"model": "other"}, {}),
}
OWN = {
    "ids_missing": ({"prompt_token_ids": None}, {}),
    "unknown_token": ({"notes": ["unknown_token"]}, {}),
    "saw_media": ({"notes": ["saw_media"]}, {}),
    "task_cut": ({"task_cut": True}, {}),
    "reply_cut": ({}, {"cut_by": "window"}),
    "logprobs_missing": ({}, {"logprobs": None}),
    "forced_tokens": ({"notes": ["forced_tokens"]}, {}),
    "other_sampling": ({"sampling": {"temperature": 0.0}}, {}),
    "raw_logprobs": ({"notes": ["raw_logprobs"]}, {}),
    "restarted_replica": ({"notes": ["restarted_replica"]}, {}),
    "stale_weights": ({"weight_version": 0}, {}),
}
MASK_ALL = {
    "model": "policy",
    "max_drop_rate": 1,
    "cut_replies": "mask",
    "forced_tokens": "mask",
    "other_sampling": "mask",
    "max_staleness": 1,
    "failure_reward": None,
}


def random_rollout(draw):
    """With what should become of each of its tokens: (its context, its reason or None)."""
    ending = draw.choice([None, None, None, "no_reward", "server_fault", "placeholder"])
    calls, fates, history = [], [], []

    def tokens():
        return draw.choices(range(1, 4), k=draw.randint(1, 4))

    for _ in range(draw.randint(0, 7)):
        fault = draw.choice([None] * 14 + [*ALIEN, *OWN])
        prompt = history[: draw.choice([0, 2, None, None, None])] + tokens()
        replies = [tokens() for _ in range(draw.choice([1, 1, 2]))]
        if fault == "superseded":  # nothing can build on these
            replies = [[9, *reply] for reply in replies]
        of_call, of_choice = (ALIEN | OWN).get(fault, ({}, {}))
        turn = call(prompt, *(choice(each, **of_choice) for each in replies), weight_version=5)
        calls.append(replace(turn, **{"model": "policy", **of_call}))
        if fault == "superseded":
            calls.append(failure("timeout", retry_of=turn.id))
        else:
            history = prompt + replies[-1]
        if fault not in ALIEN and ending in ("no_reward", "server_fault"):
            fault = ending
        fates += [((*prompt, *each[: n + 1]), fault) for each in replies for n in range(len(each))]
    if ending == "server_fault":
        calls.append(failure("aborted", status=503))
    if ending == "placeholder":
        calls.append(placeholder())
    reward = None if ending == "no_reward" else draw.random()
    return rollout(reward, *calls, group_id=draw.choice("ab"), mode="train"), fates


def random_step(seed):
    draw = random.Random(seed)
    played = [random_rollout(draw) for _ in range(draw.randint(1, 6))]
    good = rollout(1, call([1], [2] * 4, weight_version=5))
    played.append((good, [((1, *[2] * n), None) for n in range(1, 5)]))
    return draw, [each for each, _ in played], [fate for _, fates in played for fate in fates]


def under_loss(found):
    return Counter(
        (*prompt, *response[: index + 1])
        for prompt, response, mask in found
        for index in np.flatnonzero(mask)
    )


def test_each_token_is_trained_in_its_context_or_counted_under_its_reason():
    seen = set()
    for seed in range(200):
        draw, rollouts, fates = random_step(seed)
        wide = {"max_prompt_tokens": 64, "max_response_tokens": draw.choice([8, 64])}
        batch = build(*rollouts, **wide, **MASK_ALL, ranks=draw.randint(1, 3))
        assert under_loss(rows(batch)) == Counter(ids for ids, reason in fates if not reason), seed
        assert untrained(batch) == Counter(reason for _, reason in fates if reason), seed
        assert metric(batch, "tokens/sampled") == len(fates)
        assert metric(batch, "tokens/trained") == batch["response_mask"].sum()
        seen |= untrained(batch).keys()
    assert seen == {*ALIEN, *OWN, "no_reward", "server_fault"}


def test_the_ledger_balances_under_any_options_and_in_trls_rows():
    names, seen = set(), set()
    for seed in range(200):
        draw, rollouts, fates = random_step(seed)
        rollouts += [healthy(group_id="equal"), healthy(group_id="equal")]
        chosen = options(
            **{name: value for name, value in MASK_ALL.items() if draw.random() < 0.5}
            | {"max_drop_rate": 1, "max_prompt_tokens": draw.randint(2, 20)}
            | {"failure_reward": draw.choice([None, -1, "lowest"])},
            conversations=draw.choice(["all", "main", lambda each: len(each.calls) < 2]),
            equal_rewards=draw.choice(["keep", "leave_out"]),
            server_faults=draw.choice(["keep", "leave_out"]),
            other_models=draw.choice(["keep", "mask"]),
            cut_tasks=draw.choice(["keep", "mask", "mask_rollout"]),
        )
        batch = build_batch(rollouts, chosen)
        trl = rollout_rows(rollouts, [each.rollout_id for each in rollouts], chosen)
        losses = batch["response_mask"].sum(), sum(map(sum, trl["env_mask"]))
        for metrics, loss in zip((batch.metrics, trl["rollfit_metrics"]), losses, strict=True):
            assert metrics["rollfit/tokens/sampled"] == len(fates) + 4
            assert metrics["rollfit/tokens/trained"] == loss
            assert loss + sum(untrained(metrics).values()) == len(fates) + 4
            names.add(tuple(metrics))
            seen |= untrained(metrics).keys()
    assert len(names) == 1
    assert seen >= {"too_wide", "equal_rewards", "row_left_out", "abandoned", "not_selected"}


def test_any_way_of_packing_gives_the_same_batch():
    for seed in range(50):
        draw, rollouts, _ = random_step(seed)
        loose = []
        for each in rollouts:
            packed = pack(each)
            for at, original in enumerate(each.calls):
                if prompt := packed.calls[at].prompt:
                    kept = draw.randint(0, prompt.kept)
                    added = np.array(original.prompt_token_ids[kept:], "<i4").tobytes()
                    prompt = PackedPrompt(prompt.base, kept, added)
                    packed.calls[at] = replace(packed.calls[at], prompt=prompt)
            loose.append(packed)
        one, other = (build_batch(iter(each), options(**MASK_ALL)) for each in (rollouts, loose))
        assert (rows(one), one.metrics) == (rows(other), other.metrics)


def test_a_notable_loss_is_warned_of_once_with_its_option(monkeypatch, caplog):
    monkeypatch.setattr(ledger, "_warned", set())
    media = rollout(0, call([1], [2], notes=["saw_media"]), call([1], [2] * 8, mode="judge"))
    build(media, *(healthy() for _ in range(10)))
    assert not caplog.messages
    for _ in range(2):
        build(media, healthy())
    (warning,) = caplog.messages
    assert "1 of 3 sampled tokens" in warning
    assert 'media="keep"' in warning


def long_rollout(turns, *, merges):
    """Each turn adds 1,000 ids to the prompt. Unless it `merges`, the reply is not among them."""
    calls, reply = [], np.full(100, 7, "<i4")
    arrays = PackedChoice(reply.tobytes(), np.full(100, -1, "<f4").tobytes(), None)
    for turn in range(turns):
        added = np.full(1000, turn + 10, "<i4")
        if merges:
            added[:100] = reply
        prompt = PackedPrompt(turn - 1 if turn else None, 1000 * turn, added.tobytes())
        calls.append(PackedCall(Call(id=str(turn), choices=[Choice()]), prompt, [arrays]))
    return PackedRollout(Rollout(rollout_id="long", reward=1.0), calls)


@pytest.mark.parametrize("merges", [True, False])
def test_a_long_rollout_takes_the_memory_of_its_new_ids_and_survives_pickling(merges):
    packed = long_rollout(600, merges=merges)
    tracemalloc.start()
    found = samples([packed], options(max_prompt_tokens=10**6, max_response_tokens=10**6))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * 600 * 1000 * 4  # whole prompts would take a hundred times this
    *_, last = pickle.loads(pickle.dumps(found))
    assert len(found) == (1 if merges else 600)
    assert len(last.row.prompt) + len(last.row.response) == 600 * 1000 + 100
