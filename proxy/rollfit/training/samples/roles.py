"""Calls in which the policy's own weights play another part: a grader, or a simulated user.

Both belong at the rollout's `judge_url`. At its base URL they would be trained with the agent's
reward, so that the grader learns to be generous, and the user to be easy.
"""

from collections.abc import Sequence

from rollfit.core.record import Call
from rollfit.episode.lineage import ends_with_message
from rollfit.training.samples.episodes import Episode


def grades_in(episode: Episode) -> frozenset[int]:
    """The positions of lone calls under a new name that quote the last answer."""
    live = episode.live()
    built_on = {episode.links[position].parent for position in live}
    names: set[str | None] = set()  # by which the agent itself has called
    grades = set()
    for position in live:
        call, link = episode.calls[position], episode.links[position]
        is_lone = position not in built_on and (link.thread == position or not link.has_reply)
        name = call.model_requested or call.model
        if is_lone and "quotes_answer" in call.notes and name not in names:
            grades.add(position)
        else:
            names.add(name)
    return frozenset(grades)


def dialogue_in(episode: Episode, positions: Sequence[int]) -> frozenset[int]:
    """Of `positions`, those in two conversations whose replies are each other's user messages."""
    hearing = set()  # pairs of threads: the one that was told, and the one that had said it
    previous = None
    for position in positions:
        call = episode.calls[position]
        if call.is_drop:
            continue
        if previous is not None and _is_told(call, episode.calls[previous]):
            hearing.add((episode.links[position].thread, episode.links[previous].thread))
        previous = position
    sides = {one for one, other in hearing if one != other and (other, one) in hearing}
    return frozenset(at for at in positions if episode.links[at].thread in sides)


def _is_told(call: Call, earlier: Call) -> bool:
    if call.lineage is None:
        return False
    return any(ends_with_message(call.lineage, each.text or "") for each in earlier.choices)
