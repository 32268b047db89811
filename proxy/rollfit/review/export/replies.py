"""Which rollouts are exported for fine-tuning, and which of their replies are the assistant's.

The trainer's verdicts decide, under the options that it recorded with the step. Two things differ
from a batch. Fine-tuning reads no logprobs, so it does not matter how a reply was sampled. And it
imitates every reply, so one that was cut off or rejected is left out, whatever the reward.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from rollfit.core.packed import PackedRollout
from rollfit.core.record import Rollout, RolloutMode
from rollfit.core.step import Training
from rollfit.review.reading.as_trained import (
    ANY_WIDTHS,
    TrainerRules,
    find_other_model_calls,
    mode_of,
    models_used_by,
)
from rollfit.review.reading.stores import Stores
from rollfit.review.reading.summary import ModelsUsed, is_one_model
from rollfit.store.browser import Browser, StepKey
from rollfit.store.reader import ANY_RUN, Run
from rollfit.training.samples.facts import RolloutFacts
from rollfit.training.samples.trajectory import Trajectory, read_trajectory
from rollfit.training.samples.turns import Turn
from rollfit.training.samples.verdicts import VERDICTS, rule_on

_FOR_FINE_TUNING = ANY_WIDTHS | {
    "logprobs": False,
    "impossible_logprobs": "keep",
    "forced_tokens": "keep",
    "other_sampling": "keep",
    "restarted_replicas": "keep",
    "max_staleness": None,
    "failure_reward": 0.0,  # a rollout needs a reward only under --min-reward
    "cut_rollouts": "keep",
    "cut_replies": "mask",
    "media": "mask",  # no line holds an image
}
# A reply without ids still has its text, so that verdict is left to the format.
_VERDICTS = [verdict for verdict in VERDICTS if verdict.reason != "ids_missing"]


class Selection(NamedTuple):
    """The rollouts that the flags ask for."""

    run: Run = ANY_RUN
    step: int | None = None
    min_reward: float | None = None

    def has_reward_of(self, rollout: Rollout) -> bool:
        if self.min_reward is None:
            return True
        if rollout.reward is None:
            return False
        return sum(filter(None, rollout.turn_rewards), rollout.reward) >= self.min_reward


@dataclass
class Tally:
    """What became of the replies of the rollouts that were selected."""

    rollouts: Counter[str] = field(default_factory=Counter)  # by run
    replies: int = 0  # that were exported
    left_out: Counter[str] = field(default_factory=Counter)  # replies, by reason
    quoted: int = 0  # assistant messages of a history that a line has only as quotes


class OwnReplies(NamedTuple):
    """The whole replies that the policy gave its agent in one rollout."""

    browser: Browser
    facts: RolloutFacts
    turns: list[Turn]


def mode_to_export(stores: Stores, run: Run) -> RolloutMode:
    """Validation is held out of training data, unless these runs have nothing else."""
    rollouts = (part.packed for browser in stores.browsers for part in browser.packed(run=run))
    return "train" if any(mode_of(packed) == "train" for packed in rollouts) else "val"


def own_replies(
    stores: Stores, selection: Selection, mode: RolloutMode, tally: Tally
) -> Iterator[OwnReplies]:
    """Step by step, and one rollout at a time."""
    for key in stores.steps():
        if selection.run not in (ANY_RUN, key.run) or selection.step not in (None, key.step):
            continue
        step = _Step(stores, key, mode)
        for browser, packed in step.rollouts():
            # A rollout with an ending was cancelled, or was a try that failed.
            if packed.rollout.ending is None and selection.has_reward_of(packed.rollout):
                tally.rollouts[key.run or ""] += 1
                facts = step.facts_of(browser, read_trajectory(packed, mode))
                yield OwnReplies(browser, facts, _own_turns(facts, tally))


def _own_turns(facts: RolloutFacts, tally: Tally) -> list[Turn]:
    turns = []
    for turn in facts.trajectory.turns:
        if verdict := rule_on(turn, facts, _VERDICTS).verdict:
            tally.left_out[verdict.reason] += 1
        elif facts.conversation_at[turn.position].kind == "abandoned":
            tally.left_out["abandoned"] += 1
        elif turn.choice.finish_reason == "repetition":
            tally.left_out["repetition"] += 1
        else:
            turns.append(turn)
    return turns


class _Step:
    """Reads the rollouts of a step, and knows the two things that their verdicts share."""

    def __init__(self, stores: Stores, key: StepKey, mode: RolloutMode) -> None:
        self._browsers = stores.browsers
        self._key = key
        self._mode = mode
        self._rules = {browser: _rules(browser.training(key)) for browser in stores.browsers}
        self._other_model_calls: dict[ModelsUsed, frozenset[int]] = {}

    def rollouts(self) -> Iterator[tuple[Browser, PackedRollout]]:
        """One that is in a store and in a copy of that store comes once."""
        seen: set[object] = set()
        for browser in self._browsers:
            for _, packed, _ in browser.packed(self._key.step, run=self._key.run):
                rollout = packed.rollout
                identity = (rollout.rollout_id, rollout.attempt_id, rollout.finished_at)
                is_wanted = rollout.step == self._key.step and mode_of(packed) == self._mode
                if is_wanted and identity not in seen:
                    yield browser, packed
                if browser is not self._browsers[-1]:
                    seen.add(identity)

    def facts_of(self, browser: Browser, trajectory: Trajectory) -> RolloutFacts:
        rules = self._rules[browser]
        used = models_used_by(trajectory)
        if used.opened_with and is_one_model(used.models()):
            return rules.facts_of(trajectory, frozenset())
        if used not in self._other_model_calls:  # only the whole step tells which is the policy
            step = [*self._models_used(), used]
            self._other_model_calls = find_other_model_calls(step, rules.options.model)
        return rules.facts_of(trajectory, self._other_model_calls[used])

    def _models_used(self) -> Iterator[ModelsUsed]:
        distinct: dict[ModelsUsed, ModelsUsed] = {}  # equal values share one object
        for _, packed in self.rollouts():
            used = models_used_by(read_trajectory(packed, self._mode))
            yield distinct.setdefault(used, used)


def _rules(recorded: Training | None) -> TrainerRules:
    training = recorded or Training()
    return TrainerRules(replace(training, options=training.options | _FOR_FINE_TUNING))
