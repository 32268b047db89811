"""Build shorter versions of a conversation, in the order in which they should be tried.

The history is cut first, as `plan` says. If that is not enough, the opening loses its
demonstrations, and at last the middles of the task's own texts. Those two cuts are made from the
opening alone, so that they are the same on every turn.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from rollfit.core.images import images_in
from rollfit.core.record import Cut
from rollfit.core.wire import Json
from rollfit.fitting.caps import cap_texts, cap_to_shed, text_sizes
from rollfit.fitting.estimates import USUAL_OVERHEAD, Calibration, Estimates
from rollfit.fitting.exchanges import INSTRUCTION_ROLES, RESULT_ROLES, Outline
from rollfit.fitting.images import MeasureImage, lost_images, lost_only_images, without_oldest
from rollfit.fitting.plan import ImageLimit, Plan, Planner, low_mark
from rollfit.fitting.texts import FLOOR, OMITTED, Measure


class _Try(NamedTuple):
    squeeze: float  # what the high mark is multiplied by
    force: bool  # cut at the latest exchange, even if the estimates see no need


# A later try is reached only when the exact count shows that the estimates were too low. Each
# costs a count, so they are few, and their steps widen: most misses are small.
_TRIES = (
    _Try(1.0, force=False),  # the stable cut
    _Try(1.0, force=True),  # the next cut, made early
    _Try(0.85, force=True),
    _Try(0.6, force=True),
    _Try(0.35, force=True),
    _Try(0.0, force=True),  # the least that the rules allow
)

# The other fields of an assistant message, which are removed when its content is omitted.
_REPLY_FIELDS = (
    "tool_calls",
    "function_call",
    "reasoning",
    "reasoning_content",
    "refusal",
    "audio",
)


# The most overhead that removing a message is trusted to save. The opening's average can be far
# more, since it includes the system prompt and tool schemas, which stay.
_MOST_OVERHEAD_SAVED = 2 * USUAL_OVERHEAD


class Candidate(NamedTuple):
    """One version of a conversation."""

    kept: dict[int, Json]  # the messages that stay, by their position in the request
    task_cut: bool = False

    @classmethod
    def whole(cls, messages: list[Json]) -> "Candidate":
        return cls(dict(enumerate(messages)))

    @property
    def messages(self) -> list[Json]:
        return list(self.kept.values())

    def changes_any(self, positions: list[int], asked: list[Json]) -> bool:
        """Whether any of these messages was removed or lost some text."""
        changed = [at for at in positions if self.kept.get(at) is not asked[at]]
        return not all(lost_only_images(self.kept.get(at, {}), asked[at]) for at in changed)

    def describe(self, asked: list[Json]) -> Cut:
        """How this differs from the messages that were asked, for the record."""
        removed: list[tuple[int, int]] = []
        replaced: list[int] = []
        shortened: list[int] = []
        with_fewer_images: list[int] = []
        expected = 0
        for position, message in self.kept.items():
            if position > expected:
                removed.append((expected, position))
            expected = position + 1

            if message is asked[position]:
                continue
            # By identity, since an agent's own text may equal the marker.
            if message.get("content") is OMITTED:
                replaced.append(position)
                continue
            if lost_images(message, asked[position]):
                with_fewer_images.append(position)
            if not lost_only_images(message, asked[position]):
                shortened.append(position)
        return Cut(
            removed=removed, replaced=replaced, shortened=shortened, lost_images=with_fewer_images
        )


class _KeptOpening(NamedTuple):
    """What a version keeps of the messages before the first exchange."""

    kept: dict[int, Json]  # by position in the request
    size: float  # estimated

    @classmethod
    def whole(cls, outline: Outline, estimates: Estimates) -> "_KeptOpening":
        kept = {position: outline.messages[position] for position in outline.opening}
        return cls(kept, estimates.opening_size)


class Trimmer:
    def __init__(
        self,
        outline: Outline,
        measure: Measure,
        measure_image: MeasureImage,
        calibration: Calibration,
        max_images: int | None,
    ) -> None:
        self._outline = outline
        self._measure = measure
        self._max_images = max_images
        self._estimates = Estimates(outline, measure, measure_image, calibration)
        self._opening = _KeptOpening.whole(outline, self._estimates)
        sizes = [self._estimates.exchange_size(exchange) for exchange in outline.exchanges]
        self._planner = Planner(sizes, self._estimates.cuttable, from_person=outline.has_results)

    def history_cuts(self, high_mark: int) -> Iterator[Candidate]:
        """Versions with the whole task: the stable cut first, then ever deeper ones."""
        return self._candidates(high_mark, lambda _: self._opening)

    def demonstration_cuts(self, high_mark: int, bare_size: int | None) -> Iterator[Candidate]:
        """The same, with fewer demonstrations. `bare_size` counts the opening without any."""
        bare = self._bare_opening(bare_size)
        return self._candidates(
            high_mark,
            lambda mark: _add_demonstrations(bare, self._outline, mark, self._estimates),
        )

    def task_cuts(self, high_mark: int, bare_size: int | None) -> Iterator[Candidate]:
        """The same, with no demonstrations, and the rest of the opening cut too."""
        bare = self._bare_opening(bare_size)
        return self._candidates(
            high_mark, lambda mark: _cut_opening(bare, mark, self._estimates, self._measure)
        )

    def _bare_opening(self, size: int | None) -> _KeptOpening:
        removed = sum(map(self._estimates.demonstration_size, self._outline.demonstrations))
        estimate = max(0, self._opening.size - removed)
        return _KeptOpening(bare_opening(self._outline), size or estimate)

    def _candidates(
        self, high_mark: int, opening_for: Callable[[float], _KeptOpening]
    ) -> Iterator[Candidate]:
        previous = None
        for squeeze, force in _TRIES:
            mark = high_mark * squeeze
            opening = opening_for(mark)
            plan = self._planner.plan(opening.size, mark, self._image_limit(opening), force=force)

            kept = opening.kept | self._history(plan)
            candidate = Candidate(kept, task_cut=opening.kept != self._opening.kept)
            if candidate != previous:
                yield candidate
            previous = candidate

    def _image_limit(self, opening: _KeptOpening) -> ImageLimit | None:
        if self._max_images is None:
            return None
        return ImageLimit(self._max_images, len(images_in(list(opening.kept.values()))))

    def _history(self, plan: Plan | None) -> dict[int, Json]:
        """The messages after the opening, as the plan leaves them, by position."""
        messages, start = self._outline.messages, self._outline.opening.stop
        if plan is None:
            return dict(enumerate(messages[start:], start))

        messages = messages[:start] + without_oldest(messages[start:], plan.omit_images)
        kept: dict[int, Json] = {}
        cap = self._text_cap(plan)
        for index, exchange in enumerate(self._outline.exchanges):
            if index in plan.spared:
                kept.update(self._user_turns(messages, exchange))
            if plan.removes(index):
                continue
            for position in exchange:
                message = messages[position]
                role = message.get("role")
                may_shorten = index in plan.protected and (role != "user" or plan.shortens_users)
                if role in RESULT_ROLES and index in plan.omit_results:
                    if self._estimates.saving_if_omitted(position) > 0:
                        message = message | {"content": OMITTED}
                elif cap is not None and may_shorten:
                    message = cap_texts(message, cap, self._measure)
                kept[position] = message
        return kept

    def _user_turns(self, messages: list[Json], exchange: range) -> Iterator[tuple[int, Json]]:
        """What stays of a removed exchange: its user messages, with the marker for a reply."""
        for position in self._outline.user_turns(exchange):
            message = messages[position]
            if message.get("role") == "assistant":
                plain = {key: value for key, value in message.items() if key not in _REPLY_FIELDS}
                if plain != message or self._estimates.saving_if_omitted(position) > 0:
                    message = plain | {"content": OMITTED}
            yield position, message

    def _text_cap(self, plan: Plan) -> int | None:
        """The cap on each text of the plan's protected exchanges, if they need one."""
        if not plan.excess:
            return None
        sizes = []
        for index in plan.protected:
            sizes += self._estimates.exchange_text_sizes(index, plan.shortens_users)
        measured_excess = plan.excess / self._estimates.scale
        return cap_to_shed(sizes, measured_excess)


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


def _add_demonstrations(
    bare: _KeptOpening, outline: Outline, high_mark: float, estimates: Estimates
) -> _KeptOpening:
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
    return _KeptOpening(dict(sorted(kept.items())), size)


def _cut_opening(
    opening: _KeptOpening, high_mark: float, estimates: Estimates, measure: Measure
) -> _KeptOpening:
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
    return _KeptOpening(kept, fixed + _size_under_cap(sizes, cap))


def _size_under_cap(sizes: list[int], cap: int) -> int:
    return sum(min(size, cap) for size in sizes)
