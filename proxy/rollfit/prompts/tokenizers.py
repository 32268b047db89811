"""The fastest way to tokenise that gives the same ids as transformers."""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import fastokens

# Counts the tokens of each text, adding no special tokens.
CountEach = Callable[[list[str]], list[int]]
# Gives the ids of one text, adding no special tokens.
Encode = Callable[[str], list[int]]

# Where libraries and pre-tokenizers tend to disagree: runs of spaces and digits, contractions,
# composed and decomposed accents, scripts without spaces, and either end of a text.
PROBES = (
    "",
    " ",
    "\n\n",
    "a  42 1234567 3.14159e-10 0x1F ١٢٣ ½",
    "  It's THEY'LL we'Ve don’t  \t tabs\r\n\r\n\n  end  ",
    'def f(x):\n        return {"k": [x**2, None]}  # ok?!...\n\n\n',
    "caf\u00e9 cafe\u0301 \ufb01 \u212b Straße İstanbul \u00a0\u2003\u2028\u200b\ufeff\u2581x",
    "漢字とカタカナ，한국어 ภาษาไทย हिन्दी Привет مرحبا 👩‍👩‍👧 🇩🇪",
    "camelCaseHTTPServer snake_case /a/b.txt <a href='x'>&amp;</a> " + "=" * 200 + " " * 70 + "x",
)


class Library(NamedTuple):
    name: str
    count_each: CountEach
    encode: Encode


def choose_library(tokenizer: Any) -> Library:
    """Try each library on the probes, alone and around the tokenizer's added tokens."""
    added = list(tokenizer.get_added_vocab())
    tokens = added[:32] + added[32:][-32:]
    probes = [*PROBES, *(f"{token}a {token} b\n{token}\n {token}{token}" for token in tokens)]
    # As on a server, this call also turns off any padding or truncation saved with the tokenizer.
    expected = [tokenizer.encode(probe, add_special_tokens=False) for probe in probes]
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or _ids(backend.encode_batch_fast, probes) != expected:
        return _transformers(tokenizer)
    # By default it starts a thread for each core, and each fills a cache of about 17 MB.
    os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
    # fastokens refuses the kinds of tokenizer that it does not implement.
    with contextlib.suppress(Exception):
        # Not tokenizer.json: transformers rebuilds parts of that as it loads.
        fast = fastokens.Tokenizer.from_json_str(backend.to_str())
        if _ids(fast.encode_batch, probes) == expected:
            return _fastokens(fast, _tokenizers(backend))
    return _tokenizers(backend)


def _ids(encode_batch: Any, texts: list[str]) -> list[list[int]]:
    return [encoding.ids for encoding in encode_batch(texts, add_special_tokens=False)]


def _fastokens(fast: Any, fallback: Library) -> Library:
    def count_one(text: str) -> int:
        try:
            # The flat form builds no Python objects, so it holds the GIL least.
            ids, _ = fast.encode_batch_flat([text])
        except ValueError:  # a byte that the vocabulary lacks, which tokenizers skips
            return fallback.count_each([text])[0]
        return len(memoryview(ids).cast("I"))

    def count(texts: list[str]) -> list[int]:
        return list(map(count_one, texts))

    def encode(text: str) -> list[int]:
        try:
            ids, _ = fast.encode_batch_flat([text])
        except ValueError:
            return fallback.encode(text)
        return memoryview(ids).cast("I").tolist()

    return Library("fastokens", count, encode)


def _tokenizers(backend: Any) -> Library:
    def count(texts: list[str]) -> list[int]:
        # Of tokenizers' methods, only the batch ones let other threads run.
        return list(map(len, backend.encode_batch_fast(texts, add_special_tokens=False)))

    return Library("tokenizers", count, lambda text: _ids(backend.encode_batch_fast, [text])[0])


def _transformers(tokenizer: Any) -> Library:
    lock = threading.Lock()  # a tokenizer written in Python promises nothing about threads

    def encode(text: str) -> list[int]:
        with lock:
            return list(tokenizer.encode(text, add_special_tokens=False))

    return Library("transformers", lambda texts: [len(encode(text)) for text in texts], encode)


class Vocabulary:
    """Between text and ids, for the few places that need the ids and not only their number."""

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
