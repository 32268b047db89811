"""Ask the trainer's own code what a batch made of a rollout.

Outside `export`, no other file of `review` knows how `training.samples` reaches its verdicts.

A batch holds a whole step at once. Here the same code runs on one rollout at a time, so that a step
of any size fits in memory. That works because a rollout's verdicts depend on only two things
outside it: the options that the trainer recorded with the step, which `TrainerRules` holds, and
which model is the step's policy, which `find_other_model_calls` works out.
"""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from rollfit.core.packed import PackedChoice, PackedRollout
from rollfit.core.record import Call, Choice, Image, Link, Rollout
from rollfit.core.step import Training, name_of
from rollfit.episode.tree import ROOT, TokenTree
from rollfit.review.reading.images import by_mark, marked, shared_with_images
from rollfit.review.reading.summary import ModelCall, ModelsUsed, RolloutSummary, is_one_model
from rollfit.store.browser import CalledModel
from rollfit.training.options import ANY_OPTIONS, BatchOptions
from rollfit.training.samples.facts import RolloutFacts, facts_of
from rollfit.training.samples.groups import advantages
from rollfit.training.samples.ledger import Ledger, ledger_of
from rollfit.training.samples.metrics import score_means, validation_metrics
from rollfit.training.samples.packing import mode_of
from rollfit.training.samples.policy import Policy
from rollfit.training.samples.sample import score_validation
from rollfit.training.samples.scoring import ScoredRollout, lowest_reward, score_rollout
from rollfit.training.samples.trajectory import Trajectory, read_trajectory
from rollfit.training.samples.turns import ID, LOGPROB, Turn
from rollfit.training.samples.verdicts import VERDICTS, remedy_for, rule_on

# The rest of `review` uses these as they are.
__all__ = ["ID", "VERDICTS", "Ledger", "lowest_reward", "mode_of", "remedy_for", "score_means"]

_ANY_WIDTH = 2**31 - 1
ANY_WIDTHS = {"max_prompt_tokens": _ANY_WIDTH, "max_response_tokens": _ANY_WIDTH}
_KNOWN_OPTIONS = {field.name for field in dataclasses.fields(BatchOptions)}


class TrainerRules:
    """What the trainer recorded in one store about a step. With no record, the default options."""

    def __init__(self, training: Training | None = None) -> None:
        self.training = training or Training()
        stated: dict[str, Any] = ANY_WIDTHS | self.training.options
        known = {name: stated[name] for name in stated.keys() & _KNOWN_OPTIONS}
        self.options = BatchOptions(**known)

    def is_taken(self, rollout: Rollout) -> bool:
        """False for a rollout that the trainer did without, such as one that finished too late."""
        return self.training.taken is None or _name(rollout) in self.training.taken

    def advantages(self, group: Sequence[RolloutSummary]) -> Sequence[float | None]:
        """Those that the trainer computed itself, if it recorded any. Otherwise a batch's."""
        if (recorded := self.training.advantages) is not None:
            return [recorded.get(_name(summary)) for summary in group]
        rewards = [summary.reward for summary in group if summary.reward is not None]
        return list(advantages(rewards, self.options.normalize_std))

    def facts_of(self, trajectory: Trajectory, other_model_calls: frozenset[int]) -> RolloutFacts:
        options = self.options
        # A predicate cannot be stored, so the trainer recorded which calls its own refused.
        if positions := self.training.unselected.get(_name(trajectory.rollout)):
            refused = {call.id for at, call in enumerate(trajectory.calls) if at in positions}
            options = dataclasses.replace(
                options, conversations=lambda conversation: conversation.calls[0].id not in refused
            )
        return facts_of(trajectory, options, other_model_calls, None)

    def left_out_rows(self, rollout: Rollout) -> tuple[str | None, list[int] | None]:
        """Why rows of a rollout did not reach the trainer, and their indexes or None for all."""
        return self.training.left_out.get(_name(rollout), (None, None))


