"""All that the gateway remembers of one attempt: its opening, usage, refusals and calls.

Nothing here does I/O. episodes.py keeps these objects, and builds one again from the store.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec.structs import replace

from rollfit.core.record import Call, Cut, Lineage, Link, Mode, Prefix, Task
from rollfit.episode.experts import RoutedCall
from rollfit.episode.matching import ExactRule, TolerantRule, closest_to
from rollfit.gateway.request.answers import Answers
from rollfit.gateway.request.limits import Usage
from rollfit.gateway.token_in.extendable import Extendable
from rollfit.store.delta import Base, Texts
from rollfit.store.lifecycle import Opened
from rollfit.store.tables import EpisodeKey

# What made a rollout count against the breaker.
Loss = Literal["prompt_too_long", "bad_request", "misconfigured", "task_cut"]

_LATEST_CALLS = 16
_MOST_TIPS = 16
_MOST_TASKS = 64
_MOST_ALIKE = 64  # calls with one history: retries, and samples that were drawn one by one
_LEAST_KEPT_BYTES = 512  # a shorter common start is not worth a row's depending on another
# Estimates of memory, beside what is counted by its length.
_EPISODE_BYTES = 5000
_CALL_BYTES = 2000
# An episode takes no more calls past this size, so that it always fits the table of episodes.
_MOST_BYTES = 48 << 20
MOST_CALLS = _MOST_BYTES // _CALL_BYTES + 1


@dataclass(slots=True)
class RecordedCall:
    """What later calls need to know of one that has ended."""

    call_id: str
    task: Task | None
    cut: Cut | None
    extendable: Extendable | None = None  # for token-in, until a restart
    routed: RoutedCall | None = None


@dataclass(slots=True)
class RunningCall:
    """A call that has no record yet, and that an SDK's retry may supersede."""

    digest: int
    retry_count: int
    retry_of: str | None = None


@dataclass(slots=True)
class RefusalHistory:
    """How often this attempt was refused. reply/refusals.py decides on placeholders by it."""

    has_turn: bool = False
    placeholders: int = 0
    total: int = 0
    latest: deque[bool] = field(default_factory=lambda: deque(maxlen=_LATEST_CALLS))  # was refused
    loss: tuple[Loss, int] | None = None  # with the number of the breaker's resets before it
    prompts: tuple[tuple[int, int], ...] = ()  # digests of the latest, as forwarded and as asked


class Placement(NamedTuple):
    """Where a new call is in its episode's tree, and what follows from that."""

    link: Link | None = None
    ids_base: Base | None = None
    request_base: Base | None = None
    prefix: Prefix | None = None  # for the metrics; None if it begins a conversation


