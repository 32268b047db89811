"""Which of a prompt's routes an earlier call of its episode already has.

A token's route is the experts that each layer chose for it. It depends on all that precedes the
token, so two calls share routes only as far as their ids and their media are the same. A reply's
last token is never run, and has none:

    call 1    prompt 1 2 3        reply 4 5    has routes for 1 2 3 4
    call 2    prompt 1 2 3 4 5 6  reply 7 8    adds those for         5 6 7

Ids are JSON text, as in matching.py.
"""

from collections.abc import Sequence
from typing import NamedTuple

from rollfit.core.record import Call
from rollfit.episode.matching import ids_in_common, shared_bytes

_MEDIUM_BYTES = 150  # an estimate of memory


class KnownRoutes(NamedTuple):
    """One choice of an earlier call, and the ids for which it has routes."""

    call_id: str
    choice: int
    ids: bytes

    def tokens_of(self, prompt: bytes) -> int:
        """How many of a prompt's tokens it covers.

        That never includes the last, from which the new reply's first token is drawn.
        """
        shared = ids_in_common(prompt, self.ids, shared_bytes(prompt, self.ids))
        return min(shared, prompt.count(b","))


class RoutedCall(NamedTuple):
    """What a later call needs to know in order to build on this one's routes."""

    call_id: str
    model: str | None
    media: list[tuple[int, int]]  # each one's digest, and an id at or before which it begins
    replies: dict[int, bytes]  # by choice, without the last id, as they follow the prompt: `,4,5`

    @classmethod
    def of(cls, call: Call) -> "RoutedCall | None":
        replies = {
            choice.index: b"".join([b",%d" % each for each in choice.token_ids[:-1]])
            for choice in call.choices
            if choice.routes and choice.token_ids and choice.prompt_token_ids is None
        }
        # A call that is read back from the store comes without its list of media.
        if not replies or ("saw_media" in call.notes and not call.media):
            return None
        starts = [image.start or 0 for image in call.images]
        if len(starts) != len(call.media):
            starts = [0] * len(call.media)
        return cls(call.id, call.model, list(zip(call.media, starts, strict=True)), replies)

    @property
    def size(self) -> int:
        """An estimate of its memory, in bytes."""
        return sum(map(len, self.replies.values())) + _MEDIUM_BYTES * len(self.media)

    def known(self, prompt: bytes, model: str | None, media: Sequence[int]) -> list[KnownRoutes]:
        """What holds for a later call with this model and these media. `prompt` is this call's."""
        if model != self.model:
            return []
        for place, (digest, start) in enumerate(self.media):
            if place >= len(media) or media[place] != digest:  # images of one size have equal ids
                before = b",".join(prompt[1:].split(b",", start)[:start])
                return [KnownRoutes(self.call_id, min(self.replies), b"[%s]" % before)]
        return [
            KnownRoutes(self.call_id, choice, b"%s%s]" % (prompt[:-1], reply))
            for choice, reply in self.replies.items()
        ]
