"""The two rules that find the call which a new one builds on.

The *exact* rule compares prompts' ids. It is certain, but holds only while nothing is changed: a
cut, or a template that drops old reasoning, ends the match. The *tolerant* rule compares digests of
the messages, which survive both. Completions have no messages, so only the exact rule links them.

The gateway runs both as calls end. Where its links are missing or may be incomplete, the trainer
runs the same tolerant rule, and takes what the prompts share from its tree of ids.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from rollfit.core.record import Call, Lineage, Link
from rollfit.core.wire import dumps
from rollfit.episode.lineage import reply_marks

# Text that is put into a prompt can change the id on either side of it. So many changed ids are
# allowed for, in prompts that are too long to match by chance.
SEAM = 2
LONG_PROMPT = 64
# So many ids in common stand for one system prompt, where no digest says so. It is more than the
# header that a template puts before every prompt.
_SETUP_TOKENS = 128
# A failed call below this share of the one before it is a new request, and no continuation.
_SHORT = 0.5


class Overlap(NamedTuple):
    """What the exact rule found out about a prompt. Calls are named by their position."""

    tokens: int  # of the prompt
    closest: int | None  # the call with which it has most leading ids in common
    shared: int  # how many those are
    same: int | None  # a call that had this very prompt
    continued: int | None  # the call whose whole prompt and reply it begins with
    has_grown: Callable[[], bool]  # whether it is the closest prompt with more put in


# The exact rule


def shared_bytes(one: bytes, other: bytes | memoryview) -> int:
    """How many leading bytes are equal."""
    view = memoryview(other)
    equal, most = 0, min(len(one), len(view))
    end = most  # most prompts extend an earlier one, so all is compared first
    while equal < most:
        if one.startswith(view[equal:end], equal):
            equal = end
        else:
            most = end - 1
        end = (equal + most + 1) // 2
    return equal


def _commas(ids: bytes | memoryview) -> int:
    """In a long prompt, `bytes.count` takes many times as long."""
    return int(np.count_nonzero(np.frombuffer(ids, np.uint8) == ord(",")))


def closest_to(text: bytes, earlier: Mapping[int, bytes]) -> tuple[int | None, int]:
    """The latest of the texts that have most leading bytes in common with it, and how many."""
    matches = [(shared_bytes(text, other), position) for position, other in earlier.items()]
    size, position = max(matches, default=(0, None))
    return position, size


class _Ended(NamedTuple):
    """A served call. Its prompt's text is too large to keep here."""

    size: int  # of that text, without its closing bracket
    tokens: int
    replies: tuple[bytes, ...]  # each as it would follow the prompt: `,4,5,`
    continued: int | None