def _name(rollout: Rollout | RolloutSummary) -> str:
    return name_of(rollout.rollout_id, rollout.attempt_id)


# A rollout's totals


def with_training_verdicts(
    summary: RolloutSummary,
    packed: PackedRollout,
    rules: TrainerRules,
    other_model_calls: frozenset[int],
) -> RolloutSummary:
    """Fill in all that a batch says of a training rollout, but for its advantage."""
    if not rules.is_taken(packed.rollout):
        return replace(summary, is_taken=False, reason="not_taken")
    trajectory = read_trajectory(packed)
    scored = score_rollout(rules.facts_of(trajectory, other_model_calls))
    scored = _without_left_out_rows(scored, rules)
    ledger = ledger_of([scored])
    return replace(
        summary,
        reward=summary.reward if scored.reward is None else scored.reward,
        is_failed_try=scored.is_failed_try,
        is_drop=scored.dropped,
        is_truncated=any(call.outcome == "truncated" for call in scored.calls),
        sampled=ledger.sampled,
        is_in_group=scored.reward is not None,
        reason=scored.reason,
        trained=ledger.trained,
        untrained=tuple((reason, tokens) for reason, tokens in ledger.untrained.items() if tokens),
        models_used=models_used_by(trajectory),
        other_model_calls=other_model_calls,
        above_lowest=scored.reward if scored.awaits_lowest else None,
    )


def _without_left_out_rows(scored: ScoredRollout, rules: TrainerRules) -> ScoredRollout:
    reason, indexes = rules.left_out_rows(scored.rollout)
    if reason is None:
        return scored
    if indexes is None:
        return scored.without_rows(reason)
    return scored.without_some_rows(reason, indexes)


def scored_alone(packed: PackedRollout, rules: TrainerRules) -> ScoredRollout:
    """For its reward, which is None if it leaves its group. Validation is judged as training is."""
    return score_rollout(rules.facts_of(read_trajectory(packed, mode_of(packed)), frozenset()))


def with_validation_verdicts(summary: RolloutSummary, packed: PackedRollout) -> RolloutSummary:
    (scored,) = score_validation([packed], ANY_OPTIONS)
    metrics = validation_metrics([scored])
    is_drop = bool(metrics["rollfit/val/dropped"])
    return replace(
        summary,
        reward=metrics.get("rollfit/val/reward/mean"),  # a failed try has none
        is_failed_try=scored.is_failed_try,
        is_drop=is_drop,
        reason=scored.reason if is_drop else None,
        is_truncated=bool(metrics["rollfit/val/truncated"]),
        sampled=sum(each.call.reply_tokens for each in packed.calls),
    )


# Which model is the policy


def find_other_model_calls(
    step: Sequence[ModelsUsed], policy_name: str | None
) -> dict[ModelsUsed, frozenset[int]]:
    """For each training rollout of a step, the positions of its calls to other models.

    `policy_name` is the batch option `model`. In most steps every call names the same model, and
    there is nothing to decide.
    """
    distinct = set(step)
    models = {model for used in distinct for model in used.models()}
    models.add(CalledModel(policy_name, None, False))
    if is_one_model(models):
        return dict.fromkeys(distinct, frozenset())
    trajectories = {used: _trajectory_with_only(used) for used in distinct}
    policy = Policy([trajectories[used] for used in step], policy_name)
    return {used: policy.others_in(trajectory) for used, trajectory in trajectories.items()}


def models_used_by(trajectory: Trajectory) -> ModelsUsed:
    threads = {position: trajectory.links[position].thread for position in trajectory.live()}
    calls = tuple(
        ModelCall(
            CalledModel(call.model, call.base_model, call.is_adapter),
            is_served=call.placeholder or not call.is_drop,
            is_live=position in threads,
            thread=threads.get(position),
        )
        for position, call in enumerate(trajectory.calls)
    )
    return ModelsUsed(trajectory.rollout.model, calls)


