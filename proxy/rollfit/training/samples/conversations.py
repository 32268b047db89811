"""Sort the policy's calls in one rollout into its main, side and abandoned conversations."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rollfit.training.options import BatchOptions, Conversation, ConversationKind
from rollfit.training.samples.episodes import Episode


class Strand(NamedTuple):
    """A conversation, by the positions of its calls."""

    kind: ConversationKind
    positions: list[int]
    is_selected: bool


def strands_of(episode: Episode, positions: Sequence[int], options: BatchOptions) -> list[Strand]:
    """Each of `positions` is in one strand. An abandoned call is a strand of its own."""
    threads: dict[int | None, list[int]] = {}
    for position in positions:
        threads.setdefault(episode.links[position].thread, []).append(position)
    main = _main_threads(episode, threads)
    abandoned = _abandoned(episode, positions)

    found: list[tuple[ConversationKind, list[int]]] = [
        ("main", [at for at in positions if episode.links[at].thread in main]),
        *(("side", calls) for thread, calls in threads.items() if thread not in main),
    ]
    found = [(kind, [at for at in calls if at not in abandoned]) for kind, calls in found]
    found += [("abandoned", [position]) for position in sorted(abandoned)]
    return [
        Strand(kind, calls, _is_selected(episode, kind, calls, options))
        for kind, calls in found
        if calls
    ]


def _main_threads(episode: Episode, threads: dict[int | None, list[int]]) -> set[int | None]:
    """The one with the most calls, then the longest prompt, and those that share its setup.

    Threads that tie on both are all main, and so are calls of which nothing is known.
    """
    lengths = {turn.position: episode.tree.length(turn.prompt or 0) for turn in episode.turns}

    def longest_prompt(position: int) -> int:
        call = episode.calls[position]
        return call.prompt_tokens_original or call.prompt_tokens or lengths.get(position, 0)

    sizes = {
        thread: (len(calls), max(map(longest_prompt, calls)))
        for thread, calls in threads.items()
        if thread is not None
    }
    largest = max(sizes.values(), default=None)
    leading = [thread for thread, size in sizes.items() if size == largest]
    setups = {episode.links[at].setup for thread in leading for at in threads[thread]}
    sharing = [
        thread
        for thread, calls in threads.items()
        if any(episode.links[at].setup in setups for at in calls)
    ]
    return {None, *sharing}


def _abandoned(episode: Episode, positions: Sequence[int]) -> set[int]:
    """Replies that nothing builds on, whose history was sent again after they had arrived."""
    links = episode.links
    built_on = {links[at].parent for at in positions if links[at].has_reply}
    asked_again: dict[int, float] = {}  # by the first call with a history, when the last began
    abandoned = set()
    for position in reversed(positions):
        call = episode.calls[position]
        first = links[position].repeats
        if first is None:
            first = position
        again = asked_again.get(first, -math.inf)
        ended = call.timing.started_at + call.timing.total
        if again >= ended and not call.is_drop and position not in built_on:
            abandoned.add(position)
        asked_again[first] = max(again, call.timing.started_at)
    return abandoned


def _is_selected(
    episode: Episode, kind: ConversationKind, positions: Sequence[int], options: BatchOptions
) -> bool:
    if callable(options.conversations):
        calls = [episode.calls[position] for position in positions]
        return bool(options.conversations(Conversation(kind, calls, episode.rollout)))
    return options.conversations == "all" or kind == "main"
