"""A rollout in a size that grows linearly with its turns: each prompt is what it adds to another.

Arrays are little-endian bytes, for `numpy.frombuffer`: int32 for ids, and float32 for logprobs.
"""

from msgspec import Struct

from rollfit.core.record import Call, Rollout


class PackedPrompt(Struct, frozen=True, array_like=True):
    """The first `kept` ids of an earlier call's prompt, and then `added`.

    The two prompts may share more than `kept`: it is what the writer knew, and not the most.
    """

    base: int | None  # that call's position in the rollout
    kept: int
    added: bytes


class PackedChoice(Struct, frozen=True, array_like=True):
    """The arrays of one choice. Each is None where the record has none."""

    token_ids: bytes | None
    logprobs: bytes | None
    prompt_token_ids: bytes | None  # whole; only in a call with several prompts


class PackedCall(Struct, frozen=True, array_like=True):
    call: Call  # with no request, no prompt ids, and no arrays in its choices
    prompt: PackedPrompt | None
    choices: list[PackedChoice]  # beside `call.choices`


class PackedRollout(Struct, frozen=True, array_like=True):
    rollout: Rollout  # with no calls
    calls: list[PackedCall]