class ExactRule:
    """Compares ids as the JSON text that the server sent, such as `[1,2,3]`, and decodes none."""

    def __init__(self) -> None:
        self._ended: dict[int, _Ended] = {}

    def overlap(
        self, prompt: bytes, earlier: Mapping[int, bytes], alike: Callable[[int], Sequence[int]]
    ) -> Overlap:
        """`earlier` has some calls' prompts. `alike` gives all calls with one call's history."""
        tokens = _commas(prompt) + 1
        closest, size = closest_to(prompt, earlier)
        text = b"" if closest is None else earlier[closest]
        shared = ids_in_common(prompt, text, size)
        if closest is None or not shared:
            return Overlap(tokens, None, 0, None, None, lambda: False)
        return Overlap(
            tokens=tokens,
            closest=closest,
            shared=shared,
            same=closest if prompt == text else None,
            continued=self._continued(prompt, closest, size, alike),
            has_grown=partial(_has_grown, prompt, text, size),
        )

    def add(self, position: int, prompt: bytes, overlap: Overlap, call: Call) -> int:
        """Remember a served call. Returns the bytes that this takes."""
        sampled = [choice.token_ids for choice in call.choices if choice.token_ids]
        replies = tuple(b",%s," % dumps(ids)[1:-1] for ids in sampled)
        ended = _Ended(len(prompt) - 1, overlap.tokens, replies, overlap.continued)
        self._ended[position] = ended
        return sum(map(len, replies))

    def kept(self, prompt: bytes, parent: int, its_prompt: bytes | None) -> int:
        """How many leading ids of that call's prompt and reply are in `prompt`.

        If `its_prompt` is None, `prompt` must be known to begin with that call's prompt.
        """
        ended = self._ended.get(parent)
        if its_prompt is not None:
            size = shared_bytes(prompt, its_prompt)
            if ended is None or size < ended.size:
                return ids_in_common(prompt, its_prompt, size)
        if ended is None:
            return 0
        rest = b"%s," % prompt[ended.size : ended.size + max(map(len, ended.replies), default=1)]
        rest = rest.replace(b"],", b",")
        sizes = (shared_bytes(rest, reply) for reply in ended.replies)
        return ended.tokens - 1 + rest.count(b",", 0, max(sizes, default=1))

    def continues(self, prompt: bytes, link: Link) -> bool | None:
        """Whether the prompt begins with the whole of its parent's prompt and reply.

        None if the parent's ids are not known, as after a restart.
        """
        if link.parent is None or (ended := self._ended.get(link.parent)) is None:
            return None
        has_its_prompt = link.kept >= ended.tokens
        return has_its_prompt and self._is_followed(link.parent, ended.size, prompt)

    def _continued(
        self, prompt: bytes, closest: int, size: int, alike: Callable[[int], Sequence[int]]
    ) -> int | None:
        """The call whose prompt and reply `prompt` begins with: `closest`, or an ancestor of it."""
        position: int | None = closest
        while position is not None and (ended := self._ended.get(position)):
            if ended.size <= size:
                for each in (position, *alike(position)):
                    if self._is_followed(each, ended.size, prompt):
                        return each
            position = ended.continued
        return None

    def _is_followed(self, position: int, size: int, prompt: bytes) -> bool:
        ended = self._ended.get(position)
        if ended is None or ended.size != size:
            return False
        endings = (ending for reply in ended.replies for ending in (reply, reply[:-1] + b"]"))
        return any(prompt.startswith(ending, size) for ending in endings)


def ids_in_common(prompt: bytes, other: bytes, size: int) -> int:
    """How many leading ids two prompts share, given that their first `size` bytes are equal."""
    if prompt == other:
        return _commas(prompt) + 1
    # One may end just where the other goes on.
    ends_an_id = {prompt[size : size + 1], other[size : size + 1]} == {b",", b"]"}
    return _commas(memoryview(prompt)[:size]) + ends_an_id


def _has_grown(prompt: bytes, earlier: bytes, size: int) -> bool:
    """Whether all of the earlier prompt that follows their common start is at this one's end."""
    if _commas(prompt) <= _commas(earlier):
        return False
    if size == len(earlier) - 1 and prompt[size : size + 1] == b",":
        return True
    seam = SEAM if _commas(earlier) + 1 >= LONG_PROMPT else 0
    ids = earlier[max(earlier.rfind(b",", 0, size), 0) + 1 :].split(b",", seam)
    return len(ids) <= seam or prompt.endswith(b"," + ids[seam])


# The tolerant rule


class _Filed(NamedTuple):
    """What later calls need to know of one."""

    link: Link
    lineage: Lineage | None
    characters: int  # of its request; 0 if that is not known
    tokens: int  # of its prompt; likewise
    is_retry: bool


