"""Sort the policy's calls in one rollout into its main, side and abandoned conversations."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from rollfit.training.options import BatchOptions, Conversation, ConversationKind
from rollfit.training.samples.episodes import Episode
from rollfit.training.samples.links import sampled_tokens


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

    Threads that tie on both are all main, and so are calls of which nothing is known. A title
    that quotes the answer has the longer prompt, so an afterthought wins no tie.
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
    most = max((calls for calls, _ in sizes.values()), default=0)
    tokens = sampled_tokens(episode.turns)
    leading: list[int] = []
    for thread, size in sizes.items():
        if size[0] < most:
            continue
        if leading and _is_afterthought(episode, threads[thread], threads[leading[0]], tokens):
            continue
        if not leading or size > sizes[leading[0]]:
            leading = [thread]
        elif size == sizes[leading[0]]:
            leading.append(thread)
    setups = {episode.links[at].setup for thread in leading for at in threads[thread]}
    sharing = [
        thread
        for thread, calls in threads.items()
        if any(episode.links[at].setup in setups for at in calls)
    ]
    return {None, *sharing}


def _is_afterthought(
    episode: Episode, later: Sequence[int], earlier: Sequence[int], tokens: Counter[int]
) -> bool:
    """Whether it began after the other had ended, has another setup, and sampled less."""
    began = min(episode.spans[at].start for at in later)
    setups = {episode.links[at].setup for at in earlier}
    return (
        all(began > episode.spans[at].end for at in earlier)
        and not any(episode.links[at].setup in setups for at in later)
        and sum(tokens[at] for at in later) < sum(tokens[at] for at in earlier)
    )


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
        span = episode.spans[position]
        if again >= span.end and not call.is_drop and position not in built_on:
            abandoned.add(position)
        asked_again[first] = max(again, span.start)
    return abandoned


def _is_selected(
    episode: Episode, kind: ConversationKind, positions: Sequence[int], options: BatchOptions
) -> bool:
    if callable(options.conversations):
        calls = [episode.calls[position] for position in positions]
        return bool(options.conversations(Conversation(kind, calls, episode.rollout)))
    return options.conversations != "main" or kind == "main"
