"""Tokenise only what is new in a prompt.

A tokenizer cuts its input at added tokens before it does anything else, so a prompt can be cut
just before one of them and its pieces counted apart. An agent's next turn repeats all pieces but
the last few.
"""

from collections.abc import Callable
from functools import cache, reduce
from typing import Any, NamedTuple

from rollfit.core import abandoning
from rollfit.core.errors import UncountableError
from rollfit.fitting.counts import Count, TooMany, plus
from rollfit.prompts.tokenizers import PROBES, CountEach

# Just under a size at which CPython doubles a dict. A full generation takes about 35 MB.
GENERATION = 349_000
_BATCH = 16  # pieces in one call to the tokenizer, which cannot be interrupted


ANY_WINDOW = 1 << 20  # stands in for a window that nobody has stated

_SHORTEST_SURVEYED = 1 << 16  # characters
_LONGEST_WORD = 1 << 20  # that a tokenizer is given: half a second and 70 MB
_SLICE = 1 << 13
_WINDOWS_COUNTED = 8
_MOST_ADDED_BY_A_CUT = 16  # tokens; one inside a turn marker adds about seven


class PieceCounter:
    """Remembers counts by a 64-bit hash, so its memory does not depend on the texts' length.

    There are two generations: when the young one is full it replaces the old one, and a hit in
    the old one is copied back. Threads need no lock, as a race can only lose an entry.
    """

    def __init__(
        self, count_each: CountEach, boundary: str | None, generation: int = GENERATION
    ) -> None:
        self._count_each = count_each
        self._boundary = boundary
        self._generation = generation
        self._young: dict[int, int] = {}
        self._old: dict[int, int] = {}

    def count_whole(self, text: str) -> int:
        # Python hashes a string's memory, which is the same for "\x01\x01" and "\u0101".
        key = hash(text) + len(text)
        count = self._young.get(key)
        return self._recall([key], [text], "") if count is None else count

    def measure(self, text: str, window: int) -> int:
        """The tokens of a bare text: exact, unless it is far too long for the window."""
        abandoning.check()
        if len(text) > longest_unsurveyed(window):
            found = _survey(text, window, self.count_whole)
            if not found.may_count:
                return found.about
        return self.count_whole(text)

    def count(self, text: str, window: int = ANY_WINDOW) -> Count:
        """Raises UncountableError."""
        if self._boundary is None:
            return self._count_alone(text, window)
        head, *pieces = text.split(self._boundary)
        longest = longest_unsurveyed(window)
        if len(text) <= longest:
            return self.count_whole(head) + self._count_after_boundary(pieces)
        short = [piece for piece in pieces if len(piece) <= longest]
        long = [self._boundary + piece for piece in pieces if len(piece) > longest]
        counts = (self._count_alone(each, window) for each in [head, *long])
        return reduce(plus, [*counts, self._count_after_boundary(short)])

    def _count_after_boundary(self, pieces: list[str]) -> int:
        assert self._boundary
        # Inverted, because these pieces are counted with the boundary in front.
        keys = [~(hash(piece) + len(piece)) for piece in pieces]
        return self._recall(keys, pieces, self._boundary)

    def _count_alone(self, text: str, window: int) -> Count:
        if len(text) <= longest_unsurveyed(window):
            return self.count_whole(text)
        found = _survey(text, window, self.count_whole)
        if found.may_count:
            return self.count_whole(text)
        if found.at_least <= window:
            raise UncountableError("it has a word that is too long to tokenise here")
        return TooMany(found.at_least, found.about)

    def _recall(self, keys: list[int], pieces: list[str], prefix: str) -> int:
        total = 0
        young = self._young
        new_keys, new_texts = [], []
        for key, piece in zip(keys, pieces, strict=True):
            if (count := young.get(key)) is not None:
                total += count
            elif (count := self._old.get(key)) is not None:
                total += self._remember(key, count)
            else:
                new_keys.append(key)
                new_texts.append(prefix + piece)
        for start in abandoning.checked(range(0, len(new_keys), _BATCH)):
            batch = slice(start, start + _BATCH)
            total += sum(map(self._remember, new_keys[batch], self._count_each(new_texts[batch])))
        return total

    def _remember(self, key: int, count: int) -> int:
        if len(self._young) >= self._generation:
            self._old, self._young = self._young, {}
        self._young[key] = count
        return count


def choose_boundary(tokenizer: Any, count_each: CountEach, prompts: list[str]) -> str | None:
    """The added token that recurs most in all of these sample prompts and is safe to cut before."""
    added = list(tokenizer.added_tokens_decoder.values())
    texts = [token.content for token in added]

    def recurrence(token: Any) -> int:
        return min((prompt.count(token.content) for prompt in prompts), default=0)

    for token in sorted(filter(recurrence, added), key=recurrence, reverse=True):
        boundary = str(token.content)
        if _always_starts_a_token(token, texts) and _cuts_exactly(boundary, count_each, prompts):
            return boundary
    return None


def _always_starts_a_token(token: Any, added: list[str]) -> bool:
    """Whether what comes before the token's text can neither change it nor be changed by it."""
    text = token.content
    if token.lstrip or token.single_word or text[0].isspace() or text[0].isalnum():
        return False
    starts = tuple(text[:length] for length in range(1, len(text)))
    return not any(text in other[1:] or other.endswith(starts) for other in added)


def _cuts_exactly(boundary: str, count_each: CountEach, prompts: list[str]) -> bool:
    texts = [*prompts, *(f"{probe}{boundary}{probe}{boundary}{boundary}" for probe in PROBES)]
    return list(map(PieceCounter(count_each, boundary).count, texts)) == count_each(texts)


# Very long texts


class _Survey(NamedTuple):
    at_least: int
    about: int  # if the rest is like the part that was counted
    may_count: bool  # an exact count is both wanted and affordable


@cache
def longest_unsurveyed(window: int) -> int:
    """The most characters that go to the tokenizer with no survey first."""
    return min(max(_SHORTEST_SURVEYED, _WINDOWS_COUNTED * window), _LONGEST_WORD)


def _survey(text: str, window: int, count: Callable[[str], int]) -> _Survey:
    """Size up a very long text, in short slices, before a tokenizer is given all of it.

    A tokenizer cannot be interrupted, and one long word costs it a hundred times the time of prose
    and about 70 bytes for each character. The sum of the slices is not exact, since one may end
    inside a token, but it shows whether an exact count is of any use.
    """
    total = 0
    at_least = 0
    word = 0  # characters since the last slice with two words
    longest_word = 0
    for start in range(0, len(text), _SLICE):
        piece = text[start : start + _SLICE]
        tokens = count(piece)
        total += tokens
        at_least += max(0, tokens - _MOST_ADDED_BY_A_CUT)
        if at_least > _WINDOWS_COUNTED * window:
            return _Survey(at_least, total * len(text) // (start + len(piece)), may_count=False)
        word += len(piece)
        if len(piece.split(maxsplit=1)) > 1:
            word = 0
        longest_word = max(longest_word, word)
    return _Survey(at_least, total, may_count=longest_word <= _LONGEST_WORD)
