"""Which earlier call each call of a rollout builds on.

Each call is filed under the keys by which a later one could know it, and looks for its own parent
under those keys, the surest first. Among equals the latest call wins. There are two kinds of
evidence, since neither is always there. Digests of the messages survive a cut and a template, but
completions and older records have none. Ids are exact, but match only while nothing is changed.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from rollfit.core.lineage import Lineage, reply_marks
from rollfit.core.record import Call
from rollfit.training.samples.tree import ROOT, TokenTree
from rollfit.training.samples.turns import Turn

# Ids in common that stand for one system prompt, where no digest says so. It is more than the
# header that a template puts before every prompt.
_SETUP_TOKENS = 128
# Text that is put into a prompt can change the id on either side of it. That is allowed for in
# prompts that are too long to match by chance.
_SEAM = 2
_LONG_PROMPT = 64
# A prompt below this share of the one before it is a new request, and no longer version of it.
_SHORT = 0.5
# A clock or a count of steps changes the size of a system prompt by less than this share.
_EDIT = 0.1


class Prompt(NamedTuple):
    node: int
    known: int  # the node of its longest start that an earlier call had


class Link(NamedTuple):
    parent: int | None
    has_reply: bool  # the prompt holds the parent's reply
    repeats: int | None  # the first call with the same history
    thread: int | None  # the first call of its conversation; None if nothing tells
    setup: Hashable  # equal for calls with one system prompt and one set of tools


def link_calls(
    calls: Sequence[Call], prompts: Mapping[int, Prompt], turns: Sequence[Turn], tree: TokenTree
) -> dict[int, Link]:
    """The links of the calls for training, by their position."""
    linker = _Linker(calls, prompts, turns, tree)
    for position, call in enumerate(calls):
        if call.mode == "train":
            linker.add(position, call)
    return _with_asides_apart(linker.links, calls, sampled_tokens(turns))


def sampled_tokens(turns: Sequence[Turn]) -> Counter[int]:
    """Of each call's longest reply, by its position."""
    tokens: Counter[int] = Counter()
    for turn in turns:
        tokens[turn.position] = max(tokens[turn.position], turn.tokens)
    return tokens


