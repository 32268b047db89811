"""What is read for a person is what a batch of the same store has."""

import random
import shutil

import pytest
from msgspec.structs import replace

from rollfit.review.display import words
from rollfit.review.reading.as_trained import TrainerRules
from rollfit.review.reading.steps import read_some, read_step
from rollfit.review.reading.stores import Stores
from rollfit.review.reading.transcript import Transcript
from rollfit.store.browser import StepKey
from rollfit.store.reader import Reader
from rollfit.training.options import ANY_OPTIONS
from rollfit.training.samples.metrics import validation_metrics
from rollfit.training.samples.packing import mode_of, pack
from rollfit.training.samples.sample import Samples, score_training, score_validation
from tests.review.stored import write
from tests.training.chats import Chat, system, user
from tests.training.records import call, choice, failure, healthy, placeholder, rollout, untrained

OPTIONS = TrainerRules().options
KEY = StepKey(None, 3)


def any_rollout(chance, models):
    chat = Chat()
    chat.play(chance.randint(0, 3), model=chance.choice(models))
    own = {"model": chance.choice(models)}
    extras = [
        lambda: chat.ask([system("Write a title."), user("Hi.")], "A title", **own),
        lambda: chat.ask([user("Grade it.")], "Good", mode="judge"),
        lambda: chat.play(1, task_cut=True, outcome="truncated", **own),
        lambda: chat.play(1, notes=["saw_media"], **own),
        lambda: chat.calls.append(call([1, 2], [3], choice([4, 5], logprobs=None), **own)),
        lambda: chat.calls.append(call([7], [8], id=f"lost-{chance.random()}", **own)),
        lambda: chat.calls.append(call([7], [9], retry_of=chat.calls[-1].id if chat.calls else "")),
        lambda: chat.calls.append(placeholder()),
        lambda: chat.calls.append(failure("upstream_error", status=500, **own)),
    ]
    for extra in extras:
        if chance.random() < 0.2:
            extra()
    if chance.random() < 0.15:
        chat.calls = [replace(each, mode="val") for each in chat.calls]
    return chat.rollout(
        chance.choice([None, 0.0, 1.0, chance.random()]),
        step=3,
        group_id=chance.choice([None, "a", "b", "c"]),
        model=chance.choice([None, None, None, models[0]]),
        turn_rewards=chance.choice([[], [0.5]]),
        scores={"style": chance.random()},
    )


@pytest.mark.parametrize("seed", range(12))
def test_a_step_over_two_stores_has_the_figures_and_verdicts_of_its_batch(tmp_path, seed):
    chance = random.Random(seed)
    models = ["policy", "policy", "helper"] if seed % 2 else ["policy"]
    paths = [
        write(tmp_path / name, *(any_rollout(chance, models) for _ in range(15))) for name in "ab"
    ]
    with Reader(paths[0]) as one, Reader(paths[1]) as other:
        rollouts = [each for reader in (one, other) for _, each in reader.rollouts(3)]
    batch = Samples(score_training(map(pack, rollouts), OPTIONS, 3), OPTIONS)
    validation = [each for each in map(pack, rollouts) if mode_of(each) == "val"]
    metrics = batch.metrics | validation_metrics(score_validation(validation, ANY_OPTIONS))

    with Stores(paths) as stores:
        step = read_step(stores, KEY)
        train, val, _ = step.figures()
        assert train.ledger.untrained == untrained(metrics)
        assert set(train.ledger.untrained) <= set(words.NO_LOSS)
        ours = {
            "tokens/sampled": train.ledger.sampled,
            "tokens/trained": train.ledger.trained,
            "rollouts": train.rollouts,
            "drop_rate": train.drop_rate,
            "reward/mean": train.reward,
            "groups": train.groups,
            "equal_reward_groups": train.equal_groups,
            "scores/style": train.scores["style"],
            "val/rollouts": val.rollouts,
            "val/dropped": val.dropped,
            "val/reward/mean": val.reward,
        }
        assert ours == {name: metrics.get(f"rollfit/{name}") for name in ours}

        for scored in batch.rollouts:
            (ref,) = stores.find(scored.rollout.rollout_id)
            location = (ref.store, ref.finished.cursor)
            advantage = next((sample.advantage for sample in batch.of(scored)), None)
            for summary in (
                step.summary(location),
                read_some(stores, KEY, stores.group_of(ref)).summary(location),
            ):
                assert (summary.advantage, summary.reason) == (advantage, scored.reason)
                assert dict(summary.untrained) == +scored.untrained
            transcript = Transcript(stores.browsers[ref.store], ref, stores.read(ref), summary)
            replies = [
                reply
                for turn in transcript.turns
                for prompt in transcript.prompts(turn)
                for reply in prompt.replies
            ]
            with_loss = sorted(id for reply in replies if not reply.no_loss for id in reply.ids)
            rows = scored.rows
            assert with_loss == sorted(id for row in rows for id in row.response[row.mask == 1])


def test_a_group_that_never_calls_the_steps_policy_is_ruled_on_by_the_whole_step(tmp_path):
    def playing(model, group):
        return rollout(1.0, call([1], [2], model=model), step=3, group_id=group)

    odd = playing("helper", "odd")
    path = write(tmp_path / "store.db", odd, playing("policy", "a"), playing("policy", "b"))
    with Stores([path]) as stores:
        (location,) = stores.group_of(stores.find(odd.rollout_id)[0])
        assert read_some(stores, KEY, [location]).summary(location).reason == "other_model"


def test_a_copy_of_a_store_counts_once_and_a_second_finish_is_named(tmp_path):
    twice = healthy(step=3)
    first, second = write(tmp_path / "a.db", twice), write(tmp_path / "b.db", twice)
    copy = shutil.copyfile(first, tmp_path / "copy.db")
    for other, expected in [(copy, (1, 0)), (second, (2, 1))]:
        with Stores([first, other]) as stores:
            figures = read_step(stores, KEY).figures()
            assert (figures.train.rollouts, figures.finished_twice) == expected