def _trajectory_with_only(used: ModelsUsed) -> Trajectory:
    """The reverse of `models_used_by`: a trajectory with just the fields that `Policy` reads."""
    records = {call: _record_with_only(call) for call in set(used.calls)}
    calls = [records[call] for call in used.calls]
    links = {
        position: Link(position=position, thread=call.thread)
        for position, call in enumerate(used.calls)
        if call.is_live
    }
    rollout = Rollout(rollout_id="", model=used.opened_with)
    return Trajectory(rollout, calls, [], TokenTree(), links, frozenset())


def _record_with_only(call: ModelCall) -> Call:
    name, base, is_adapter = call.model
    is_drop = not call.is_served
    return Call(id="", model=name, base_model=base, is_adapter=is_adapter, is_drop=is_drop)


# A rollout's calls, one by one


class JudgedReply(NamedTuple):
    choice: Choice
    ids: list[int]
    logprobs: list[float] | None
    no_loss: str | None  # the reason, if it carries none
    row: int | None  # which of its rollout's rows has it, counted from 1


class ComparedPrompt(NamedTuple):
    """A prompt beside the earlier prompt and reply that it builds on, as packed ids.

    Each image has its mark in place of its ids: see images.py.
    """

    shared_start: int  # ids with which both begin, up to the first message that differs
    earlier_rest: bytes
    rest: bytes
    images: Mapping[int, Image] = {}  # by the mark


