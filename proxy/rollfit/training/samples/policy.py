"""Which model is being trained, and which calls are its replies to the agent.

The policy's own weights may also play a grader or a simulated user. Such calls belong at the
rollout's `judge_url`. At its base URL they would be trained with the agent's reward, so that the
grader learns to be generous, and the user to be easy. `grades_in` and `dialogue_in` find them.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from rollfit.core.record import Call
from rollfit.episode.lineage import ends_with_message
from rollfit.training.samples.trajectory import Trajectory


class _Family(NamedTuple):
    """A base model with its aliases, or else all the adapters on that base."""

    base: str
    is_adapter: bool


class Policy:
    """Tells a batch's calls to the policy from those to other models.

    A rollout's policy is the model that it was opened with. Failing that, it is the one that is
    `named`, and failing that, the one that most rollouts called.
    """

    def __init__(self, trajectories: Sequence[Trajectory], named: str | None) -> None:
        # A call that failed early, or came before its adapter was listed, has only a name.
        self._listed = {
            call.model: _Family(call.base_model, call.is_adapter)
            for trajectory in trajectories
            for call in trajectory.calls
            if call.base_model is not None
        }
        self._named = named
        self._opened = {trajectory.rollout.model for trajectory in trajectories} - {None}
        if named is None:
            self._default = self._most_called(trajectories)
        else:
            self._default = self._by_name(named)

    def others_in(self, trajectory: Trajectory) -> frozenset[int]:
        """The positions of the calls that went to another model."""
        name, policy = self._named, self._default
        if trajectory.rollout.model is not None:
            name = trajectory.rollout.model
            policy = self._by_name(name)
        if policy is None:
            return frozenset()
        others = set()
        kin = []
        for position in trajectory.live():
            called = self._of(trajectory.calls[position])
            if called is None:
                continue
            # An adapter may be a newer state of its base, but a base is no state of its adapter.
            if called.base == policy.base and called.is_adapter >= policy.is_adapter:
                kin.append(position)
            else:
                others.add(position)
        states = self._states(trajectory, kin, name)
        return frozenset(others | {at for at in kin if trajectory.calls[at].model not in states})

    def _states(
        self, trajectory: Trajectory, kin: Sequence[int], name: str | None
    ) -> set[str | None]:
        """The model names that are the policy, among the calls at `kin`, which all share its base.

        A trainer may serve each update as a new adapter, so several names can be the policy. But a
        judge can be an adapter on the same base too. So an adapter counts only if it was named, or
        if it goes on with one of the policy's conversations.
        """
        models = {at: trajectory.calls[at].model for at in kin}
        bases = {at for at in kin if not self._is_adapter(trajectory.calls[at])}
        states = {models[at] for at in kin if at in bases or models[at] == name}
        if kin and not states:
            states = {_leading_model(trajectory, kin, is_named=name is not None)}
        states |= self._opened

        threads = {trajectory.links[at].thread for at in kin if models[at] in states}
        for position in kin:
            thread = trajectory.links[position].thread
            if models[position] in states or (thread is not None and thread in threads):
                states.add(models[position])
                threads.add(thread)
        return states

    def _is_adapter(self, call: Call) -> bool:
        family = self._of(call)
        return family is not None and family.is_adapter

    def _by_name(self, name: str) -> _Family:
        return self._listed.get(name) or _Family(name, is_adapter=False)

    def _of(self, call: Call) -> _Family | None:
        if call.base_model is not None:
            return _Family(call.base_model, call.is_adapter)
        if call.model is None:
            return None
        return self._by_name(call.model)

    def _most_called(self, trajectories: Sequence[Trajectory]) -> _Family | None:
        """The family that most rollouts called.

        Where every rollout also calls a judge, the tie goes to the one with the longest
        conversations, and then to the one that was called first.
        """
        rollouts: Counter[_Family] = Counter()
        depth: Counter[_Family] = Counter()
        served: set[_Family] = set()
        for trajectory in trajectories:
            threads: dict[_Family, Counter[int | None]] = {}
            for position in trajectory.live():
                call = trajectory.calls[position]
                if family := self._of(call):
                    threads.setdefault(family, Counter())[trajectory.links[position].thread] += 1
                    if call.placeholder or not call.is_drop:
                        served.add(family)
            for family, calls in threads.items():
                rollouts[family] += 1
                depth[family] += max(calls.values())

        def rank(family: _Family) -> tuple[int, ...]:
            has_its_base_as_rival = family.is_adapter and (family.base, False) in rollouts
            return family in served, rollouts[family], has_its_base_as_rival, depth[family]

        return max(rollouts, key=rank, default=None)


def _leading_model(
    trajectory: Trajectory, positions: Sequence[int], *, is_named: bool
) -> str | None:
    """The most called. With no name to go by, the one that holds the longest conversation."""
    if is_named:
        return Counter(trajectory.calls[at].model for at in positions).most_common(1)[0][0]
    depths = Counter((trajectory.calls[at].model, trajectory.links[at].thread) for at in positions)
    model, _ = max(depths, key=depths.__getitem__)
    return model


def grades_in(trajectory: Trajectory) -> frozenset[int]:
    """The positions of the calls that grade the agent's answer.

    Such a call quotes the last answer, is part of no conversation, and names a model that the agent
    has not called.
    """
    live = trajectory.live()
    built_on = {trajectory.links[position].parent for position in live}
    names: set[str | None] = set()  # by which the agent itself has called
    grades = set()
    for position in live:
        call, link = trajectory.calls[position], trajectory.links[position]
        is_lone = position not in built_on and (link.thread == position or not link.has_reply)
        name = call.model_requested or call.model
        if is_lone and "quotes_answer" in call.notes and name not in names:
            grades.add(position)
        else:
            names.add(name)
    return frozenset(grades)


def dialogue_in(trajectory: Trajectory, positions: Sequence[int]) -> frozenset[int]:
    """Of `positions`, those in two conversations whose replies are each other's user messages."""
    hearing = set()  # pairs of threads: the one that was told, and the one that had said it
    previous = None
    for position in positions:
        call = trajectory.calls[position]
        if call.is_drop:
            continue
        if previous is not None and _is_told(call, trajectory.calls[previous]):
            hearing.add((trajectory.links[position].thread, trajectory.links[previous].thread))
        previous = position
    sides = {one for one, other in hearing if one != other and (other, one) in hearing}
    return frozenset(at for at in positions if trajectory.links[at].thread in sides)


def _is_told(call: Call, earlier: Call) -> bool:
    """Whether the call's last message is the earlier call's reply."""
    if call.lineage is None:
        return False
    return any(ends_with_message(call.lineage, each.text or "") for each in earlier.choices)
