"""A turn, which is one sampled reply with its prompt, and what its record says about it."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from rollfit.core.media import begins_with
from rollfit.core.record import Call, Choice, Segment
from rollfit.core.sampling import NEUTRAL, shaping
from rollfit.core.wire import Json
from rollfit.training.options import BatchOptions

# How ids and logprobs are laid out in the bytes of a packed rollout.
ID = np.dtype("<i4")
LOGPROB = np.dtype("<f4")

_STANDS_FOR_NONE = -9999.0  # what vLLM sends for a logprob that is missing or minus infinity
_ROUNDING = 1e-3  # how far above 0 a certain token's logprob may come out


class Turn(Struct, frozen=True, eq=False):
    """One sampled reply with its prompt. A call that asked for `n` replies has `n` turns."""

    position: int  # of its call, in the rollout
    call: Call
    choice: Choice
    prompt: int | None  # a node of the trajectory's tree; None without the prompt's ids
    end: int | None  # the node of the prompt and the reply; None without the ids of either
    segments: Sequence[Segment]  # the reply, in order
    # What the model's input held besides its ids, by name. Each lists its items in the order of
    # the ids. "media" and "images" are the call's fields of those names.
    attachments: Mapping[str, Sequence[object]]
    lowest_id: int
    highest_id: int
    logprobs: bytes | None  # None unless there is a finite one for each id
    has_impossible_logprob: bool
    # Tokens that the server's usage counts, and for which it gave no ids. They are all put on the
    # first turn of their call.
    hidden_tokens: int = 0

    @property
    def tokens(self) -> int:
        """The number of ids in the reply."""
        return sum(segment.tokens for segment in self.segments)

    @property
    def seen_tokens(self) -> int:
        """The same, less the ids behind a stop string, whose text the agent never got."""
        return max(0, self.tokens - self.choice.tokens_past_stop)

    @property
    def weight_versions(self) -> list[int | None]:
        """Every version that may have sampled a part of the reply. An unknown one is None."""
        versions: list[int | None] = []
        for segment in self.segments:
            if segment.weight_version is None:  # it lies between the call's first and last
                versions += versions_of(self.call)
            else:
                versions.append(_as_number(segment.weight_version))
        return versions

    @property
    def token_versions(self) -> NDArray[np.int64]:
        """The version that sampled each of its tokens, or -1 where that is not known."""
        versions = [_as_number(segment.weight_version) for segment in self.segments]
        numbers = np.array([-1 if each is None else each for each in versions], np.int64)
        return numbers.repeat([segment.tokens for segment in self.segments])

    def staleness(self, trainers_version: int | None) -> int:
        """How many versions its oldest weights are behind the trainer's. 0 if that is not known."""
        known = [version for version in self.weight_versions if version is not None]
        if not known or trainers_version is None:
            return 0
        return max(0, trainers_version - min(known))

    def extends_attachments_of(self, earlier: "Turn") -> bool:
        """Whether each attachment begins with the earlier turn's, so that they may share a row.

        Equal ids are not enough: two images of one size have the same ids.
        """
        return all(
            begins_with(self.attachments.get(name, ()), before)
            for name, before in earlier.attachments.items()
        )


def make_turn(
    position: int,
    call: Call,
    choice: Choice,
    nodes: tuple[int | None, int | None],
    reply: bytes,
    logprobs: bytes | None,
) -> Turn:
    """`nodes` are those of the prompt and of the reply's end. `reply` is its packed ids."""
    ids = np.frombuffer(reply, ID)
    values = np.frombuffer(logprobs or b"", LOGPROB)
    lowest = float(values.min(initial=0))
    highest = float(values.max(initial=0))
    is_sound = len(values) == len(ids) and math.isfinite(lowest + highest)
    return Turn(
        position,
        call,
        choice,
        *nodes,
        segments=_segments(call, choice, len(ids)),
        attachments={"media": call.media, "images": call.images},
        lowest_id=int(ids.min(initial=0)),
        highest_id=int(ids.max(initial=0)),
        logprobs=logprobs if is_sound else None,
        has_impossible_logprob=is_sound and (lowest <= _STANDS_FOR_NONE or highest > _ROUNDING),
    )


def _segments(call: Call, choice: Choice, tokens: int) -> Sequence[Segment]:
    if choice.segments and sum(segment.tokens for segment in choice.segments) == tokens:
        return choice.segments
    first, last = versions_of(call)
    return [Segment(tokens, first if first == last else None)]


def is_cut(choice: Choice) -> bool:
    """Whether the reply ran into a token limit."""
    return choice.cut_by is not None or choice.finish_reason == "length"


def length_penalty(turn: Turn, options: BatchOptions) -> float:
    """DAPO's soft overlong punishment, against the limit that this reply was sampled under."""
    if is_cut(turn.choice):
        return options.penalty_factor
    limit = options.max_response_tokens
    if turn.call.max_tokens:
        limit = min(limit, turn.call.max_tokens)
    ramp = min(options.penalty_tokens or limit / 5, limit)
    excess = turn.tokens - (limit - ramp)
    share = min(max(excess / ramp, 0.0), 1.0)
    return options.penalty_factor * share


def versions_of(call: Call) -> tuple[int | None, int | None]:
    """The weight versions at the call's start and at its end. One that is no number is None."""
    at_end = call.weight_version
    if call.weight_version_at_end is not None or "spans_update" in call.notes:
        at_end = call.weight_version_at_end
    return _as_number(call.weight_version), _as_number(at_end)


def _as_number(version: object) -> int | None:
    if isinstance(version, int) and 0 <= version < 2**63:
        return version
    return None


def has_other_sampling(call: Call, trainers: Json | None) -> bool:
    """Whether the call drew its tokens otherwise than the trainer assumes."""
    if call.sampling is None or (trainers is None and call.sampling_pinned):
        return False
    assumed = trainers or {}
    left_out = assumed if call.default_sampling is None else call.default_sampling
    return shaping(left_out | call.sampling) != shaping(assumed)


def has_unknown_sampling(call: Call) -> bool:
    """Whether the call left a sampling field to a server default that its record lacks."""
    return call.default_sampling is None and not NEUTRAL.keys() <= (call.sampling or {}).keys()
