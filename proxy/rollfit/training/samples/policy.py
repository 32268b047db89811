"""Which model is being trained, and which calls went to it."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from rollfit.core.record import Call
from rollfit.training.samples.episodes import Episode


class _Weights(NamedTuple):
    """Equal for a model's aliases, and for all the adapters on one base."""

    base: str
    is_adapter: bool


class Policy:
    """The opened rollout's model, else the one that is `named`, else the one that most called."""

    def __init__(self, episodes: Sequence[Episode], named: str | None) -> None:
        # A call that failed early, or came before its adapter was listed, has only a name.
        self._listed = {
            call.model: _Weights(call.base_model, call.is_adapter)
            for episode in episodes
            for call in episode.calls
            if call.base_model is not None
        }
        self._named = named
        self._opened = {episode.rollout.model for episode in episodes} - {None}
        if named is None:
            self._default = self._most_called(episodes)
        else:
            self._default = self._by_name(named)

    def others_in(self, episode: Episode) -> frozenset[int]:
        """The positions of the calls that went to another model."""
        name, policy = self._named, self._default
        if episode.rollout.model is not None:
            name = episode.rollout.model
            policy = self._by_name(name)
        if policy is None:
            return frozenset()
        others = set()
        kin = []
        for position in episode.live():
            called = self._of(episode.calls[position])
            if called is None:
                continue
            # An adapter may be a newer state of its base, but a base is no state of its adapter.
            if called.base == policy.base and called.is_adapter >= policy.is_adapter:
                kin.append(position)
            else:
                others.add(position)
        states = self._states(episode, kin, name)
        return frozenset(others | {at for at in kin if episode.calls[at].model not in states})

    def _states(self, episode: Episode, kin: Sequence[int], name: str | None) -> set[str | None]:
        """Of the names called at `kin`, those that are the policy and no judge on the same base."""
        models = {at: episode.calls[at].model for at in kin}
        bases = {at for at in kin if not self._is_adapter(episode.calls[at])}
        states = {models[at] for at in kin if at in bases or models[at] == name}
        if kin and not states:
            states = {_leading_model(episode, kin, is_named=name is not None)}
        states |= self._opened

        threads = {episode.links[at].thread for at in kin if models[at] in states}
        for position in kin:
            thread = episode.links[position].thread
            if models[position] in states or (thread is not None and thread in threads):
                states.add(models[position])
                threads.add(thread)
        return states

    def _is_adapter(self, call: Call) -> bool:
        weights = self._of(call)
        return weights is not None and weights.is_adapter

    def _by_name(self, name: str) -> _Weights:
        return self._listed.get(name) or _Weights(name, is_adapter=False)

    def _of(self, call: Call) -> _Weights | None:
        if call.base_model is not None:
            return _Weights(call.base_model, call.is_adapter)
        if call.model is None:
            return None
        return self._by_name(call.model)

    def _most_called(self, episodes: Sequence[Episode]) -> _Weights | None:
        """Where every rollout also calls a judge, the policy is the one that holds a conversation.

        Failing that, it is the one that was called first.
        """
        rollouts: Counter[_Weights] = Counter()
        depth: Counter[_Weights] = Counter()
        served: set[_Weights] = set()
        for episode in episodes:
            threads: dict[_Weights, Counter[int | None]] = {}
            for position in episode.live():
                call = episode.calls[position]
                if weights := self._of(call):
                    threads.setdefault(weights, Counter())[episode.links[position].thread] += 1
                    if call.placeholder or not call.is_drop:
                        served.add(weights)
            for weights, calls in threads.items():
                rollouts[weights] += 1
                depth[weights] += max(calls.values())

        def rank(weights: _Weights) -> tuple[int, ...]:
            has_its_base_as_rival = weights.is_adapter and (weights.base, False) in rollouts
            return weights in served, rollouts[weights], has_its_base_as_rival, depth[weights]

        return max(rollouts, key=rank, default=None)


def _leading_model(episode: Episode, positions: Sequence[int], *, is_named: bool) -> str | None:
    """The most called. With no name to go by, the one that holds the longest conversation."""
    if is_named:
        return Counter(episode.calls[at].model for at in positions).most_common(1)[0][0]
    depths = Counter((episode.calls[at].model, episode.links[at].thread) for at in positions)
    model, _ = max(depths, key=depths.__getitem__)
    return model
