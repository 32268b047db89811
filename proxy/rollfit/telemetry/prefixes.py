"""Whether a turn's prompt begins with the ids of an earlier turn, so that one row can hold both.

The ids stay the JSON text that upstream sent. All that is kept of a turn is the length and the
checksum of that text, continued by its reply, so a prompt is read once and never decoded.

An end that has been extended is forgotten. Otherwise a turn that breaks with its parent would still
pass for an extension of its grandparent.
"""

import zlib
from collections.abc import Hashable
from typing import Literal, NamedTuple

from cachetools import LRUCache

from rollfit.core.record import Call, Cut
from rollfit.core.wire import compact_ids, dumps

Prefix = Literal["kept", "cut", "changed"]

_MOST_CONVERSATIONS = 16_384
_MOST_ENDS = 8  # an agent may go on from any of a turn's choices, or of its tries


class _End(NamedTuple):
    """Of a prompt and its reply as the text `[1,2,3,`, with which a longer prompt would begin."""

    length: int
    checksum: int


class _Conversation(NamedTuple):
    ends: tuple[_End, ...]  # newest first
    # Of its latest turn:
    prompt: _End
    cut: Cut | None


class Prefixes:
    def __init__(self) -> None:
        self._conversations: LRUCache[Hashable, _Conversation] = LRUCache(_MOST_CONVERSATIONS)

    def follow(self, call: Call, prompt_ids: bytes) -> Prefix | None:
        """Remember this turn. None if it begins a conversation, or repeats its latest prompt."""
        key = (call.rollout_id, call.attempt_id, call.lineage and call.lineage.opening)
        earlier = self._conversations.get(key)
        ends = earlier.ends if earlier else ()
        if b" " in prompt_ids:
            prompt_ids = compact_ids(prompt_ids)
        prompt, extended = _read(memoryview(prompt_ids)[:-1], ends)
        replies = [choice.token_ids for choice in call.choices[:_MOST_ENDS] if choice.token_ids]
        new = [_continued(prompt, reply) for reply in replies]
        old = [end for end in ends if end != extended]
        self._conversations[key] = _Conversation((*new, *old)[:_MOST_ENDS], prompt, call.cut)

        holds_no_reply = call.lineage and not call.lineage.reply
        if earlier is None or holds_no_reply or prompt == earlier.prompt:
            return None
        if extended:
            return "kept"
        if call.cut is not None and call.cut != earlier.cut:
            return "cut"
        return "changed"


def _read(prompt: memoryview, ends: tuple[_End, ...]) -> tuple[_End, _End | None]:
    """The prompt's own end, and the longest of these with which it begins."""
    position = checksum = 0
    extended = None
    for end in sorted(ends):
        checksum = zlib.crc32(prompt[position : end.length], checksum)
        position = end.length
        if checksum == end.checksum:
            extended = end
    own = _End(len(prompt) + 1, zlib.crc32(b",", zlib.crc32(prompt[position:], checksum)))
    return own, own if own in ends else extended


def _continued(prompt: _End, reply: list[int]) -> _End:
    text = dumps(reply)[1:-1] + b","
    return _End(prompt.length + len(text), zlib.crc32(text, prompt.checksum))