class TolerantRule:
    """Files each call under the keys by which a later one could know it.

    A new call looks for its parent under those keys, the surest first. Among equals the latest
    call wins. Where the digests say nothing, the exact rule's `Overlap` decides.
    """

    def __init__(self) -> None:
        self._calls: dict[int, _Filed] = {}
        self._by_key: dict[int, int] = {}  # by a key's hash, which takes a third of its room
        self._alike: dict[int, list[int]] = {}  # by the first call with a history, the others
        self._retried: set[str] = set()
        self._last_served: dict[str | None, int] = {}  # by model

    def parent_by_reply(self, lineage: Lineage | None) -> int | None:
        """The call that sampled the last reply in a request. This is known before it is sent."""
        if lineage is None or not lineage.reply:
            return None
        return self._first_filed(_sought(lineage))

    def alike(self, position: int) -> list[int]:
        """All the calls with this one's history, the latest first."""
        if position not in self._calls:
            return []
        first = self._first_like(position)
        return [*reversed(self._alike.get(first, ())), first]

    def knows_all_of(self, link: Link) -> bool:
        """Whether a recorded link names only calls that are filed here."""
        return all(each is None or each in self._calls for each in (link.parent, link.repeats))

    def link(
        self, position: int, call: Call, expected: int | None, overlap: Overlap | None
    ) -> Link:
        """`expected` is what `parent_by_reply` gave. A call that ran no prompt has no `overlap`."""
        first = self._first_with_history(call, overlap)
        if first is not None:
            like = self._calls[first].link
            return Link(
                position=position,
                parent=like.parent,
                has_reply=like.has_reply,
                repeats=first,
                thread=like.thread,
                setup=like.setup,
            )
        setup = self._setup(position, call, overlap)
        if call.lineage is None and overlap is None:
            thread = position if self._is_short(call) else None
            return Link(position=position, thread=thread, setup=setup)

        parent = self._by_reply(expected, overlap)
        has_reply = parent is not None
        if parent is None:
            parent = self._without_reply(call, overlap)
        thread = None if parent is None else self._calls[parent].link.thread
        return Link(
            position=position,
            parent=parent,
            has_reply=has_reply,
            thread=position if thread is None else thread,
            setup=setup,
        )

    def add(self, call: Call, link: Link, tokens: int) -> None:
        position, lineage = link.position, call.lineage
        characters = sum(call.prompt_chars.values())
        self._calls[position] = _Filed(link, lineage, characters, tokens, call.retry_of is not None)
        if call.retry_of is not None:
            self._retried.add(call.retry_of)
        if not call.is_drop:
            self._last_served[call.model] = position
        if link.repeats is not None:
            self._alike.setdefault(link.repeats, []).append(position)
        if lineage is None:
            return
        self._by_key.setdefault(hash(("setup", lineage.system, lineage.tools)), link.setup)
        if link.repeats is None:
            self._by_key.setdefault(hash(_history(lineage)), position)
            self._by_key.setdefault(hash(lineage), position)
        for key in map(hash, _offered(call, lineage)):
            # Where a call and its retry fit equally, the agent got the retry's reply.
            holder = self._by_key.get(key)
            is_held_by_a_retry = holder is not None and self._calls[holder].is_retry
            if not (is_held_by_a_retry and call.id in self._retried):
                self._by_key[key] = position

    def _first_with_history(self, call: Call, overlap: Overlap | None) -> int | None:
        lineage = call.lineage
        if lineage is None:
            # A cut can make two histories one.
            if overlap is None or overlap.same is None or call.outcome == "truncated":
                return None
            return self._first_like(overlap.same) if overlap.same in self._calls else None
        first = self._first_filed([_history(lineage)])
        if first is not None and self._asks_otherwise(lineage, first):
            first = self._first_filed([lineage])
        if first is not None and overlap and self._is_on_another_branch(overlap, first):
            return None
        return first

    def _is_on_another_branch(self, overlap: Overlap, first: int) -> bool:
        """The digests see only a history's ends. The ids may show that its middle differs."""
        parent = self._calls[first].link.parent
        if parent is None or overlap.continued is None or overlap.continued not in self._calls:
            return False
        return self._ends_alike_on_another_branch(overlap.continued, parent)

    def _asks_otherwise(self, now: Lineage, first: int) -> bool:
        """Whether another system prompt makes this another request, such as for a title.

        It does not if the agent changes its system prompt on every call, as with a clock in it.
        """
        was = self._calls[first].lineage
        if was is None or (now.system, now.tools) == (was.system, was.tools):
            return False
        parent = self._calls[first].link.parent
        before = was if parent is None else self._calls[parent].lineage or was
        return before.system in (was.system, now.system)

    def _by_reply(self, expected: int | None, overlap: Overlap | None) -> int | None:
        continued = overlap.continued if overlap else None
        if continued is None or continued not in self._calls:
            return expected
        # The ids may hold an early reply and not the last, so the digests come first. But where two
        # calls fit the digests equally, the ids show which reply the agent took.
        if expected is None or self._first_like(continued) == self._first_like(expected):
            return continued
        return continued if self._ends_alike_on_another_branch(continued, expected) else expected

    def _ends_alike_on_another_branch(self, position: int, other: int) -> bool:
        """Whether two requests end in the same exchange, and `other` does not build on this one."""
        own, others = self._calls[position].lineage, self._calls[other].lineage
        if own is None or others is None or own.last != others.last:
            return False
        ancestor: int | None = other
        while ancestor is not None and ancestor > position:
            ancestor = self._calls[ancestor].link.parent
        return ancestor is None or self._first_like(ancestor) != self._first_like(position)

    def _without_reply(self, call: Call, overlap: Overlap | None) -> int | None:
        """The parent of a call that holds no known reply, as when its history was rewritten."""
        lineage = call.lineage
        if lineage is not None and lineage.opening:
            keys: list[Hashable] = [("opening", lineage.opening, lineage.system, lineage.tools)]
            if lineage.reply:  # without one, it may be a call for a title that quotes the task
                keys.append(("opening", lineage.opening))
            if (parent := self._first_filed(keys)) is not None:
                return parent
        if overlap is None:
            return self._by_order(call) if call.is_drop else None
        closest = overlap.closest if overlap.closest in self._calls else None
        if lineage is None and call.outcome == "truncated":
            return next(reversed(self._calls), None) if closest is None else closest
        return closest if closest is not None and overlap.has_grown() else None

    def _by_order(self, call: Call) -> int | None:
        """An agent with one growing message is linked by ids alone, and a failed call has none."""
        previous = self._last_served.get(call.model)
        if previous is None or self._is_short(call):
            return None
        if _has_no_setup(call.lineage) and _has_no_setup(self._calls[previous].lineage):
            return previous
        return None

    def _is_short(self, call: Call) -> bool:
        """Whether a failed call is known to be much shorter than the last that was served."""
        previous = self._last_served.get(call.model)
        if previous is None or not call.is_drop:
            return False
        before = self._calls[previous]
        if call.prompt_chars and before.characters:
            return sum(call.prompt_chars.values()) < _SHORT * before.characters
        tokens = call.prompt_tokens_original
        return tokens is not None and 0 < tokens < _SHORT * before.tokens

    def _setup(self, position: int, call: Call, overlap: Overlap | None) -> int:
        """The first call with this system prompt and these tools. With neither, it is this one."""
        lineage = call.lineage
        if lineage is not None and not _has_no_setup(lineage):
            first = self._first_filed([("setup", lineage.system, lineage.tools)])
            return position if first is None else first
        if lineage is None and overlap and overlap.shared >= _SETUP_TOKENS:
            closest = None if overlap.closest is None else self._calls.get(overlap.closest)
            return position if closest is None else closest.link.setup
        return position

    def _first_filed(self, keys: Sequence[Hashable]) -> int | None:
        found = (self._by_key.get(hash(key)) for key in keys)
        return next((position for position in found if position is not None), None)

    def _first_like(self, position: int) -> int:
        first = self._calls[position].link.repeats
        return position if first is None else first


