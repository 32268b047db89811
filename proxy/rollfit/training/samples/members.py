"""Decide what each finished rollout brings to its group: a reward, rows, and a reason if not."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace

from rollfit.core.errors import ConfigError
from rollfit.core.packed import PackedRollout
from rollfit.core.record import Call, Rollout
from rollfit.training.options import LOWEST, finite
from rollfit.training.samples.episodes import mode_of
from rollfit.training.samples.rows import Entry, Row, merge_turns, minimal_row
from rollfit.training.samples.standing import Standing
from rollfit.training.samples.turns import Turn, has_unknown_sampling, is_cut, length_penalty
from rollfit.training.samples.verdicts import BY_REASON, rule_on, staleness


@dataclass(frozen=True, eq=False)
class Member:
    """One finished attempt. Without a reward it has no rows, and is not in its group."""

    rollout: Rollout  # without its calls
    calls: list[Call]  # for training, and not superseded
    sampled: int  # tokens, of any call
    untrained: Counter[str]  # those that carry no loss, by reason
    counts: Counter[str]
    server_fault: bool
    staleness: int  # of its oldest turn
    reason: str | None  # why it was dropped, or carries no loss
    reward: float | None = None  # with the turns' rewards, and less any penalty
    rows: Sequence[Row] = ()
    turn_rewards: Sequence[tuple[int, float]] = ()  # of the turns that are in rows, by their place
    awaits_lowest: bool = False  # its agent died, and its reward lacks its step's lowest
    unselected: Sequence[int] = ()  # the positions of calls that a predicate refused
    weight_version: int | None = None  # against which its staleness was measured
    left_out_as: str | None = None  # the reason, if it has lost all its rows

    @property
    def trainable(self) -> bool:
        return any(row.trainable for row in self.rows)

    @property
    def dropped(self) -> bool:
        return is_drop(self.reason)

    def without_some_rows(self, reason: str, indexes: Container[int]) -> "Member":
        """It keeps its place in its group, as under a trainer that takes one row a rollout."""
        kept = [row for index, row in enumerate(self.rows) if index not in indexes]
        tokens = sum(row.loss_tokens for row in self.rows if row not in kept)
        return replace(self, rows=kept, untrained=self.untrained + Counter({reason: tokens}))

    def without_rows(self, reason: str) -> "Member":
        lost = Counter({reason: sum(row.loss_tokens for row in self.rows)})
        return replace(
            self,
            rows=(),
            untrained=self.untrained + lost,
            reason=self.reason or reason,
            left_out_as=self.left_out_as or reason,
        )


def is_validation(rollout: Rollout | PackedRollout) -> bool:
    """As the trainer stated it. Otherwise its calls tell, and a judge's have no say."""
    return mode_of(rollout) == "val"


def is_drop(reason: str | None) -> bool:
    """Whether a rollout's reason counts toward the drop rate. What the user chose does not."""
    if reason in BY_REASON:
        return BY_REASON[reason].is_drop
    return reason is not None


def drop_counts(members: Sequence[Member]) -> Counter[str]:
    return Counter(member.reason for member in members if member.reason and member.dropped)


def leaves_its_group(standing: Standing) -> bool:
    is_left_out = standing.server_fault and standing.options.server_faults == "leave_out"
    return is_left_out or standing.reward is None


def why_no_turns(standing: Standing) -> str:
    """The reason of a rollout that was not refused, and still has no turn of the policy's."""
    if standing.strands:
        return "ids_missing"
    if standing.other_models:
        return "other_model"
    return "no_calls"


def why_no_loss(reasons: Sequence[str], standing: Standing) -> str:
    """From its turns' reasons. What went wrong says more than what the user chose to leave out."""
    with_ids = [reason for reason in reasons if reason != "ids_missing"]
    if with_ids:
        return max(with_ids, key=is_drop)
    return why_no_turns(standing)


def lowest_reward(rewards: Iterable[float | None]) -> float:
    """For an agent that died, which must not do better than any that did not."""
    return min([0.0, *(reward for reward in rewards if reward is not None)])


def with_lowest_rewards(members: Sequence[Member]) -> list[Member]:
    """Settle `failure_reward="lowest"`, for each step on its own."""
    rewards: dict[tuple[str | None, int | None], list[float | None]] = {}
    for member in members:
        of_step = rewards.setdefault((member.rollout.run, member.rollout.step), [])
        if not member.awaits_lowest:
            of_step.append(member.reward)
    lowest = {step: lowest_reward(of_step) for step, of_step in rewards.items()}

    def settled(member: Member) -> Member:
        if not member.awaits_lowest or member.reward is None:
            return member
        reward = member.reward + lowest[member.rollout.run, member.rollout.step]
        return replace(member, reward=finite(reward, "A reward"), awaits_lowest=False)

    return list(map(settled, members))


