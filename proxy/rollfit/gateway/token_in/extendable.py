"""What a later prompt needs to know of a turn in order to extend its ids."""

import sys
from typing import NamedTuple

from rollfit.core.wire import dumps
from rollfit.episode.history import Reasons, Said
from rollfit.fitting.extension import Omissions

_REPLY_BYTES = 1000  # an estimate, beside its ids


class Sampled(NamedTuple):
    """One choice of a reply."""

    said: Said
    ids: bytes | None  # as JSON, without the brackets. None if no prompt may be built on them
    tokens: int = 0
    stop_id: int | None = None
    last_ids: frozenset[int] = frozenset()
    last_id: int | None = None


class PromptFacts(NamedTuple):
    """What is known of a prompt, apart from its ids. `Episodes.texts_of` has those."""

    tokens: int
    omissions: Omissions
    task_cut: bool
    reasons: Reasons  # how it holds any earlier reply's reasoning
    reasonings: frozenset[int]  # digests of the earlier replies' reasoning that it was made from


class Extendable(NamedTuple):
    history: int  # the digest of the whole request: see episode/history.py
    prompt: PromptFacts
    replies: tuple[Sampled, ...]
    is_extension: bool  # so it shares the texts in its `omissions` with its parent

    @property
    def size(self) -> int:
        """An estimate of its memory, in bytes."""
        changed = self.prompt.omissions.changed
        texts = list(changed.values())
        if self.is_extension:
            texts = texts[-1:]
        # Each entry of these holds a number, which takes about as much again.
        tables = 2 * (sys.getsizeof(self.prompt.reasonings) + sys.getsizeof(changed))
        replies = sum(_REPLY_BYTES + len(reply.ids or b"") for reply in self.replies)
        return len(dumps(texts)) + tables + replies
