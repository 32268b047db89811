"""Cut the opening, and so the task: the last resort.

Demonstrations go first, and only then does the task itself lose text. Either cut is made from
the opening alone, so that it is the same on every turn.
"""

from typing import NamedTuple

from rollfit.core.wire import Json
from rollfit.fitting.caps import cap_texts, cap_to_shed, text_sizes
from rollfit.fitting.estimates import USUAL_OVERHEAD, Estimates
from rollfit.fitting.exchanges import INSTRUCTION_ROLES, Outline
from rollfit.fitting.plan import low_mark
from rollfit.fitting.texts import FLOOR, Measure

# The most overhead that removing a message is trusted to save. The opening's average can be far
# more, since it includes the system prompt and tool schemas, which stay.
_MOST_OVERHEAD_SAVED = 2 * USUAL_OVERHEAD


class KeptOpening(NamedTuple):
    kept: dict[int, Json]  # by position in the request
    size: float  # estimated

    @classmethod
    def whole(cls, outline: Outline, estimates: Estimates) -> "KeptOpening":
        kept = {position: outline.messages[position] for position in outline.opening}
        return cls(kept, estimates.opening_size)


def bare_opening(outline: Outline) -> dict[int, Json]:
    """The opening with none of its demonstrations.

    Instructions in the first and the last stay, since those frame the task. Others are reminders.
    """
    demonstrations = outline.demonstrations
    kept = {position: outline.messages[position] for position in outline.opening}
    for demonstration in demonstrations:
        frames_task = demonstration in (demonstrations[0], demonstrations[-1])
        for position in demonstration:
            if not (frames_task and kept[position].get("role") in INSTRUCTION_ROLES):
                del kept[position]
    return kept


def add_demonstrations(
    bare: KeptOpening, outline: Outline, high_mark: float, estimates: Estimates
) -> KeptOpening:
    """The bare opening with those demonstrations that fit under the low mark, though never all.

    The first is preferred, since it often carries instructions too, and then the latest.
    """
    first, *others = outline.demonstrations
    kept, size = dict(bare.kept), bare.size
    target = low_mark(high_mark, bare.size)
    room_for = len(others)
    for demonstration in [first, *reversed(others)]:
        added = estimates.demonstration_size(demonstration)
        if room_for and size + added <= target:
            kept |= {position: outline.messages[position] for position in demonstration}
            size += added
            room_for -= 1
    return KeptOpening(dict(sorted(kept.items())), size)


def cut_opening(
    opening: KeptOpening, high_mark: float, estimates: Estimates, measure: Measure
) -> KeptOpening:
    """The opening cut to the low mark."""
    kept = dict(opening.kept)
    sizes = text_sizes(kept.values(), measure)
    # What no cap on the texts removes: instructions, tool schemas and the template's own tokens.
    fixed = max(0, opening.size - sum(sizes))

    # A task may come as many messages, too many to keep even the ends of each. Then those between
    # its first and its last may go whole, oldest first.
    task = [position for position, message in kept.items() if message.get("role") == "user"]
    removable = task[1:-1]
    overhead = min(_MOST_OVERHEAD_SAVED, fixed / max(1, len(kept)))
    target = low_mark(high_mark, fixed - overhead * len(removable))

    size_at_floor = fixed + _size_under_cap(sizes, FLOOR)
    for position in removable:
        if size_at_floor <= target:
            break
        size_at_floor -= overhead + min(estimates.message_sizes[position], FLOOR)
        del kept[position]
    removed = len(opening.kept) - len(kept)
    fixed -= int(overhead * removed)

    sizes = text_sizes(kept.values(), measure)
    cap = cap_to_shed(sizes, excess=fixed + sum(sizes) - target)
    kept = {position: cap_texts(message, cap, measure) for position, message in kept.items()}
    return KeptOpening(kept, fixed + _size_under_cap(sizes, cap))


def _size_under_cap(sizes: list[int], cap: int) -> int:
    return sum(min(size, cap) for size in sizes)
