"""Decide what each finished rollout brings to its group: a reward, rows, and a reason if not."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field, replace

from rollfit.core.errors import ConfigError
from rollfit.core.record import Call, Rollout
from rollfit.training.options import LOWEST, finite
from rollfit.training.samples.facts import RolloutFacts
from rollfit.training.samples.responses import overlong_penalty
from rollfit.training.samples.rows import Row, RowEntry, merge_turns, minimal_row
from rollfit.training.samples.turns import Turn, has_unknown_sampling, is_cut, length_penalty
from rollfit.training.samples.verdicts import BY_REASON, DROP_REASONS, rule_on


@dataclass(frozen=True, eq=False)
class ScoredRollout:
    """What one finished attempt brings to its group.

    Without a reward it has no rows, and is not in its group.
    """

    rollout: Rollout  # without its calls
    calls: list[Call]  # the agent's, less those that were superseded
    sampled: int  # the tokens of all its replies, a judge's included
    untrained: Counter[str]  # the sampled tokens that carry no loss, by reason
    counts: Counter[str]  # its part of the batch's metrics
    server_fault: bool
    staleness: int  # of its oldest turn
    reason: str | None  # why it was dropped, or carries no loss
    reward: float | None = None  # with the turns' rewards, and less any penalty
    rows: Sequence[Row] = ()
    turn_rewards: Sequence[tuple[int, float]] = ()  # of the turns that are in rows, by their place
    awaits_lowest: bool = False  # its agent died, and the step's lowest reward is yet to be added
    unselected: Sequence[int] = ()  # the positions of calls that a predicate refused
    weight_version: int | None = None  # against which its staleness was measured
    left_out_as: str | None = None  # the reason, if it has lost all its rows
    failed_tries: Sequence["ScoredRollout"] = ()  # which a plug-in has replaced with this one

    @property
    def is_failed_try(self) -> bool:
        """Whether a fault that was not the policy's took it out of its group."""
        is_faulted = self.server_fault or self.rollout.ending == "environment_fault"
        return is_faulted and self.reward is None

    @property
    def trainable(self) -> bool:
        return any(row.trainable for row in self.rows)

    @property
    def dropped(self) -> bool:
        return is_drop(self.reason)

    def without_some_rows(self, reason: str, indexes: Container[int]) -> "ScoredRollout":
        """A copy that lacks the rows at `indexes`, whose tokens are counted under `reason`."""
        kept = [row for index, row in enumerate(self.rows) if index not in indexes]
        tokens = sum(row.loss_tokens for row in self.rows if row not in kept)
        return replace(self, rows=kept, untrained=self.untrained + Counter({reason: tokens}))

    def without_rows(self, reason: str) -> "ScoredRollout":
        """A copy with no rows, whose tokens are counted under `reason`. It keeps its reward."""
        lost = Counter({reason: sum(row.loss_tokens for row in self.rows)})
        return replace(
            self,
            rows=(),
            untrained=self.untrained + lost,
            reason=self.reason or reason,
            left_out_as=self.left_out_as or reason,
        )


def tries_of(rollouts: Iterable[ScoredRollout]) -> list[ScoredRollout]:
    """The rollouts, each after the failed tries that it replaced."""
    return [each for scored in rollouts for each in (*scored.failed_tries, scored)]


def is_drop(reason: str | None) -> bool:
    """Whether a rollout's reason counts toward the drop rate."""
    return reason in DROP_REASONS


def drop_counts(rollouts: Sequence[ScoredRollout]) -> Counter[str]:
    return Counter(scored.reason for scored in rollouts if scored.reason and scored.dropped)


def leaves_its_group(facts: RolloutFacts) -> bool:
    is_left_out = facts.server_fault and facts.options.server_faults == "leave_out"
    return is_left_out or facts.reward is None


def why_no_turns(facts: RolloutFacts) -> str:
    """The reason of a rollout that was not refused, and still has no turn of the policy's."""
    if facts.conversations:
        return "ids_missing"
    if facts.other_models:
        return "other_model"
    return "no_calls"


def why_no_loss(reasons: Sequence[str], facts: RolloutFacts) -> str:
    """A rollout's reason for carrying no loss, from those of its turns.

    A reason that says what went wrong is preferred to one that the user chose.
    """
    with_ids = [reason for reason in reasons if reason != "ids_missing"]
    if with_ids:
        return max(with_ids, key=is_drop)
    return why_no_turns(facts)


