"""Hold the store, and the batches made from it, to what the agents received."""

from rollfit.store.reader import Reader
from rollfit.training import BatchOptions, Client, UntrainableError
from tests.support.chaos.agents import digest

OPTIONS = BatchOptions(max_prompt_tokens=512, max_response_tokens=512, max_drop_rate=1.0)


def records(world, store):
    is_drop = {}
    superseded = set()
    with Reader(store) as reader:
        for _, call in reader.calls():
            assert call.id not in is_drop, "a call has two records"
            is_drop[call.id] = call.is_drop
            superseded.add(call.retry_of)
            if call.id in world.answered:
                recorded = digest(call.prompt_token_ids, call.choices[0].token_ids)
                assert recorded == world.answered[call.id]
            world.tally[call.drop_reason or call.outcome] += 1
            world.tally["extended"] += call.prompt_source == "extended"
            world.tally["let go"] += "--stall-timeout" in (call.message or "")
    samples = {call for call, dropped in is_drop.items() if not dropped}
    assert world.answered.keys() <= samples
    assert world.failed <= is_drop.keys() - samples
    assert not superseded & world.answered.keys(), "an answered call was superseded"
    unseen = samples - world.answered.keys() - superseded
    assert len(unseen) <= world.tally["clients left"], "a lost reply was kept beside its retry"
    world.tally.update(answered=len(world.answered), records=len(is_drop))


def batches(world, trainer):
    with Client(world.gateway.url, run=trainer.run) as client:
        for step, answered in trainer.finished.items():
            rollouts = client.rollouts(step)
            found = {
                rollout.rollout_id: {call.id for call in rollout.calls} & world.answered.keys()
                for rollout in rollouts
            }
            assert found == answered, "a step has lost a call, or kept a discarded one"
            try:
                _check_ledger(world, rollouts, client.samples(step, OPTIONS))
            except UntrainableError:  # the last step may have only one or two rollouts
                assert all(any(call.is_drop for call in each.calls) for each in rollouts)


def _check_ledger(world, rollouts, samples):
    calls = [call for rollout in rollouts for call in rollout.calls if not call.placeholder]
    sampled = sum(len(choice.token_ids or ()) for call in calls for choice in call.choices)
    trained = sum(int(sample.row.mask.sum()) for sample in samples)
    ledger = samples.ledger
    assert (ledger.sampled, ledger.trained) == (sampled, trained)
    assert sampled == trained + ledger.untrained.total()
    world.tally.update({"tokens sampled": sampled, "tokens trained": trained})
    world.tally.update({f"tokens {reason}": count for reason, count in ledger.untrained.items()})