class Episode:
    """The calls of one attempt. A call is named by its position, which is its index in `calls`.

    A call with no rollout id has an episode to itself, with no `key`.
    """

    def __init__(self, key: EpisodeKey | None = None, opened: Opened | None = None) -> None:
        self.key = key
        self.opened = opened
        # The era in which the store last confirmed it. Each discard begins a new era.
        self.checked_in_era = 0
        self.calls: list[RecordedCall] = []  # in the order of the record
        # The calls that no later one has replaced, such as the latest of each conversation. Their
        # prompts are kept at hand, and each new one is compared with them.
        self.tips: list[int] = []
        # By their latest use, oldest first. A task is marked True once a second call has had it.
        self.tasks: dict[Task, bool] = {}
        self.answers = Answers()
        self.usage = Usage()
        self.refusals = RefusalHistory()
        self.running: dict[str, RunningCall] = {}  # by call id
        self.size = _EPISODE_BYTES  # an estimate of its memory
        self._exact = ExactRule()
        self._tolerant: dict[Mode, TolerantRule] = {}  # no call builds on one of another mode
        self._by_history: dict[int, tuple[int, ...]] = {}  # see `extendable_with`

    def parent_by_reply(self, mode: Mode, lineage: Lineage | None) -> int | None:
        """The position of the call that sampled a request's last reply."""
        rule = self._tolerant.get(mode)
        return rule.parent_by_reply(lineage) if rule else None

    def extendable_with(self, history: int) -> dict[int, Extendable]:
        """The turns whose request had exactly this digest, by position, the latest first.

        Any thread may call it.
        """
        positions = self._by_history.get(history, ())
        return {at: each for at in positions if (each := self.calls[at].extendable)}

    def use_task(self, task: Task) -> None:
        was_known = self.tasks.pop(task, None) is not None
        if len(self.tasks) >= _MOST_TASKS:
            # The main agent may be waiting for any number of sub-agents that make one call each.
            del self.tasks[min(self.tasks, key=self.tasks.__getitem__)]
        self.tasks[task] = was_known

    def add(
        self,
        call: Call,
        texts: Texts,
        *,
        expected: int | None,
        at_hand: Mapping[int, Texts],
        extendable: Extendable | None = None,
    ) -> Placement:
        """Link a call that has ended into the tree.

        `expected` is what `parent_by_reply` gave before the call was sent. `at_hand` has the texts
        of that parent and of the tips, by position. Any of them may be missing.
        """
        self.usage.add(call)
        if self.size > _MOST_BYTES:
            return Placement()
        position = len(self.calls)
        prompts = {at: each.ids for at, each in at_hand.items() if each.ids}
        requests = {at: each.request for at, each in at_hand.items() if each.request}
        link = prefix = None
        if call.mode != "judge":
            prompt = None if call.placeholder or texts.ids == b"[]" else texts.ids
            link = self._link(position, call, prompt, expected, prompts)
            prefix = self._prefix(call, prompt, link) if prompt else None
        ids_base = self._base(texts.ids, prompts)
        placement = Placement(link, ids_base, self._base(texts.request, requests), prefix)
        if texts.ids or texts.request:
            self._add_tip(position, link, ids_base, prompts)
        self._append(call, extendable)
        return placement

    def restore(self, call: Call) -> None:
        """Take a call from the store. Its ids stay there until a later call needs them."""
        self.usage.add(call)
        position = len(self.calls)
        if call.mode != "judge":
            rule = self._tolerant.setdefault(call.mode, TolerantRule())
            link = call.link
            if link is None or link.position != position or not rule.knows_all_of(link):
                link = rule.link(position, call, rule.parent_by_reply(call.lineage), None)
            rule.add(call, link, call.prompt_tokens or 0)
        if call.task:
            self.use_task(call.task)
        if not call.is_drop and call.mode != "judge":
            self.refusals.has_turn = True
            self.tips = [position]
        self._append(call, None)

    def _append(self, call: Call, extendable: Extendable | None) -> None:
        routed = RoutedCall.of(call)
        self.calls.append(RecordedCall(call.id, call.task, call.cut, extendable, routed))
        if extendable:
            earlier = self._by_history.get(extendable.history, ())[: _MOST_ALIKE - 1]
            self._by_history[extendable.history] = (len(self.calls) - 1, *earlier)
        self.answers.remember(call)
        self.size += _CALL_BYTES + (extendable.size if extendable else 0)
        self.size += routed.size if routed else 0

    def _link(
        self,
        position: int,
        call: Call,
        prompt: bytes | None,
        expected: int | None,
        prompts: Mapping[int, bytes],
    ) -> Link:
        rule = self._tolerant.setdefault(call.mode, TolerantRule())
        overlap = self._exact.overlap(prompt, prompts, rule.alike) if prompt else None
        link = rule.link(position, call, expected, overlap)
        if prompt and overlap:
            parent = link.parent
            if parent is not None and (parent in prompts or parent == overlap.continued):
                link = replace(link, kept=self._exact.kept(prompt, parent, prompts.get(parent)))
            if not call.is_drop:
                self.size += self._exact.add(position, prompt, overlap, call)
        rule.add(call, link, overlap.tokens if overlap else 0)
        return link

    def _prefix(self, call: Call, prompt: bytes, link: Link) -> Prefix | None:
        holds_no_reply = call.lineage is not None and not call.lineage.reply
        continues = self._exact.continues(prompt, link)
        if link.parent is None or link.repeats is not None or holds_no_reply or continues is None:
            return None
        if continues:
            return "kept"
        is_newly_cut = call.cut is not None and call.cut != self.calls[link.parent].cut
        return "cut" if is_newly_cut else "changed"

    def _base(self, text: bytes | None, earlier: Mapping[int, bytes]) -> Base | None:
        position, size = closest_to(text, earlier) if text else (None, 0)
        if position is None or size < _LEAST_KEPT_BYTES:
            return None
        return Base(self.calls[position].call_id, size)

    def _add_tip(
        self, position: int, link: Link | None, base: Base | None, prompts: Mapping[int, bytes]
    ) -> None:
        """The new tip replaces a call that it builds on or repeats, if it keeps half its prompt."""
        for earlier in (link.parent, link.repeats) if link else ():
            if earlier is not None and earlier in self.tips:
                its_size = len(prompts.get(earlier, b""))
                if its_size <= 2 * (base.keep if base else _LEAST_KEPT_BYTES):
                    self.tips.remove(earlier)
        self.tips = [*self.tips, position][-_MOST_TIPS:]
