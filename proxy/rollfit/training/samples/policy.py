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
        if named is None:
            self._default = self._most_called(episodes)
        else:
            self._default = self._by_name(named)

    def took(self, call: Call, episode: Episode) -> bool:
        policy = self._default
        if episode.rollout.model is not None:
            policy = self._by_name(episode.rollout.model)
        called = self._of(call)
        if policy is None or called is None:
            return True
        # An adapter is a newer state of its base, but a base is no state of its adapter.
        return called.base == policy.base and called.is_adapter >= policy.is_adapter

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
