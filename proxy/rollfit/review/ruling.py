"""Run the trainer's code on one rollout at a time, so that a step of any size fits in memory.

The trainer has recorded its options with the step. Beyond those, all that a rollout's verdicts need
from the rest of its step is which of its calls went to another model than the policy. So a `Cast`
keeps the little that `Policy` reads of a rollout. In most steps every call names one model, and
then there is nothing to decide.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from rollfit.core.record import Call, Link, Rollout
from rollfit.core.step import Training, name_of
from rollfit.episode.tree import TokenTree
from rollfit.store.browser import CalledModel
from rollfit.training.options import BatchOptions
from rollfit.training.samples.episodes import Episode
from rollfit.training.samples.members import Member, make_member
from rollfit.training.samples.policy import Policy
from rollfit.training.samples.standing import Standing, standing_of

_ANY_WIDTH = 2**31 - 1
_WIDTHS = {"max_prompt_tokens": _ANY_WIDTH, "max_response_tokens": _ANY_WIDTH}
_OPTIONS = {field.name for field in dataclasses.fields(BatchOptions)}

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


class Rules:
    """How one store's rollouts of a step were trained. With no record, by default options."""

    def __init__(self, training: Training | None = None) -> None:
        self.training = training or Training()
        stated: dict[str, Any] = _WIDTHS | self.training.options
        self.options = BatchOptions(**{name: stated[name] for name in stated.keys() & _OPTIONS})

    def is_taken(self, rollout: Rollout) -> bool:
        """False for one that the trainer did without, such as one that finished too late."""
        return self.training.taken is None or _name(rollout) in self.training.taken

    def standing(self, episode: Episode, others: Others) -> Standing:
        options = self.options
        if positions := self.training.unselected.get(_name(episode.rollout)):
            refused = {call.id for at, call in enumerate(episode.calls) if at in positions}
            options = dataclasses.replace(
                options, conversations=lambda it: it.calls[0].id not in refused
            )
        return standing_of(episode, options, others, None)

    def member(self, standing: Standing) -> Member:
        member = make_member(standing)
        reason, rows = self.left_out(member.rollout)
        if reason is None:
            return member
        if rows is None:
            return member.without_rows(reason)
        return member.without_some_rows(reason, rows)

    def left_out(self, rollout: Rollout) -> tuple[str | None, list[int] | None]:
        return self.training.left_out.get(_name(rollout), (None, None))


def _name(rollout: Rollout) -> str:
    return name_of(rollout.rollout_id, rollout.attempt_id)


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


def others_by_cast(casts: Sequence[Cast], named: str | None) -> dict[Cast, Others]:
    """`casts` has one for each training rollout of a step. `named` is the option `model`."""
    distinct = set(casts)
    called = {model for cast in distinct for model in cast.models()}
    if is_one_model({*called, CalledModel(named, None, False)}):
        return dict.fromkeys(distinct, NO_OTHERS)
    outlines = {cast: _outline(cast) for cast in distinct}
    policy = Policy([outlines[cast] for cast in casts], named)
    return {cast: policy.others_in(outline) for cast, outline in outlines.items()}


def _outline(cast: Cast) -> Episode:
    calls = {role: _call(role) for role in set(cast.roles)}
    links = {
        position: Link(position=position, thread=role.thread)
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
