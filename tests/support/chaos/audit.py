"""Hold the store, and the samples that the trainers got, to what the agents received."""

import math
from collections import Counter

from rollfit.store.reader import Reader
from rollfit.training import Client
from tests.support.chaos.agents import digest


def records(world, store):
    is_drop = {}
    rollout_of = {}
    superseded = set()
    with Reader(store) as reader:
        for _, call in reader.calls():
            assert call.id not in is_drop, "a call has two records"
            is_drop[call.id] = call.is_drop
            rollout_of[call.id] = call.rollout_id
            superseded.add(call.retry_of)
            if call.id in world.answered:
                recorded = digest(call.prompt_token_ids, call.choices[0].token_ids)
                assert recorded == world.answered[call.id]
                assert not _ran_in_an_update(world, call), "a pause let a call through"
            world.tally[call.drop_reason or call.outcome] += 1
            world.tally["extended"] += call.prompt_source == "extended"
            world.tally["replies that went on"] += "continued" in call.notes
            world.tally["let go"] += "--stall-timeout" in (call.message or "")
    samples = {call for call, dropped in is_drop.items() if not dropped}
    assert world.answered.keys() <= samples
    assert world.failed <= is_drop.keys() - samples
    assert not superseded & world.answered.keys(), "an answered call was superseded"
    unseen = Counter(rollout_of[call] for call in samples - world.answered.keys() - superseded)
    assert not unseen - world.unheard, "a lost reply was kept beside its retry"
    world.tally["records"] = len(is_drop)


def steps(world, trainer):
    with Client(world.gateway.url, run=trainer.run) as client:
        for step, finished in trainer.finished.items():
            rollouts = client.rollouts(step)
            strays = {rollout.rollout_id for rollout in rollouts} ^ finished.keys()
            assert not strays, f"step {step} has lost, or failed to discard, {strays}"
            for rollout in rollouts:
                own = finished[rollout.rollout_id]
                found = {call.id for call in rollout.calls} & world.answered.keys()
                assert found == own.answered, f"a rollout has lost a call: {own}"
                _check_ledger(world, rollout, own)
                _check_weights(world, rollout, own)


def blame(world):
    """Every agent would have earned 1, so a rollout has that reward or has left its group."""
    steps = [step for trainer in world.trainers for step in trainer.finished.values()]
    rollouts = [each for step in steps for each in step.values()]
    blamed = [each for each in rollouts if each.reward not in (1, None)]
    punished = sum(each.tokens["with a negative advantage"] for each in rollouts)
    assert not punished, f"{punished} tokens have a negative advantage, such as in {blamed[0]}"
    assert not blamed, f"{len(blamed)} rollouts were blamed, such as {blamed[0]}"
    for each in rollouts:
        assert each.error != "AssertionError", each.traceback
        world.tally["rollouts finished"] += 1
        if each.reward is None:
            world.tally[f"rollouts left out for {each.reason}"] += 1


def _check_ledger(world, rollout, finished):
    calls = [call for call in rollout.calls if not call.placeholder]
    sampled = sum(len(choice.token_ids or ()) for call in calls for choice in call.choices)
    sampled += sum(call.wasted_tokens for call in rollout.calls)
    tokens = finished.tokens
    assert sampled == tokens["sampled"] == tokens["trained"] + finished.untrained.total()
    counts = tokens + finished.untrained
    world.tally.update({f"tokens {name}": count for name, count in counts.items()})


def _check_weights(world, rollout, finished):
    assert not finished.tokens["with a wrong version"], rollout
    for call in rollout.calls:
        if not call.is_drop and _met_a_restarted_replica(world, call):
            assert call.id not in finished.with_loss, f"a restarted replica's turn has loss: {call}"
            world.tally["turns of restarted replicas"] += 1


def _met_a_restarted_replica(world, call):
    """By what the havoc did, and not by what the gateway noticed."""
    sent, ended = _times_upstream(call)
    for url, dead in world.restarts:
        resumed = min((end for _, end in world.updates if end > dead), default=math.inf)
        if call.upstream == url and dead < sent and ended < resumed:
            return True
    return False


def _ran_in_an_update(world, call):
    sent, ended = _times_upstream(call)
    return any(drained < sent and ended < resumed for drained, resumed in world.updates)


def _times_upstream(call):
    ended = call.timing.started_at + call.timing.total
    return ended - call.timing.upstream, ended
