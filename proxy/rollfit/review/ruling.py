"""Run the trainer's code on one rollout at a time, so that a step of any size fits in memory.

Under default options, all that a rollout's verdicts need from the rest of its step is which of its
calls went to another model than the policy. So a `Cast` keeps the little that `Policy` reads of a
rollout. In most steps every call names one model, and then there is nothing to decide.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rollfit.core.record import Call, Rollout
from rollfit.store.browser import CalledModel
from rollfit.training.options import BatchOptions
from rollfit.training.samples.episodes import Episode
from rollfit.training.samples.links import Link
from rollfit.training.samples.policy import Policy
from rollfit.training.samples.standing import Standing, standing_of
from rollfit.training.samples.tree import TokenTree

_ANY_WIDTH = 2**31 - 1
OPTIONS = BatchOptions(max_prompt_tokens=_ANY_WIDTH, max_response_tokens=_ANY_WIDTH)

Others = frozenset[int]  # the positions of a rollout's calls to other models
NO_OTHERS: Others = frozenset()


class Role(NamedTuple):
    model: CalledModel
    is_served: bool
    is_live: bool
    thread: int | None


class Cast(NamedTuple):
    """Equal for rollouts that call the same models in the same way, as most of a step's do."""

    opened_with: str | None
    roles: tuple[Role, ...]  # one for each call

    def models(self) -> set[CalledModel]:
        called = {role.model for role in self.roles if role.is_live}
        return called | {CalledModel(self.opened_with, None, False)}


def standing(episode: Episode, others: Others) -> Standing:
    # Neither sampling nor staleness takes loss by default.
    return standing_of(episode, OPTIONS, others, None, None)


def cast_of(episode: Episode) -> Cast:
    threads = {position: episode.links[position].thread for position in episode.live()}
    roles = tuple(
        Role(
            CalledModel(call.model, call.base_model, call.is_adapter),
            is_served=call.placeholder or not call.is_drop,
            is_live=position in threads,
            thread=threads.get(position),
        )
        for position, call in enumerate(episode.calls)
    )
    return Cast(episode.rollout.model, roles)


def is_one_model(models: Iterable[CalledModel]) -> bool:
    """A call that failed early has no base, and one that was unreadable no name either."""
    known = [model for model in models if model.name or model.base]
    names = {model.name for model in known}
    weights = {(model.base, model.is_adapter) for model in known if model.base}
    return len(names) <= 1 and len(weights) <= 1


def others_by_cast(casts: Sequence[Cast]) -> dict[Cast, Others]:
    """`casts` has one for each training rollout of a step."""
    distinct = set(casts)
    if is_one_model({model for cast in distinct for model in cast.models()}):
        return dict.fromkeys(distinct, NO_OTHERS)
    outlines = {cast: _outline(cast) for cast in distinct}
    policy = Policy([outlines[cast] for cast in casts], OPTIONS.model)
    return {cast: policy.others_in(outline) for cast, outline in outlines.items()}


def _outline(cast: Cast) -> Episode:
    calls = {role: _call(role) for role in set(cast.roles)}
    links = {
        position: Link(None, False, None, role.thread, None)
        for position, role in enumerate(cast.roles)
        if role.is_live
    }
    rollout = Rollout(rollout_id="", model=cast.opened_with)
    in_order = [calls[role] for role in cast.roles]
    return Episode(rollout, in_order, [], TokenTree(), links, frozenset())


def _call(role: Role) -> Call:
    name, base, is_adapter = role.model
    return Call(
        id="", model=name, base_model=base, is_adapter=is_adapter, is_drop=not role.is_served
    )