class _Linker:
    def __init__(
        self,
        calls: Sequence[Call],
        prompts: Mapping[int, Prompt],
        turns: Sequence[Turn],
        tree: TokenTree,
    ) -> None:
        self.links: dict[int, Link] = {}
        self._tree = tree
        self._prompts = {
            position: prompt
            for position, prompt in prompts.items()
            if prompt.node != ROOT and not calls[position].placeholder
        }
        self._calls = calls
        self._retried = {call.retry_of for call in calls}
        self._ends: dict[int, list[int]] = {}
        for turn in turns:
            if turn.end is not None and not turn.call.is_drop and turn.call.mode == "train":
                self._ends.setdefault(turn.position, []).append(turn.end)
        all_ends = {end for ends in self._ends.values() for end in ends}
        self._last_reply_in = tree.longest_prefix_among(all_ends)
        self._filed: dict[Hashable, int] = {}
        self._histories: dict[Hashable, int] = {}
        self._last_served: dict[str | None, int] = {}  # by model

    def add(self, position: int, call: Call) -> None:
        prompt = self._prompts.get(position)
        first = position
        if (history := _history(call, prompt)) is not None:
            first = self._histories.setdefault(history, position)
            if first != position and self._asks_otherwise(call, first):
                first = self._histories.setdefault((history, call.lineage), position)
        if first == position:
            self.links[position] = self._link(position, call, prompt)
        else:
            self.links[position] = self.links[first]._replace(repeats=first)
        if not call.is_drop:
            self._last_served[call.model] = position

        for key in self._keys(position, call):
            # Where a call and its retry fit equally, the agent got the retry's reply.
            holder = self._filed.get(key)
            is_held_by_a_retry = holder is not None and self._calls[holder].retry_of is not None
            if not (call.id in self._retried and is_held_by_a_retry):
                self._filed[key] = position

    def _asks_otherwise(self, call: Call, first: int) -> bool:
        """Whether the setup makes another request, such as for a title, of the same history.

        It does not if neither call has the system prompt of the one before, as with a clock in it.
        """
        now, was = call.lineage, self._calls[first].lineage
        if now is None or was is None or (now.system, now.tools) == (was.system, was.tools):
            return False
        parent = self.links[first].parent
        before = was
        if parent is not None:
            before = self._calls[parent].lineage or was
        return before.system in (was.system, now.system)

    def _link(self, position: int, call: Call, prompt: Prompt | None) -> Link:
        setup = self._setup(position, call, prompt)
        if call.lineage is None and prompt is None:
            return Link(None, False, None, position if self._is_short(call) else None, setup)
        parent = self._by_reply(call, prompt)
        has_reply = parent is not None
        if parent is None:
            parent = self._by_opening(call)
        if parent is None and prompt is not None:
            parent = self._by_prompt(call, prompt)
        if parent is None and prompt is None and call.is_drop:
            parent = self._by_order(call)
        thread = position
        if parent is not None and (inherited := self.links[parent].thread) is not None:
            thread = inherited
        return Link(parent, has_reply, None, thread, setup)

    def _by_reply(self, call: Call, prompt: Prompt | None) -> int | None:
        by_ids = by_digests = None
        if prompt is not None:
            by_ids = self._filed.get(("ids", self._last_reply_in(prompt.node)))
        if call.lineage is not None and call.lineage.reply:
            by_digests = self._first_filed(_sought(call.lineage))
        if by_ids is None or by_digests is None:
            return by_digests if by_ids is None else by_ids
        # The ids may hold an early reply and not the last. But of two replies to one history, they
        # know best which was taken.
        if self._first_like(by_ids) == self._first_like(by_digests):
            return by_ids
        return by_digests

    def _by_opening(self, call: Call) -> int | None:
        lineage = call.lineage
        if lineage is None or not lineage.opening:
            return None
        keys: list[Hashable] = [("opening", lineage.opening, lineage.system, lineage.tools)]
        if lineage.reply:  # without one, it may be a title call that quotes the task
            keys.append(("opening", lineage.opening))
        return self._first_filed(keys)

    def _by_prompt(self, call: Call, prompt: Prompt) -> int | None:
        neighbour = self._neighbour(prompt)
        if call.lineage is None and call.outcome == "truncated":
            if neighbour is None:
                return next(reversed(self.links), None)
            return neighbour
        if neighbour is not None and self._grew_from(self._prompts[neighbour].node, prompt):
            return neighbour
        return None

    def _by_order(self, call: Call) -> int | None:
        """An agent with one growing message is linked by ids alone, and a failed call has none."""
        previous = self._last_served.get(call.model)
        if previous is None or self._is_short(call):
            return None
        if _has_no_setup(call) and _has_no_setup(self._calls[previous]):
            return previous
        return None

    def _is_short(self, call: Call) -> bool:
        """Whether a failed call is known to be much shorter than the last that was served."""
        previous = self._last_served.get(call.model)
        if previous is None or not call.is_drop:
            return False
        before = self._calls[previous]
        if call.prompt_chars and before.prompt_chars:
            return sum(call.prompt_chars.values()) < _SHORT * sum(before.prompt_chars.values())
        if call.prompt_tokens_original and previous in self._prompts:
            tokens_before = self._tree.length(self._prompts[previous].node)
            return call.prompt_tokens_original < _SHORT * tokens_before
        return False

    def _grew_from(self, earlier: int, prompt: Prompt) -> bool:
        """Whether the prompt is the earlier one with more put in, as in a rewritten history."""
        tree = self._tree
        growth = tree.length(prompt.node) - tree.length(earlier)
        if growth <= 0:
            return False
        start = tree.shared(earlier, prompt.node)
        if tree.length(earlier) >= _LONG_PROMPT:
            start += _SEAM
        return tree.read(earlier, start) == tree.read(prompt.node, start + growth)

    def _setup(self, position: int, call: Call, prompt: Prompt | None) -> Hashable:
        """To have neither a system prompt nor tools is nothing to have in common."""
        if call.lineage is not None:
            if call.lineage.system or call.lineage.tools:
                return call.lineage.system, call.lineage.tools
        elif prompt is not None and self._tree.length(prompt.known) >= _SETUP_TOKENS:
            neighbour = self._neighbour(prompt)
            if neighbour is not None:
                return self.links[neighbour].setup
        return position

    def _neighbour(self, prompt: Prompt) -> int | None:
        """The call with which the prompt has most ids in common."""
        writer = self._tree.writer(prompt.known)
        if writer in self.links and writer in self._prompts:
            return writer
        return None

    def _keys(self, position: int, call: Call) -> Iterator[Hashable]:
        for end in self._ends.get(position, ()):
            yield "ids", end
        if call.lineage is not None:
            yield "opening", call.lineage.opening
            yield "opening", call.lineage.opening, call.lineage.system, call.lineage.tools
            if call.placeholder or not call.is_drop:
                yield from _offered(call, call.lineage)

    def _first_filed(self, keys: Sequence[Hashable]) -> int | None:
        return next((self._filed[key] for key in keys if key in self._filed), None)

    def _first_like(self, position: int) -> int:
        first = self.links[position].repeats
        return position if first is None else first


