"""Whether a turn's prompt begins with the ids of an earlier turn, so that one row can hold both.

The ids stay the JSON text that upstream sent. All that is kept of a turn is the length and the
checksum of that text, continued by its reply, so a prompt is read once and never decoded.
"""

import zlib
from collections.abc import Hashable
from typing import Literal, NamedTuple

from cachetools import LRUCache

from rollfit.core.record import Call, Cut
from rollfit.core.wire import compact_ids, dumps

Prefix = Literal["kept", "cut", "changed"]

_MOST_CONVERSATIONS = 16_384
_MOST_ENDS = 8  # an agent may send a turn again, or go on from any of a turn's choices


class _End(NamedTuple):
    """Of a prompt and its reply as the text `[1,2,3,`, with which a longer prompt would begin."""

    length: int
    checksum: int


class _Conversation(NamedTuple):
    ends: tuple[_End, ...]  # newest first
    cut: Cut | None  # of its latest turn


class Prefixes:
    def __init__(self) -> None:
        self._conversations: LRUCache[Hashable, _Conversation] = LRUCache(_MOST_CONVERSATIONS)

    def follow(self, call: Call, prompt_ids: bytes) -> Prefix | None:
        """Remember this turn. None if it goes on from no turn that is remembered."""
        key = (call.rollout_id, call.attempt_id, call.lineage and call.lineage.opening)
        earlier = self._conversations.get(key)
        ends = earlier.ends if earlier else ()
        if b" " in prompt_ids:
            prompt_ids = compact_ids(prompt_ids)
        prompt, extends = _read(memoryview(prompt_ids)[:-1], ends)
        replies = [choice.token_ids for choice in call.choices[:_MOST_ENDS] if choice.token_ids]
        if replies:
            ends = (*[_continued(prompt, reply) for reply in replies], *ends)
            self._conversations[key] = _Conversation(ends[:_MOST_ENDS], call.cut)

        if earlier is None or (call.lineage and not call.lineage.reply):
            return None
        if extends:
            return "kept"
        if call.cut is not None and call.cut != earlier.cut:
            return "cut"
        return "changed"


def _read(prompt: memoryview, ends: tuple[_End, ...]) -> tuple[_End, bool]:
    """The prompt's own end, and whether it passes through one of these on the way."""
    position = checksum = 0
    extends = False
    for end in sorted(ends):
        checksum = zlib.crc32(prompt[position : end.length], checksum)
        position = end.length
        extends = extends or checksum == end.checksum
    checksum = zlib.crc32(b",", zlib.crc32(prompt[position:], checksum))
    length = len(prompt) + 1
    own = _End(length, checksum)
    return own, extends or own in ends


def _continued(prompt: _End, reply: list[int]) -> _End:
    text = dumps(reply)[1:-1] + b","
    return _End(prompt.length + len(text), zlib.crc32(text, prompt.checksum))
