"""A rollout in a size that grows linearly with its turns: each prompt is what it adds to another.

Arrays are little-endian bytes, for `numpy.frombuffer`: int32 for ids, and float32 for logprobs.
"""

import sys
from array import array

from msgspec import Struct
from msgspec.structs import replace

from rollfit.core.media import Media, PackedMedia, media_of, pack_media
from rollfit.core.record import Call, Choice, Rollout


class PackedPrompt(Struct, frozen=True, array_like=True):
    """The first `kept` ids of an earlier call's prompt, and then `added`.

    The two prompts may share more than `kept` ids, since the writer does not seek the most.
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
    call: Call  # with no request, no prompt ids, no media, and no arrays in its choices
    prompt: PackedPrompt | None
    choices: list[PackedChoice]  # beside `call.choices`
    media: PackedMedia | None = None  # None if its prompt has none


class PackedRollout(Struct, frozen=True, array_like=True):
    rollout: Rollout  # with no calls
    calls: list[PackedCall]


def pack_call(
    call: Call, prompt: PackedPrompt | None, media: PackedMedia | None = None
) -> PackedCall:
    choices = [
        replace(choice, token_ids=None, logprobs=None, prompt_token_ids=None)
        for choice in call.choices
    ]
    bare = replace(call, prompt_token_ids=None, request=None, images=[], media=[], choices=choices)
    return PackedCall(bare, prompt, list(map(_arrays, call.choices)), media)


def files_named(call: Call, media: PackedMedia | None) -> list[str]:
    """The SHA-256 of each file that a call needs, less those that it keeps of its base's.

    The store keeps these for as long as the call, and tells a reader which of them are lost.
    """
    images = [image.file for image in media.images] if media else []
    return images + [choice.routes.file for choice in call.choices if choice.routes]


def all_files_of(call: Call) -> list[str]:
    """The same for a whole record, which has no base."""
    return files_named(call, pack_media(media_of(call), None, Media()))


def _arrays(choice: Choice) -> PackedChoice:
    reply = logprobs = prompt = None
    if choice.token_ids is not None:
        reply = pack_ids(choice.token_ids)
    if choice.logprobs is not None:
        logprobs = _little_endian(array("f", choice.logprobs))
    if choice.prompt_token_ids is not None:
        prompt = pack_ids(choice.prompt_token_ids)
    return PackedChoice(reply, logprobs, prompt)


def pack_ids(ids: list[int]) -> bytes:
    """An id that int32 cannot hold becomes -1, which no vocabulary has either."""
    try:
        return _little_endian(array("i", ids))
    except OverflowError:
        return pack_ids([token if 0 <= token < 2**31 else -1 for token in ids])


def _little_endian(values: "array[int] | array[float]") -> bytes:
    if sys.byteorder == "big":
        values.byteswap()
    return values.tobytes()