def _has_no_setup(call: Call) -> bool:
    return call.lineage is not None and not (call.lineage.system or call.lineage.tools)


def _history(call: Call, prompt: Prompt | None) -> Hashable:
    """Equal for calls that ask the same."""
    lineage = call.lineage
    if lineage is not None and lineage.reply:
        return lineage.opening, lineage.messages, lineage.before_last, lineage.last
    if lineage is not None:
        return lineage
    if prompt is not None and call.outcome != "truncated":  # a cut can make two histories one
        return prompt.node
    return None


def _offered(call: Call, lineage: Lineage) -> Iterator[Hashable]:
    """The keys of `_sought` in a call that builds on this one."""
    for choice in call.choices:
        for mark in reply_marks(choice.text, choice.tool_calls):
            yield "reply", mark, lineage.last
            yield "reply", mark, lineage.opening
            yield "reply", mark, lineage.system
    yield "exchange", lineage.last, lineage.opening, lineage.system
    yield "exchange", lineage.last, lineage.opening


def _sought(lineage: Lineage) -> list[Hashable]:
    keys: list[Hashable] = [
        ("reply", lineage.reply, lineage.before_last),
        ("reply", lineage.reply_start, lineage.before_last),
        # The agent has changed the reply beyond recognition.
        ("exchange", lineage.before_last, lineage.opening, lineage.system),
        ("exchange", lineage.before_last, lineage.opening),
        # It has masked the observation before the reply.
        ("reply", lineage.reply, lineage.opening),
        ("reply", lineage.reply_start, lineage.opening),
    ]
    if lineage.system:  # and has let the opening go as well
        keys.append(("reply", lineage.reply, lineage.system))
    return keys


def _with_asides_apart(
    links: dict[int, Link], calls: Sequence[Call], tokens: Counter[int]
) -> dict[int, Link]:
    """Give its own thread to a title or a summary that was asked of the whole history.

    Such a call has a system prompt of its own, and nothing builds on it. So has the last turn of an
    agent that keeps changing its system prompt, which is why that must have been steady before.
    After a single turn, where nothing can have been steady, it must look like an afterthought.
    """
    parents = {link.parent for link in links.values()}
    systems: dict[int | None, set[int]] = {}
    turns: Counter[int | None] = Counter()
    apart = dict(links)
    for position, link in links.items():
        lineage = calls[position].lineage
        if lineage is None:
            continue
        seen = systems.setdefault(link.thread, set())
        if link.parent is not None and position not in parents and len(seen) == 1:
            parent = calls[link.parent]
            before = parent.lineage or lineage
            was_steady = turns[link.thread] > 1
            lost_its_tools = bool(before.tools) and not lineage.tools
            is_shorter = tokens[position] < tokens[link.parent]
            is_afterthought = is_shorter and not _may_go_on(parent, calls[position])
            if lineage.system not in seen and (was_steady or lost_its_tools or is_afterthought):
                apart[position] = link._replace(thread=position)
                continue
        seen.add(lineage.system)
        turns[link.thread] += link.repeats is None
    return apart


def _may_go_on(parent: Call, call: Call) -> bool:
    """Whether the call answers a tool call, or has what looks like an edit of the system prompt."""
    if any(choice.tool_calls for choice in parent.choices):
        return True
    was, now = (each.prompt_chars.get("system", 0) for each in (parent, call))
    return was > 0 and math.isclose(was, now, rel_tol=_EDIT)
