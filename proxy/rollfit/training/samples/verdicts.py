"""The table that says of each sampled turn whether it carries loss, and if not, why.

Nothing else may take loss from a turn. The first line that applies, and that its option does not
turn off, gives the reason. The last four lines are applied later, by what builds rows, groups and
a trainer's layout. docs/training.md has the same table in words.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rollfit.training.samples.standing import Standing
from rollfit.training.samples.turns import Turn, has_other_sampling, is_cut, versions_of

Test = Callable[[Turn, Standing], bool]


def _always(_turn: Turn, _standing: Standing) -> bool:
    return True


def _later(_turn: Turn, _standing: Standing) -> bool:
    return False


class Verdict(NamedTuple):
    reason: str
    applies: Test
    masks: Test = _always  # whether the options let it take the loss
    in_row: bool = False  # the turn stays in its row, masked; otherwise it gives no token
    is_drop: bool = True  # a rollout that it leaves with no loss counts toward the drop rate
    option: str | None = None  # one that is None until the user states it: see checks.py

    @property
    def is_optional(self) -> bool:
        return self.masks is not _always


def _unless_kept(option: str) -> Test:
    return lambda _, standing: getattr(standing.options, option) != "keep"


def _wrong(
    reason: str, applies: Test, option: str, *, in_row: bool = False, is_drop: bool = True
) -> Verdict:
    """For turns that would train wrongly. They have no loss until that option says "keep"."""
    return Verdict(reason, applies, _unless_kept(option), in_row, is_drop, option)


def _noted(note: str) -> Test:
    return lambda turn, _: note in turn.call.notes


def _in_conversation(kind: str) -> Test:
    def applies(turn: Turn, standing: Standing) -> bool:
        strand = standing.strand_at.get(turn.position)
        return strand is not None and strand.kind == kind

    return applies


def _is_not_selected(turn: Turn, standing: Standing) -> bool:
    strand = standing.strand_at.get(turn.position)
    return strand is not None and not strand.is_selected


def _has_unknown_token(turn: Turn, standing: Standing) -> bool:
    size = standing.options.vocab_size
    is_past_the_end = size is not None and turn.highest_id >= size
    return is_past_the_end or turn.lowest_id < 0 or "unknown_token" in turn.call.notes


def _masks_unknown_token(turn: Turn, standing: Standing) -> bool:
    return standing.options.unknown_tokens != "keep" or turn.lowest_id < 0


def _has_raw_logprobs(turn: Turn, standing: Standing) -> bool:
    return standing.options.logprobs and "raw_logprobs" in turn.call.notes


def _saw_cut_task(turn: Turn, standing: Standing) -> bool:
    if standing.options.cut_tasks == "mask_rollout":
        return standing.saw_cut_task
    return turn.call.task_cut


def _is_stale(turn: Turn, standing: Standing) -> bool:
    return staleness(turn, standing) > (standing.options.max_staleness or 0)


def staleness(turn: Turn, standing: Standing) -> int:
    """How many versions its weights are behind the trainer's. 0 where that is not known."""
    known = [version for version in versions_of(turn.call) if version is not None]
    if not known or standing.weight_version is None:
        return 0
    return max(0, standing.weight_version - min(known))


VERDICTS = (
    # Not the policy's reply to its agent.
    Verdict("judge", lambda turn, _: turn.call.mode in ("judge", "val")),
    Verdict("unknown_mode", lambda turn, _: turn.call.mode != "train"),
    Verdict("superseded", lambda turn, standing: turn.position in standing.episode.superseded),
    Verdict("fragment", lambda turn, _: turn.call.is_drop),
    _wrong("other_model", lambda turn, it: turn.position in it.other_models, "other_models"),
    # Its rollout is in no group.
    Verdict("cancelled", lambda _, standing: standing.is_cancelled, is_drop=False),
    Verdict("server_fault", lambda _, it: it.server_fault, _unless_kept("server_faults")),
    Verdict("no_reward", lambda _, standing: standing.reward is None),
    # No row can hold it. Even masked, an unknown id or a missing image breaks the forward pass.
    Verdict("ids_missing", lambda turn, _: turn.end is None),
    Verdict("unknown_token", _has_unknown_token, _masks_unknown_token, option="unknown_tokens"),
    _wrong("saw_media", _noted("saw_media"), "media"),
    # Its conversation was not asked for.
    Verdict(
        "simulated_user",
        lambda turn, standing: turn.position in standing.dialogue,
        lambda _, standing: standing.options.conversations is None,
        option="conversations",
    ),
    Verdict("side_conversation", _in_conversation("side"), _is_not_selected, is_drop=False),
    Verdict("abandoned", _in_conversation("abandoned"), _is_not_selected, is_drop=False),
    Verdict("not_selected", _is_not_selected, is_drop=False),
    # It is context for later turns, and no more.
    _wrong("task_cut", _saw_cut_task, "cut_tasks", in_row=True),
    Verdict(
        "reply_cut",
        lambda turn, _: is_cut(turn.choice),
        lambda _, standing: standing.options.cut_replies == "mask",
        in_row=True,
        is_drop=False,
    ),
    Verdict(
        "logprobs_missing",  # made-up logprobs would become made-up importance weights
        lambda turn, _: turn.logprobs is None,
        lambda _, standing: standing.options.logprobs,
        in_row=True,
    ),
    _wrong(
        "impossible_logprobs",
        lambda turn, _: turn.has_impossible_logprob,
        "impossible_logprobs",
        in_row=True,
    ),
    _wrong("restarted_replica", _noted("restarted_replica"), "restarted_replicas", in_row=True),
    _wrong("forced_tokens", _noted("forced_tokens"), "forced_tokens", in_row=True, is_drop=False),
    _wrong(
        "other_sampling",
        lambda turn, standing: has_other_sampling(turn.call, standing.sampling),
        "other_sampling",
        in_row=True,
        is_drop=False,
    ),
    _wrong("raw_logprobs", _has_raw_logprobs, "raw_logprobs", in_row=True, is_drop=False),
    Verdict(
        "stale_weights",
        _is_stale,
        lambda _, standing: standing.options.max_staleness is not None,
        in_row=True,
        is_drop=False,
    ),
    Verdict("past_stop", _later, is_drop=False),  # of a turn's last ids only
    Verdict("too_wide", _later),
    Verdict("equal_rewards", _later, is_drop=False),
    Verdict("row_left_out", _later, is_drop=False),
)
BY_REASON = {verdict.reason: verdict for verdict in VERDICTS}


class Ruling(NamedTuple):
    verdict: Verdict | None  # None: the turn carries loss
    found: list[Verdict]  # all that apply, masking or not


def rule_on(turn: Turn, standing: Standing, table: Sequence[Verdict] = VERDICTS) -> Ruling:
    found = [verdict for verdict in table if verdict.applies(turn, standing)]
    first = next((verdict for verdict in found if verdict.masks(turn, standing)), None)
    return Ruling(first, found)
