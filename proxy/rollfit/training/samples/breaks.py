"""Why a turn starts a new row, for the metrics `prefix_breaks/CAUSE`."""

from collections.abc import Mapping

from rollfit.core.record import Call, Choice
from rollfit.episode.lineage import reply_marks
from rollfit.training.samples.facts import RolloutFacts
from rollfit.training.samples.turns import Turn

CAUSES = (
    "new_conversation",
    "branch",
    "cut",
    "setup_changed",
    "reasoning_dropped",
    "history_changed",
    "reply_changed",
    "reply_rendered",
)
# A template's cue for the reply, such as `assistant\n<think>\n`, is rendered otherwise in history.
_CUE_TOKENS = 8


def cause_of_break(turn: Turn, facts: RolloutFacts, placed: Mapping[int, Turn]) -> str:
    """One of CAUSES. `placed` has a turn of each call that is in a row so far, by its position."""
    trajectory = facts.trajectory
    link = trajectory.links[turn.position]
    if link.repeats is not None or facts.conversation_at[turn.position].kind == "abandoned":
        return "branch"
    if link.parent is None or link.thread == turn.position:
        return "new_conversation"

    call = turn.call
    before = trajectory.calls[link.parent]
    if call.outcome == "truncated" and (call.cut is None or call.cut != before.cut):
        return "cut"
    if _setup_changed(before, call):
        return "setup_changed"
    parent = placed.get(link.parent)
    if parent is None or not turn.extends_attachments_of(parent):
        return "history_changed"

    tree = trajectory.tree
    assert turn.prompt is not None and parent.prompt is not None and parent.end is not None
    shared = tree.shared(turn.prompt, parent.end)
    if shared == tree.length(parent.end):
        return "branch"  # another turn has gone on with that row
    if _is_at_reasoning(shared, parent, facts, placed):
        return "reasoning_dropped"
    if shared < tree.length(parent.prompt) - _CUE_TOKENS or not link.has_reply:
        return "history_changed"
    if call.lineage is None or before.lineage is None:
        return "reply_changed"
    if call.lineage.before_last != before.lineage.last:
        return "history_changed"
    sent = {reply_marks(choice.text, choice.tool_calls).whole for choice in before.choices}
    if call.lineage.reply in sent:
        return "reply_rendered"
    return "reply_changed"


def _setup_changed(before: Call, call: Call) -> bool:
    if before.lineage is None or call.lineage is None:
        return False
    was, now = before.lineage, call.lineage
    return (was.system, was.tools) != (now.system, now.tools)


def _is_at_reasoning(
    shared: int, turn: Turn, facts: RolloutFacts, placed: Mapping[int, Turn]
) -> bool:
    """Whether the ids part where this reply, or one that it builds on, begins to reason."""
    trajectory = facts.trajectory
    while True:
        start = trajectory.tree.length(turn.prompt or 0)
        if start <= shared + _CUE_TOKENS:
            return start >= shared - _CUE_TOKENS and _has_reasoning(turn.choice)
        parent = trajectory.links[turn.position].parent
        if parent is None or parent not in placed:
            return False
        turn = placed[parent]


def _has_reasoning(choice: Choice) -> bool:
    return bool(choice.reasoning) or "</think>" in (choice.text or "")