class JudgedCalls:
    """What a batch makes of each call of a rollout. A call is named by its position, from 0."""

    def __init__(
        self,
        packed: PackedRollout,
        rules: TrainerRules,
        other_model_calls: frozenset[int],
        in_no_batch: str | None,
    ) -> None:
        """`in_no_batch` is the reason, if the rollout as a whole is not trained on."""
        self._packed = packed
        self._in_no_batch = in_no_batch
        self._trajectory = read_trajectory(packed, mode_of(packed))
        self._facts = rules.facts_of(self._trajectory, other_model_calls)
        self._turns: dict[int, list[Turn]] = {}  # by position, one for each reply of the call
        for turn in self._trajectory.turns:
            self._turns.setdefault(turn.position, []).append(turn)

        self.conversations = self._name_conversations()  # by position
        self.turn_rewards: dict[int, float] = {}  # by position
        self._rows: dict[Turn, int] = {}
        self._left_out: dict[Turn, str] = {}
        if in_no_batch is None:
            self._find_rows(rules)

    def call(self, position: int) -> Call:
        """With its whole lists of media."""
        return self._trajectory.calls[position]

    def parent(self, position: int) -> int | None:
        """The call that this one builds on."""
        link = self._trajectory.links.get(position)
        return link.parent if link else None

    def repeated(self, position: int) -> int | None:
        """The first call that had the same history as this one."""
        link = self._trajectory.links.get(position)
        return link.repeats if link else None

    def has_reply(self, position: int) -> bool:
        """Whether the call's request holds the reply of the one that it builds on."""
        link = self._trajectory.links.get(position)
        return link is not None and link.has_reply

    def has_prompt(self, position: int) -> bool:
        """Whether the ids of its prompt are known."""
        return any(turn.prompt for turn in self._turns.get(position, ()))

    def has_ids(self, position: int) -> bool:
        return any(turn.tokens or turn.prompt for turn in self._turns.get(position, ()))

    def no_loss(self, position: int) -> str | None:
        """The reason, if none of the call's replies carries loss."""
        reasons = [self._no_loss(turn) for turn in self._turns.get(position, ())]
        if reasons:
            return reasons[0] if all(reasons) else None
        call = self._packed.calls[position].call
        if not call.is_drop:
            return "ids_missing"
        return "placeholder" if call.placeholder else "fragment"

    def prompts(
        self, position: int, starts: Collection[int], *, whole: bool
    ) -> Iterator[tuple[ComparedPrompt, list[JudgedReply]]]:
        """Each prompt of a call with its replies. With `whole`, it is compared with nothing.

        `starts` are the ids with which a message begins.
        """
        packed = self._packed.calls[position]
        by_prompt: dict[int | None, list[JudgedReply]] = {}
        if packed.call.placeholder:
            choices = packed.call.choices
            by_prompt[None] = [JudgedReply(each, [], None, "placeholder", None) for each in choices]
        else:
            for turn, arrays in zip(self._turns.get(position, ()), packed.choices, strict=True):
                by_prompt.setdefault(turn.prompt, []).append(self._reply(turn, arrays))
        earlier = [] if whole else self._earlier_turns(position)
        images = self.call(position).images
        for prompt, replies in by_prompt.items():
            yield self._compare(prompt, images, earlier, starts), replies

    def _name_conversations(self) -> dict[int, str]:
        names: dict[int, str] = {}
        sides = 0
        for conversation in self._facts.conversations:
            name: str = conversation.kind
            if name == "side":
                sides += 1
                name = f"side {sides}"
            names |= dict.fromkeys(conversation.positions, name)
        names |= dict.fromkeys(self._facts.other_models, "other model")
        return names | dict.fromkeys(self._trajectory.superseded, "superseded")

    def _find_rows(self, rules: TrainerRules) -> None:
        scored = score_rollout(self._facts)
        rewards = dict(scored.turn_rewards)
        reason, indexes = rules.left_out_rows(scored.rollout)
        for index, row in enumerate(scored.rows):
            for entry in row.entries:
                self._rows[entry.turn] = index + 1
                if reason and (indexes is None or index in indexes):
                    self._left_out[entry.turn] = reason
                if entry.place in rewards:
                    self.turn_rewards[entry.turn.position] = rewards[entry.place]

    def _no_loss(self, turn: Turn) -> str | None:
        if self._in_no_batch:
            return self._in_no_batch
        if verdict := rule_on(turn, self._facts).verdict:
            return verdict.reason
        if turn not in self._rows:
            return "too_wide"
        return self._left_out.get(turn)

    def _reply(self, turn: Turn, arrays: PackedChoice) -> JudgedReply:
        ids = np.frombuffer(arrays.token_ids or b"", ID).tolist()
        logprobs = np.frombuffer(turn.logprobs, LOGPROB).tolist() if turn.logprobs else None
        return JudgedReply(turn.choice, ids, logprobs, self._no_loss(turn), self._rows.get(turn))

    def _earlier_turns(self, position: int) -> list[Turn]:
        """Those of the nearest ancestor that has ids."""
        parent = self.parent(position)
        while parent is not None:
            if turns := [turn for turn in self._turns.get(parent, ()) if turn.end]:
                return turns
            parent = self.parent(parent)
        return []

    def _compare(
        self,
        prompt: int | None,
        images: Sequence[Image],
        earlier_turns: list[Turn],
        starts: Collection[int],
    ) -> ComparedPrompt:
        """The shared start is never read, or a rollout would take the square of its length."""
        if not prompt:
            return ComparedPrompt(0, b"", b"")
        tree = self._trajectory.tree
        ends = [ROOT, *(turn.end for turn in earlier_turns if turn.end)]
        shared, earlier = max((tree.shared(end, prompt), end) for end in ends)
        earlier_images = earlier_turns[0].call.images if earlier_turns else ()
        shared = shared_with_images(shared, earlier_images, images)
        if starts and shared < tree.length(earlier):
            shared = self._message_start(earlier, shared, starts)
        earlier_rest = marked(tree.read(earlier, shared), shared, earlier_images)
        rest = marked(tree.read(prompt, shared), shared, images)
        return ComparedPrompt(shared, earlier_rest, rest, by_mark([*earlier_images, *images]))

    def _message_start(self, node: int, stop: int, starts: Collection[int]) -> int:
        """Where the last message before `stop` begins. It looks ever further back."""
        start = stop
        while start:
            start = max(0, stop - 4 * (stop - start) - 256)
            ids = np.frombuffer(self._trajectory.tree.read(node, start), ID)[: stop - start]
            if found := np.flatnonzero(np.isin(ids, list(starts))).tolist():
                return start + int(found[-1])
        return 0
