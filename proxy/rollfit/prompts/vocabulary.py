"""Between text and ids, for the few places that need the ids themselves and not their number."""

from collections.abc import Sequence
from typing import Any

from rollfit.prompts.tokenizers import Encode


class Vocabulary:
    def __init__(self, tokenizer: Any, encode: Encode) -> None:
        self._tokenizer = tokenizer
        self.encode = encode
        # Turn markers, end tokens and the like, by id.
        self.markers: dict[int, str] = {
            number: token.content for number, token in tokenizer.added_tokens_decoder.items()
        }

    def decode(self, ids: Sequence[int], *, with_special: bool) -> str:
        text: str = self._tokenizer.decode(
            ids, skip_special_tokens=not with_special, clean_up_tokenization_spaces=False
        )
        return text

    def encode_after(self, anchor: str, text: str) -> list[int] | None:
        """The ids of `text` where it follows `anchor`. None if a token would span the two.

        SentencePiece puts a space before a text that stands alone.
        """
        start = self.encode(anchor)
        ids = self.encode(anchor + text)
        if ids[: len(start)] != start:
            return None
        return ids[len(start) :]
