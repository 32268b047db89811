"""Sort the policy's calls in one rollout into its main, side and abandoned conversations."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from rollfit.training.options import BatchOptions, Conversation, ConversationKind
from rollfit.training.samples.links import sampled_tokens
from rollfit.training.samples.trajectory import Trajectory


class ConversationFacts(NamedTuple):
    """One conversation, by the positions of its calls. A user's predicate gets `Conversation`."""

    kind: ConversationKind
    positions: list[int]
    is_selected: bool  # by the option `conversations`


def conversations_of(
    trajectory: Trajectory, positions: Sequence[int], options: BatchOptions
) -> list[ConversationFacts]:
    """Put each of `positions` into one conversation. An abandoned call is one of its own."""
    threads: dict[int | None, list[int]] = {}
    for position in positions:
        threads.setdefault(trajectory.links[position].thread, []).append(position)
    main = _main_threads(trajectory, threads)
    abandoned = _abandoned(trajectory, positions)

    found: list[tuple[ConversationKind, list[int]]] = [
        ("main", [at for at in positions if trajectory.links[at].thread in main]),
        *(("side", calls) for thread, calls in threads.items() if thread not in main),
    ]
    found = [(kind, [at for at in calls if at not in abandoned]) for kind, calls in found]
    found += [("abandoned", [position]) for position in sorted(abandoned)]
    return [
        ConversationFacts(kind, calls, _is_selected(trajectory, kind, calls, options))
        for kind, calls in found
        if calls
    ]


def _main_threads(trajectory: Trajectory, threads: dict[int | None, list[int]]) -> set[int | None]:
    """The threads that make up the main conversation. A thread is a chain of linked calls.

    The leading thread has the most calls, and among equals the longest prompt. Threads that tie on
    both all lead. A title that quotes the answer has the longer prompt, so an afterthought wins no
    tie.

    Every thread that shares a setup (a system prompt and tools) with a leading one is main too, and
    so are calls whose thread is not known.
    """
    lengths = {turn.position: trajectory.tree.length(turn.prompt or 0) for turn in trajectory.turns}

    def longest_prompt(position: int) -> int:
        call = trajectory.calls[position]
        return call.prompt_tokens_original or call.prompt_tokens or lengths.get(position, 0)

    sizes = {
        thread: (len(calls), max(map(longest_prompt, calls)))
        for thread, calls in threads.items()
        if thread is not None
    }
    most = max((calls for calls, _ in sizes.values()), default=0)
    tokens = sampled_tokens(trajectory.turns)
    leading: list[int] = []
    for thread, size in sizes.items():
        if size[0] < most:
            continue
        if leading and _is_afterthought(trajectory, threads[thread], threads[leading[0]], tokens):
            continue
        if not leading or size > sizes[leading[0]]:
            leading = [thread]
        elif size == sizes[leading[0]]:
            leading.append(thread)
    setups = {trajectory.links[at].setup for thread in leading for at in threads[thread]}
    sharing = [
        thread
        for thread, calls in threads.items()
        if any(trajectory.links[at].setup in setups for at in calls)
    ]
    return {None, *sharing}


def _is_afterthought(
    trajectory: Trajectory, later: Sequence[int], earlier: Sequence[int], tokens: Counter[int]
) -> bool:
    """Whether `later` began after `earlier` had ended, has another setup, and sampled less."""
    began = min(trajectory.intervals[at].start for at in later)
    setups = {trajectory.links[at].setup for at in earlier}
    return (
        all(began > trajectory.intervals[at].end for at in earlier)
        and not any(trajectory.links[at].setup in setups for at in later)
        and sum(tokens[at] for at in later) < sum(tokens[at] for at in earlier)
    )


def _abandoned(trajectory: Trajectory, positions: Sequence[int]) -> set[int]:
    """Replies that nothing builds on, whose history was sent again after they had arrived."""
    links = trajectory.links
    built_on = {links[at].parent for at in positions if links[at].has_reply}
    asked_again: dict[int, float] = {}  # by the first call with a history, when the last began
    abandoned = set()
    for position in reversed(positions):
        call = trajectory.calls[position]
        first = links[position].repeats
        if first is None:
            first = position
        again = asked_again.get(first, -math.inf)
        interval = trajectory.intervals[position]
        if again >= interval.end and not call.is_drop and position not in built_on:
            abandoned.add(position)
        asked_again[first] = max(again, interval.start)
    return abandoned


def _is_selected(
    trajectory: Trajectory, kind: ConversationKind, positions: Sequence[int], options: BatchOptions
) -> bool:
    if callable(options.conversations):
        calls = [trajectory.calls[position] for position in positions]
        return bool(options.conversations(Conversation(kind, calls, trajectory.rollout)))
    return options.conversations != "main" or kind == "main"
