"""Find where two rollouts part: the first prompt or reply in which they differ."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Literal, NamedTuple

import numpy as np

from rollfit.episode.matching import shared_bytes
from rollfit.review.display import words
from rollfit.review.display.prompt_text import decoded, runs_of
from rollfit.review.reading.as_trained import ID
from rollfit.review.reading.detokenizing import Detokenizer
from rollfit.review.reading.transcript import Transcript, TranscriptTurn

Part = Literal["prompt", "reply"]


class Side(NamedTuple):
    """One of the two rollouts."""

    transcript: Transcript
    detokenizers: Mapping[int, Detokenizer]  # by the turn's number

    @property
    def turns(self) -> Sequence[TranscriptTurn]:
        """A title, a judge or a retry comes at any time, so only the main turns line up."""
        return self.transcript.conversations.get("main", self.transcript.turns)


class Parting(NamedTuple):
    shared_turns: int
    part: Part | None  # of the next turn. None if one of the two has no more turns.
    texts: tuple[str, ...] = ()  # that part on each side
    at: int = 0  # the first character in which those differ


def parting(left: Side, right: Side) -> Parting | None:
    """None if they are the same to the end."""
    for shared, (ours, theirs) in enumerate(zip_longest(left.turns, right.turns)):
        if ours is None or theirs is None:
            return Parting(shared, None)
        pairs = zip(_parts(left, ours), _parts(right, theirs), strict=True)
        for (part, our_ids, our_text), (_, their_ids, their_text) in pairs:
            # The same text may have been sampled as other ids, or come with none.
            if (our_ids, our_text) != (their_ids, their_text):
                at = shared_bytes(our_text.encode("utf-32-le"), their_text.encode("utf-32-le")) // 4
                return Parting(shared, part, (our_text, their_text), at)
    return None


def _parts(side: Side, turn: TranscriptTurn) -> Iterator[tuple[Part, list[int], str]]:
    """The ids and the text of what the turn added to its prompt, and then of its replies."""
    detokenizer = side.detokenizers.get(turn.number)
    prompts = side.transcript.prompts(turn)
    added = [ids for prompt in prompts for kind, ids in prompt.changes if kind != "removed"]
    prompt_ids = np.frombuffer(b"".join(added), ID).tolist()
    images = {mark: image for prompt in prompts for mark, image in prompt.images.items()}
    parts = [*decoded(prompt_ids, images, detokenizer), *side.transcript.unplaced_images(turn)]
    yield "prompt", prompt_ids, "".join(run.text for run in runs_of(parts, None))

    replies = [reply for prompt in prompts for reply in prompt.replies]
    texts = [
        detokenizer.text(reply.ids)
        if detokenizer and reply.ids
        else words.server_text(reply.choice)
        for reply in replies
    ]
    yield "reply", [token for reply in replies for token in reply.ids], "\n".join(texts)