def lowest_reward(rewards: Iterable[float | None]) -> float:
    """The reward for an agent that died: no higher than 0, or than any of `rewards`."""
    return min([0.0, *(reward for reward in rewards if reward is not None)])


def with_lowest_rewards(rollouts: Sequence[ScoredRollout]) -> list[ScoredRollout]:
    """Settle `failure_reward="lowest"`, for each step on its own."""
    rewards: dict[tuple[str | None, int | None], list[float | None]] = {}
    for scored in rollouts:
        of_step = rewards.setdefault((scored.rollout.run, scored.rollout.step), [])
        if not scored.awaits_lowest:
            of_step.append(scored.reward)
    lowest = {step: lowest_reward(of_step) for step, of_step in rewards.items()}

    def settled(scored: ScoredRollout) -> ScoredRollout:
        if not scored.awaits_lowest or scored.reward is None:
            return scored
        reward = scored.reward + lowest[scored.rollout.run, scored.rollout.step]
        return replace(scored, reward=finite(reward, "A reward"), awaits_lowest=False)

    return list(map(settled, rollouts))


@dataclass
class _Tally:
    """What the verdicts on a rollout's turns add up to."""

    own: list[Turn] = field(default_factory=list)  # the policy's replies to its agent
    reasons: list[str] = field(default_factory=list)  # of those among them that carry no loss
    entries: list[RowEntry] = field(default_factory=list)  # those that a row may hold
    untrained: Counter[str] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)


def score_rollout(facts: RolloutFacts) -> ScoredRollout:
    """Rule on each turn, merge those that rows can hold, and work out the whole reward."""
    trajectory = facts.trajectory
    places = _places(facts)
    tally = _rule_on_turns(facts, places)
    counts, untrained = tally.counts, tally.untrained
    unselected = [at for at, each in facts.conversation_at.items() if not each.is_selected]
    scored = ScoredRollout(
        rollout=trajectory.rollout,
        calls=[trajectory.calls[position] for position in trajectory.live()],
        sampled=trajectory.sampled_tokens,
        untrained=untrained,
        counts=counts,
        server_fault=facts.server_fault,
        staleness=max((turn.staleness(facts.weight_version) for turn in tally.own), default=0),
        reason=facts.refusal,
        weight_version=facts.weight_version,
        unselected=unselected,
    )
    if leaves_its_group(facts):
        return replace(scored, reason=facts.refusal or "no_reward")

    rows, too_wide, merge_counts = merge_turns(tally.entries, facts)
    counts.update(merge_counts)
    counts["replies_cut"] = sum(is_cut(turn.choice) for turn in tally.own)
    counts["turns_without_ids"] = tally.reasons.count("ids_missing")
    counts["turns_masked"] = len(tally.reasons) - counts["turns_without_ids"]
    counts["turns_too_wide"] = len(too_wide)
    untrained["too_wide"] = sum(entry.loss_tokens for entry in too_wide)

    stated = trajectory.rollout.turn_rewards
    paid = _paid_places(facts, places)
    in_rows = {entry.place for row in rows for entry in row.entries}
    by_place = zip(paid or (), stated, strict=False)
    placed = [(place, reward) for place, reward in by_place if reward and place in in_rows]
    counts["turn_rewards_mismatched"] = int(bool(stated) and paid is None)
    counts["turn_rewards_unplaced"] = sum(map(bool, stated)) - len(placed)

    reason = facts.refusal
    counts["over_limit"] = int(reason == "over_limit")
    if reason in (None, "over_limit") and not any(row.trainable for row in rows):
        reason = "too_wide" if untrained["too_wide"] else why_no_loss(tally.reasons, facts)
    reward = _whole_reward(facts, tally.own)
    cut_reward = facts.options.cut_rollout_reward
    if facts.is_cut and cut_reward is not None:
        # A crash must not earn more for following a cut.
        reward = min(reward, cut_reward) if facts.given_reward else float(cut_reward)
        placed = []
    got_failure_reward = facts.given_reward == "failure_reward"
    return replace(
        scored,
        reason=reason,
        reward=reward,
        rows=rows or [minimal_row(facts.options.pad_token_id)],
        turn_rewards=placed,
        awaits_lowest=got_failure_reward and facts.options.failure_reward == LOWEST,
    )


