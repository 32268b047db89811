"""The part of a record that says what the model wrote.

A search reads this of every call in a store, and decoding so little is several times as quick as
decoding it all. The fields are those of `core.record.Call`, under the same names.
"""

import msgspec
from msgspec import Raw, Struct

from rollfit.store.rows import CallRow, Codec, RecordStart


class ToolFunction(Struct, frozen=True, gc=False):
    name: str | None = None
    arguments: str | None = None


class WrittenToolCall(Struct, frozen=True, gc=False):
    function: ToolFunction = ToolFunction()


class WrittenChoice(Struct, frozen=True, gc=False):
    text: str | None = None
    reasoning: str | None = None
    tool_calls: list[WrittenToolCall] | None = None
    token_ids: Raw = Raw(msgspec.msgpack.encode(None))

    @property
    def ids(self) -> list[int]:
        return msgspec.msgpack.decode(self.token_ids, type=list[int] | None) or []


class Replies(Struct, frozen=True, gc=False):
    """Of one call."""

    mode: str = "train"
    model: str | None = None
    base_model: str | None = None
    placeholder: bool = False
    choices: list[WrittenChoice] = []


_decode = msgspec.msgpack.Decoder(RecordStart[Replies]).decode


def replies_in(row: CallRow, codec: Codec) -> Replies:
    return _decode(codec.decompress(row.record)).call