def make_member(standing: Standing) -> Member:
    episode = standing.episode
    counts = _call_counts(standing)
    untrained: Counter[str] = Counter()
    places = _places(standing)
    own: list[Turn] = []  # the policy's replies to its agent
    reasons: list[str] = []
    entries = []
    for turn in episode.turns:
        verdict, found = rule_on(turn, standing)
        if verdict is not None:
            untrained[verdict.reason] += turn.tokens + turn.hidden_tokens
        else:
            untrained["ids_missing"] += turn.hidden_tokens
            untrained["past_stop"] += turn.tokens - turn.seen_tokens
        strand = standing.strand_at.get(turn.position)
        if strand is None or turn.call.is_drop:
            counts["turns/other_model"] += verdict is BY_REASON["other_model"]
            continue
        counts.update(f"turns/{each.reason}" for each in found if each.is_optional)
        counts["turns/user_text_cut"] += "user_text_cut" in turn.call.notes
        counts["turns/unknown_sampling"] += has_unknown_sampling(turn.call)
        if verdict is not None:
            reasons.append(verdict.reason)
        if verdict is None or verdict.in_row:
            assert turn.prompt is not None and turn.end is not None
            place = places[turn.position]
            entries.append(Entry(turn, place, turn.prompt, turn.end, verdict is None, strand.kind))
        own.append(turn)

    member = Member(
        rollout=episode.rollout,
        calls=[episode.calls[position] for position in episode.live()],
        sampled=sum(turn.tokens + turn.hidden_tokens for turn in episode.turns),
        untrained=untrained,
        counts=counts,
        server_fault=standing.server_fault,
        staleness=max((staleness(turn, standing) for turn in own), default=0),
        reason=standing.refusal,
        weight_version=standing.weight_version,
        unselected=[at for at, strand in standing.strand_at.items() if not strand.is_selected],
    )
    if leaves_its_group(standing):
        return replace(member, reason=standing.refusal or "no_reward")

    rows, too_wide, merge_counts = merge_turns(entries, standing)
    counts.update(merge_counts)
    counts["replies_cut"] = sum(is_cut(turn.choice) for turn in own)
    counts["turns_without_ids"] = reasons.count("ids_missing")
    counts["turns_masked"] = len(reasons) - counts["turns_without_ids"]
    counts["turns_too_wide"] = len(too_wide)
    untrained["too_wide"] = sum(entry.loss_tokens for entry in too_wide)

    stated = episode.rollout.turn_rewards
    paid = _paid_places(standing, places)
    in_rows = {entry.place for row in rows for entry in row.entries}
    by_place = zip(paid or (), stated, strict=False)
    placed = [(place, reward) for place, reward in by_place if reward and place in in_rows]
    counts["turn_rewards_mismatched"] = int(bool(stated) and paid is None)
    counts["turn_rewards_unplaced"] = sum(map(bool, stated)) - len(placed)

    reason = standing.refusal
    if reason is None and not any(row.trainable for row in rows):
        reason = "too_wide" if untrained["too_wide"] else why_no_loss(reasons, standing)
    return replace(
        member,
        reason=reason,
        reward=_whole_reward(standing, own),
        rows=rows or [minimal_row(standing.options.pad_token_id)],
        turn_rewards=placed,
        awaits_lowest=(
            standing.given_reward == "failure_reward" and standing.options.failure_reward == LOWEST
        ),
    )


def _paid_places(standing: Standing, places: dict[int, int]) -> list[int] | None:
    """Those that its turn rewards are for: the main conversation's, or all. None if neither fit."""
    main = [place for at, place in places.items() if standing.strand_at[at].kind == "main"]
    every = list(places.values())
    rollout = standing.episode.rollout
    stated = len(rollout.turn_rewards)
    if stated == len(main):
        return main
    has_died_early = rollout.reward is None and stated < len(every)
    return every if stated == len(every) or has_died_early else None


def check_turn_rewards(standing: Standing) -> None:
    """Raises ConfigError if they cannot be put on its turns."""
    stated = len(standing.episode.rollout.turn_rewards)
    places = _places(standing)
    if stated and _paid_places(standing, places) is None:
        raise ConfigError(
            f"turn_rewards has {stated} entries, and the policy answered {len(places)} calls. Give "
            "one entry, or None, for each of them, or for each in the main conversation."
        )


def _places(standing: Standing) -> dict[int, int]:
    """By position, the places of the calls for which the agent got a reply, as it would count."""
    calls = standing.episode.calls
    own = sorted(standing.strand_at)
    answered = [at for at in own if calls[at].placeholder or not calls[at].is_drop]
    return {position: place for place, position in enumerate(answered)}


def _call_counts(standing: Standing) -> Counter[str]:
    counts = Counter(f"conversations/{strand.kind}" for strand in standing.strands)
    counts["calls_superseded"] = len(standing.episode.superseded)
    counts["calls_late"] = standing.episode.rollout.late_calls
    if standing.given_reward:
        counts[f"{standing.given_reward}s"] = 1
    return counts


def _whole_reward(standing: Standing, own: Sequence[Turn]) -> float:
    rollout = standing.episode.rollout
    assert standing.reward is not None
    name = f"The reward of rollout {rollout.rollout_id!r}"
    reward = finite(standing.reward, name)
    for turn_reward in filter(None, rollout.turn_rewards):
        reward += finite(turn_reward, f"A turn reward of rollout {rollout.rollout_id!r}")
    if standing.options.cut_replies == "penalize":
        selected = [turn for turn in own if standing.strand_at[turn.position].is_selected]
        reward -= max((length_penalty(turn, standing.options) for turn in selected), default=0.0)
    return finite(reward, name)