def _rule_on_turns(facts: RolloutFacts, places: dict[int, int]) -> _Tally:
    tally = _Tally(counts=_call_counts(facts))
    tally.untrained["resent"] = facts.trajectory.wasted_tokens
    for turn in facts.trajectory.turns:
        verdict, found = rule_on(turn, facts)
        if verdict is not None:
            tally.untrained[verdict.reason] += turn.tokens + turn.hidden_tokens
        else:
            tally.untrained["ids_missing"] += turn.hidden_tokens
            tally.untrained["past_stop"] += turn.tokens - turn.seen_tokens

        conversation = facts.conversation_at.get(turn.position)
        if conversation is None or turn.call.is_drop:
            tally.counts["turns/other_model"] += verdict is BY_REASON["other_model"]
            continue
        tally.own.append(turn)
        tally.counts.update(f"turns/{each.reason}" for each in found if each.is_optional)
        tally.counts["turns/user_text_cut"] += "user_text_cut" in turn.call.notes
        tally.counts["turns/unknown_sampling"] += has_unknown_sampling(turn.call)
        if verdict is not None:
            tally.reasons.append(verdict.reason)
        if verdict is None or verdict.in_row:
            assert turn.prompt is not None and turn.end is not None
            place = places[turn.position]
            carries_loss = verdict is None
            entry = RowEntry(turn, place, turn.prompt, turn.end, carries_loss, conversation.kind)
            tally.entries.append(entry)
    return tally


def _paid_places(facts: RolloutFacts, places: dict[int, int]) -> list[int] | None:
    """The places of the turns that the rollout's turn rewards belong to, or None if none fit.

    A trainer may give one for each reply in the main conversation, or one for every reply. An agent
    that died may have given fewer.
    """
    main = [place for at, place in places.items() if facts.conversation_at[at].kind == "main"]
    every = list(places.values())
    rollout = facts.trajectory.rollout
    stated = len(rollout.turn_rewards)
    if stated == len(main):
        return main
    has_died_early = rollout.reward is None and stated < len(every)
    return every if stated == len(every) or has_died_early else None


def check_turn_rewards(facts: RolloutFacts) -> None:
    """Raise ConfigError if the rollout's turn rewards do not match its turns."""
    stated = len(facts.trajectory.rollout.turn_rewards)
    places = _places(facts)
    if stated and _paid_places(facts, places) is None:
        raise ConfigError(
            f"turn_rewards has {stated} entries, and the policy answered {len(places)} calls. Give "
            "one entry, or None, for each of them, or for each in the main conversation."
        )


def _places(facts: RolloutFacts) -> dict[int, int]:
    """Number the replies that the agent got, from 0. The keys are their calls' positions.

    If the second of three calls failed, this is {0: 0, 2: 1}.
    """
    calls = facts.trajectory.calls
    own = sorted(facts.conversation_at)
    answered = [at for at in own if calls[at].placeholder or not calls[at].is_drop]
    return {position: place for place, position in enumerate(answered)}


def _call_counts(facts: RolloutFacts) -> Counter[str]:
    counts = Counter(f"conversations/{conversation.kind}" for conversation in facts.conversations)
    counts["calls_superseded"] = len(facts.trajectory.superseded)
    counts["calls_late"] = facts.trajectory.rollout.late_calls
    if facts.given_reward:
        counts[f"{facts.given_reward}s"] = 1
    return counts


def _whole_reward(facts: RolloutFacts, own: Sequence[Turn]) -> float:
    rollout = facts.trajectory.rollout
    assert facts.reward is not None
    name = f"The reward of rollout {rollout.rollout_id!r}"
    reward = finite(facts.reward, name)
    for turn_reward in filter(None, rollout.turn_rewards):
        reward += finite(turn_reward, f"A turn reward of rollout {rollout.rollout_id!r}")
    if facts.options.penalty_limit is not None:
        reward -= overlong_penalty(facts, facts.options.penalty_limit)
    elif facts.options.cut_replies == "penalize":
        selected = [turn for turn in own if facts.conversation_at[turn.position].is_selected]
        reward -= max((length_penalty(turn, facts.options) for turn in selected), default=0.0)
    return finite(reward, name)
