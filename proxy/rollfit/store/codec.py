"""A record as bytes: MessagePack in zstd. All of this is part of the store's format."""

from array import array

import msgspec
import zstandard
from msgspec.structs import replace

from rollfit.core.record import Call

# The words that every record repeats, which are an eighth of its size. Stored records refer to
# these exact bytes, so they must never change, even when the record gains a field.
_WORDS = """
    id rollout_id attempt_id mode train api chat stream model weight_version retry_of response_id
    upstream status outcome passed is_drop drop_reason message placeholder task_cut cut notes window
    prompt_cap response_cap counted_by local prompt_tokens_original prompt_tokens reply_tokens
    max_tokens_requested max_tokens prompt_chars system user assistant prompt_token_ids choices
    index token_ids logprobs finish_reason cut_by text reasoning tool_calls type function name
    arguments timing started_at total paused overhead first_token request
"""
_DICTIONARY = b"\xc0".join(map(msgspec.msgpack.encode, _WORDS.split()))

# A call, and for each choice the logprobs that were taken out of it and packed.
_Stored = tuple[Call, list[bytes | None]]


class Codec:
    """For one thread at a time."""

    def __init__(self) -> None:
        words = zstandard.ZstdCompressionDict(_DICTIONARY, zstandard.DICT_TYPE_RAWCONTENT)
        words.precompute_compress(level=1)
        self._compress = zstandard.ZstdCompressor(level=1, dict_data=words).compress
        self.decompress = zstandard.ZstdDecompressor(dict_data=words).decompress
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(_Stored).decode

    def encode(self, call: Call) -> bytes:
        choices = []
        packed = []
        for choice in call.choices:
            singles = _singles(choice.logprobs)
            if singles:
                choice = replace(choice, logprobs=None)
            choices.append(choice)
            packed.append(singles)
        stored = (replace(call, choices=choices), packed)
        return self._compress(self._encode(stored))

    def decode(self, data: bytes) -> Call:
        call, packed = self._decode(self.decompress(data))
        choices = []
        for choice, singles in zip(call.choices, packed, strict=True):
            if singles:
                choice = replace(choice, logprobs=array("f", singles).tolist())
            choices.append(choice)
        return replace(call, choices=choices)


def _singles(logprobs: list[float] | None) -> bytes | None:
    """vLLM's logprobs are single precision. They are kept so only where that loses nothing."""
    singles = array("f", logprobs or ())
    if singles.tolist() != logprobs:
        return None
    return singles.tobytes()
