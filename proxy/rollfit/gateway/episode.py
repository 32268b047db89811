"""All that the gateway remembers of one attempt: its opening, its refusals and its calls.

Nothing here does I/O. episodes.py keeps these objects, and builds one again from the store.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec.structs import replace

from rollfit.core.record import Call, Cut, Lineage, Link, Mode, Prefix, Task
from rollfit.episode.matching import ExactRule, TolerantRule, closest_to
from rollfit.gateway.request.answers import Answers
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
_LEAST_KEPT_BYTES = 512  # less is not worth making one row of the store depend on another
# Estimates of memory, beside what is counted by its length.
_EPISODE_BYTES = 5000
_CALL_BYTES = 2000


@dataclass(slots=True)
class RecordedCall:
    """What later calls need to know of one that has ended."""

    call_id: str
    task: Task | None
    cut: Cut | None
    extendable: Extendable | None = None  # under --token-in, until a restart


@dataclass(slots=True)
class RunningCall:
    """One that has no record yet, and that an SDK's retry may supersede."""

    digest: int
    retry_count: int
    retry_of: str | None = None


@dataclass(slots=True)
class RefusalHistory:
    """See refusals.py."""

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
    """A call with no rollout id has one to itself, with no `key`."""

    def __init__(self, key: EpisodeKey | None = None, opened: Opened | None = None) -> None:
        self.key = key
        self.opened = opened
        self.checked_in_era = 0  # a discard may have taken it since
        self.calls: list[RecordedCall] = []  # in the order of the record
        # The calls that no later one has replaced, such as the latest of each conversation. Their
        # prompts are kept at hand, and each new one is compared with them.
        self.tips: list[int] = []
        # By their latest use, oldest first. A task is marked True once a second call has had it.
        self.tasks: dict[Task, bool] = {}
        self.answers = Answers()
        self.refusals = RefusalHistory()
        self.running: dict[str, RunningCall] = {}  # by call id
        self.size = _EPISODE_BYTES
        self._exact = ExactRule()
        self._tolerant: dict[Mode, TolerantRule] = {}  # no call builds on one of another mode

    def parent_by_reply(self, mode: Mode, lineage: Lineage | None) -> int | None:
        """The position of the call that sampled a request's last reply."""
        rule = self._tolerant.get(mode)
        return rule.parent_by_reply(lineage) if rule else None

    def extendable_like(self, mode: Mode, position: int) -> dict[int, Extendable]:
        """Of the calls with this one's history, the latest first, by their position."""
        alike = self._tolerant[mode].alike(position)[:_MOST_ALIKE]
        return {at: each for at in alike if (each := self.calls[at].extendable)}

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
        """A call has ended. `expected` is what `parent_by_reply` gave before it was sent.

        `at_hand` has the texts of the tips and of that parent, as far as they could be had.
        """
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
        self.calls.append(RecordedCall(call.id, call.task, call.cut, extendable))
        self.answers.remember(call)
        self.size += _CALL_BYTES + (extendable.size if extendable else 0)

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
        """It replaces the call that it goes on from or repeats, if it keeps most of that."""
        for earlier in (link.parent, link.repeats) if link else ():
            if earlier is not None and earlier in self.tips:
                its_size = len(prompts.get(earlier, b""))
                if its_size <= 2 * (base.keep if base else _LEAST_KEPT_BYTES):
                    self.tips.remove(earlier)
        self.tips = [*self.tips, position][-_MOST_TIPS:]
