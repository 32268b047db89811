"""A turn, which is one sampled reply with its prompt, and what its record says about it."""

import math

import numpy as np
from msgspec import Struct

from rollfit.core.record import Call, Choice
from rollfit.core.sampling import NEUTRAL
from rollfit.core.shaping import shaping
from rollfit.core.wire import Json
from rollfit.training.options import BatchOptions
from rollfit.training.samples.packing import ID, LOGPROB

_STANDS_FOR_NONE = -9999.0  # what vLLM sends for a logprob that is missing or minus infinity
_ROUNDING = 1e-3  # how far above 0 a certain token's logprob may come out


class Turn(Struct, frozen=True, eq=False):
    position: int  # its call's, in the rollout
    call: Call
    choice: Choice
    prompt: int | None  # a node of the rollout's tree; None without the prompt's ids
    end: int | None  # the node of the prompt and the reply; None without the ids of either
    tokens: int  # the reply's ids
    lowest_id: int
    highest_id: int
    logprobs: bytes | None  # only if there is a finite one for each id
    has_impossible_logprob: bool
    # Its call sampled these too, by the server's usage, and gave no ids. The first choice has all.
    hidden_tokens: int = 0

    @property
    def seen_tokens(self) -> int:
        """Without the ids behind a stop string, whose text the agent never got."""
        return max(0, self.tokens - self.choice.tokens_past_stop)


def make_turn(
    position: int,
    call: Call,
    choice: Choice,
    nodes: tuple[int | None, int | None],
    reply: bytes,
    logprobs: bytes | None,
) -> Turn:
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
        tokens=len(ids),
        lowest_id=int(ids.min(initial=0)),
        highest_id=int(ids.max(initial=0)),
        logprobs=logprobs if is_sound else None,
        has_impossible_logprob=is_sound and (lowest <= _STANDS_FOR_NONE or highest > _ROUNDING),
    )


def is_cut(choice: Choice) -> bool:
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


def versions_of(call: Call) -> list[int | None]:
    """The weights at the call's start and, if they changed, at its end. None is no number."""
    versions = [call.weight_version]
    if call.weight_version_at_end is not None or "spans_update" in call.notes:
        versions.append(call.weight_version_at_end)
    return [each if isinstance(each, int) and 0 <= each < 2**63 else None for each in versions]


def has_other_sampling(call: Call, trainers: Json | None) -> bool:
    """Whether the call drew its tokens otherwise than the trainer assumes."""
    if call.sampling is None or (trainers is None and call.sampling_pinned):
        return False
    assumed = trainers or {}
    left_out = assumed if call.default_sampling is None else call.default_sampling
    return shaping(left_out | call.sampling) != shaping(assumed)


def has_unknown_sampling(call: Call) -> bool:
    """Whether it left a field to a default of the server's that its record does not give."""
    return call.default_sampling is None and not NEUTRAL.keys() <= (call.sampling or {}).keys()
