"""A row's routed experts, joined from the files of its turns and of the calls that they build on.

A choice's file has the tokens that its call was the first to run, and its record names the choice
that has those before them. episode/experts.py has an example.
"""

import io
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollfit.core.errors import StoreError
from rollfit.core.record import Routes
from rollfit.episode.tree import TokenTree
from rollfit.training.samples.turns import Turn

ChoiceName = tuple[str, int]  # its call's id, and its index


class TurnRoutes(NamedTuple):
    routes: Routes
    stop: int  # the token before which its file ends


class _Part(NamedTuple):
    """The tokens from `start` to `stop`, which come from one file."""

    source: TurnRoutes
    start: int
    stop: int


def name_of(turn: Turn) -> ChoiceName:
    return turn.call.id, turn.choice.index


def whole_routes(
    turns: Iterable[Turn], tree: TokenTree, lost_files: Collection[str]
) -> dict[ChoiceName, TurnRoutes]:
    """Those of the turns that have a route for every token, and made for these very ids."""
    found: dict[ChoiceName, TurnRoutes] = {}
    ends: dict[ChoiceName, int] = {}
    for turn in turns:
        routes = turn.choice.routes
        if routes is None or turn.end is None or routes.file in lost_files:
            continue
        before = 0
        if routes.base is not None and routes.base in found:
            before = min(found[routes.base].stop, tree.shared(ends[routes.base], turn.end))
        if routes.start <= before:
            found[name_of(turn)] = TurnRoutes(routes, tree.length(turn.end) - 1)
            ends[name_of(turn)] = turn.end
    return found


def joined(
    turns: Sequence[Turn],
    whole: Mapping[ChoiceName, TurnRoutes],
    read_files: Callable[[Iterable[str]], Iterator[bytes]],
) -> NDArray[Any] | None:
    """Of a row with these turns. Each turn gives the tokens that it adds to the row."""
    if not turns or any(name_of(turn) not in whole for turn in turns):
        return None
    parts: list[_Part] = []
    for turn in turns:
        parts += _parts(whole[name_of(turn)], parts[-1].stop if parts else 0, whole)
    files = read_files(part.source.routes.file for part in parts)
    return np.concatenate([_tokens_of(*each) for each in zip(parts, files, strict=True)])


def _parts(source: TurnRoutes, start: int, whole: Mapping[ChoiceName, TurnRoutes]) -> list[_Part]:
    """Those of one turn from this token on, in order."""
    parts = []
    stop = source.stop
    while stop > start:
        first = max(source.routes.start, start)
        if first < stop:
            parts.append(_Part(source, first, stop))
            stop = first
        if source.routes.base is not None:
            source = whole[source.routes.base]
    return parts[::-1]


def _tokens_of(part: _Part, file: bytes) -> NDArray[Any]:
    routes, stop = part.source
    array: NDArray[Any] = np.load(io.BytesIO(file))
    if len(array) != stop - routes.start:
        raise StoreError(
            f"The routes in {routes.file} are for {len(array)} tokens, and their turn has "
            f"{stop - routes.start}. Do not change the ids of a call that has routes."
        )
    return array[part.start - routes.start : part.stop - routes.start]