def _has_no_setup(lineage: Lineage | None) -> bool:
    return lineage is not None and not (lineage.system or lineage.tools)


def _history(lineage: Lineage) -> Hashable:
    """Equal for calls that ask the same."""
    if lineage.reply:
        return "history", lineage.opening, lineage.messages, lineage.before_last, lineage.last
    return "history", lineage


def _offered(call: Call, lineage: Lineage) -> Iterator[Hashable]:
    """The keys under which a later call may look for this one."""
    yield "opening", lineage.opening
    yield "opening", lineage.opening, lineage.system, lineage.tools
    if call.is_drop and not call.placeholder:
        return  # its agent got no reply
    for choice in call.choices:
        whole, start = reply_marks(choice.text, choice.tool_calls)
        yield "reply", whole, lineage.last, lineage.opening, lineage.system
        for mark in (whole, start):
            yield "reply", mark, lineage.last
            yield "reply", mark, lineage.opening
        yield "reply", whole
        if choice.tool_calls:
            yield "tool call", start
    yield "exchange", lineage.last, lineage.opening, lineage.system
    yield "exchange", lineage.last, lineage.opening


def _sought(lineage: Lineage) -> list[Hashable]:
    """The keys of the call that sampled this request's last reply, the surest first."""
    return [
        # The agent has only added to its history.
        ("reply", lineage.reply, lineage.before_last, lineage.opening, lineage.system),
        # It has changed how the history begins, or has also added to the reply.
        ("reply", lineage.reply, lineage.before_last),
        ("reply", lineage.reply_start, lineage.before_last),
        # It has changed the reply beyond recognition.
        ("exchange", lineage.before_last, lineage.opening, lineage.system),
        ("exchange", lineage.before_last, lineage.opening),
        # It has masked the observation before the reply.
        ("reply", lineage.reply, lineage.opening),
        ("reply", lineage.reply_start, lineage.opening),
        # It has changed both, and only the reply is left.
        ("tool call", lineage.reply_start),
        ("reply", lineage.reply),
    ]
