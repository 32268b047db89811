"""Decide what each finished rollout brings to its group: a reward, rows, and a reason if not."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rollfit.core.packed import PackedRollout
from rollfit.core.record import Call, Rollout
from rollfit.training.options import finite
from rollfit.training.samples.episodes import mode_of
from rollfit.training.samples.rows import Entry, Row, merge_turns, minimal_row
from rollfit.training.samples.standing import Standing
from rollfit.training.samples.turns import Turn, is_cut, length_penalty
from rollfit.training.samples.verdicts import BY_REASON, rule_on, staleness


@dataclass(frozen=True, eq=False)
class Member:
    """One finished attempt. Without a reward it has no rows, and is not in its group."""

    rollout: Rollout  # without its calls
    calls: list[Call]  # for training, and not superseded
    sampled: int  # reply ids, of any call
    untrained: Counter[str]  # those that carry no loss, by reason
    counts: Counter[str]
    server_fault: bool
    staleness: int  # of its oldest turn
    reason: str | None  # why it was dropped, or carries no loss
    reward: float | None = None  # with the turns' rewards, and less any penalty
    rows: Sequence[Row] = ()
    turn_rewards: Sequence[tuple[int, float]] = ()  # of the turns that are in rows, by their place

    @property
    def trainable(self) -> bool:
        return any(row.trainable for row in self.rows)

    @property
    def dropped(self) -> bool:
        return is_drop(self.reason)

    def without_rows(self, reason: str) -> "Member":
        lost = Counter({reason: sum(row.loss_tokens for row in self.rows)})
        return replace(self, rows=(), untrained=self.untrained + lost, reason=self.reason or reason)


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
            untrained[verdict.reason] += turn.tokens
        strand = standing.strand_at.get(turn.position)
        if strand is None or turn.call.is_drop:
            counts["turns/other_model"] += verdict is BY_REASON["other_model"]
            continue
        counts.update(f"turns/{each.reason}" for each in found if each.is_optional)
        counts["turns/user_text_cut"] += "user_text_cut" in turn.call.notes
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
        sampled=sum(turn.tokens for turn in episode.turns),
        untrained=untrained,
        counts=counts,
        server_fault=standing.server_fault,
        staleness=max((staleness(turn, standing) for turn in own), default=0),
        reason=standing.refusal,
    )
    if leaves_its_group(standing):
        return replace(member, reason=standing.refusal or "no_reward")

    rows, too_wide, merge_counts = merge_turns(entries, standing)
    counts.update(merge_counts)
    counts["replies_cut"] = sum(is_cut(turn.choice) for turn in own)
    counts["turns_without_ids"] = reasons.count("ids_missing")
    counts["turns_masked"] = len(reasons) - counts["turns_without_ids"]
    counts["turns_too_wide"] = len(too_wide)
    untrained["too_wide"] = sum(entry.turn.tokens for entry in too_wide if entry.carries_loss)

    stated = episode.rollout.turn_rewards
    paid = [place for at, place in places.items() if standing.strand_at[at].kind == "main"]
    if len(paid) != len(stated):
        paid = list(places.values())
    in_rows = {entry.place for row in rows for entry in row.entries}
    by_place = zip(paid, stated, strict=False)
    placed = [(place, reward) for place, reward in by_place if reward and place in in_rows]
    counts["turn_rewards_mismatched"] = int(len(stated) not in (0, len(paid)))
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
