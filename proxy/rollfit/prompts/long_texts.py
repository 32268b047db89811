"""Size up a very long text before a tokenizer is given all of it.

A tokenizer cannot be interrupted, and one long word costs it a hundred times the time of prose and
about 70 bytes for each character. So such a text is first counted in short slices. Their sum is
not exact, since a slice may end inside a token, but it shows whether an exact count is of any use.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

ANY_WINDOW = 1 << 20  # stands in for one that nobody has stated

_SHORTEST_SURVEYED = 1 << 16  # characters
_LONGEST_WORD = 1 << 20  # that a tokenizer is given: half a second and 70 MB
_SLICE = 1 << 13
_WINDOWS_COUNTED = 8
_MOST_ADDED_BY_A_CUT = 16  # tokens; one inside a turn marker adds about seven


class Survey(NamedTuple):
    at_least: int
    about: int  # if the rest is like the part that was counted
    may_count: bool  # an exact count is both wanted and affordable


@cache
def longest_unsurveyed(window: int) -> int:
    """In characters."""
    return min(max(_SHORTEST_SURVEYED, _WINDOWS_COUNTED * window), _LONGEST_WORD)


def survey(text: str, window: int, count: Callable[[str], int]) -> Survey:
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
            return Survey(at_least, total * len(text) // (start + len(piece)), may_count=False)
        word += len(piece)
        if len(piece.split(maxsplit=1)) > 1:
            word = 0
        longest_word = max(longest_word, word)
    return Survey(at_least, total, may_count=longest_word <= _LONGEST_WORD)
