"""The ids of recent prompts and replies. It is bounded, and starts afresh on a restart.

A rendered prompt begins a *chain*, and each prompt that extends it adds only its new ids. So a
rollout takes as many bytes as its longest prompt, and any earlier turn can still be gone on from.
Chains are forgotten whole: when their rollout finishes, or else the least recently extended first.
"""

import sys
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from rollfit.core.wire import dumps
from rollfit.episode.history import Reasons, Said
from rollfit.fitting.extension import Losses
from rollfit.store.tables import EpisodeKey

MOST_BYTES = 256 << 20
_MOST_CALLS_ALIKE = 64  # with one history: retries, and samples that were drawn one by one
_OVERHEAD = 2048  # of a call, and of a reply; generous, so that short ones are bounded too


class Sampled(NamedTuple):
    """One choice of a reply."""

    said: Said
    ids: bytes | None  # as JSON, without the brackets. None if no prompt may be built on them
    tokens: int = 0
    stop_id: int | None = None
    last_ids: frozenset[int] = frozenset()
    last_id: int | None = None


@dataclass(eq=False, slots=True)
class Chain:
    episode: EpisodeKey
    size: int = 0  # bytes
    histories: set[int] = field(default_factory=set)


class Prompt(NamedTuple):
    """What a model was given."""

    pieces: tuple[bytes, ...]  # of JSON, shared along the chain
    tokens: int
    losses: Losses
    task_cut: bool
    reasons: Reasons  # how it holds any earlier reply's reasoning
    reasonings: frozenset[int]  # the digests of those that it is known to stand for
    chain: Chain | None  # None until it is remembered, unless it extends another

    @property
    def json(self) -> bytes:
        return b"[%s]" % b",".join(self.pieces)


class Served(NamedTuple):
    prompt: Prompt
    replies: tuple[Sampled, ...]


class Memory:
    """Only the event loop changes it. `served` may be called from any thread."""

    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self._most_bytes = most_bytes
        self.size = 0
        self._chains: OrderedDict[Chain, None] = OrderedDict()
        self._calls: dict[tuple[EpisodeKey, int], tuple[Served, ...]] = {}
        self._by_rollout: dict[str, set[Chain]] = {}

    def served(self, episode: EpisodeKey, history: int) -> tuple[Served, ...]:
        """The calls that had this history, the latest first."""
        return self._calls.get((episode, history), ())

    def remember(self, episode: EpisodeKey, history: int, call: Served) -> None:
        chain = call.prompt.chain
        is_new = chain not in self._chains  # also if it was forgotten while this call ran
        if chain is None or is_new:
            chain = Chain(episode)
            self._by_rollout.setdefault(episode.rollout_id, set()).add(chain)
        self._chains[chain] = None
        self._chains.move_to_end(chain)

        size = _size(call, begins_chain=is_new)
        chain.size += size
        self.size += size
        chain.histories.add(history)
        call = call._replace(prompt=call.prompt._replace(chain=chain))
        earlier = self.served(episode, history)
        self._calls[episode, history] = (call, *earlier[: _MOST_CALLS_ALIKE - 1])
        while self.size > self._most_bytes:
            self._forget(next(iter(self._chains)))

    def forget_rollout(self, rollout_id: str, attempt_id: str | None) -> None:
        for chain in list(self._by_rollout.get(rollout_id, ())):
            if chain.episode.attempt_id == (attempt_id or ""):
                self._forget(chain)

    def _forget(self, chain: Chain) -> None:
        del self._chains[chain]
        self.size -= chain.size
        rollout_id = chain.episode.rollout_id
        self._by_rollout[rollout_id].remove(chain)
        if not self._by_rollout[rollout_id]:
            del self._by_rollout[rollout_id]
        for history in chain.histories:
            key = (chain.episode, history)
            calls = self._calls.pop(key, ())
            if others := tuple(call for call in calls if call.prompt.chain is not chain):
                self._calls[key] = others


def _size(call: Served, *, begins_chain: bool) -> int:
    """The bytes that a call adds to its chain."""
    prompt = call.prompt
    own_pieces = prompt.pieces
    own_messages = list(prompt.losses.changed.values())
    if not begins_chain:
        own_pieces = prompt.pieces[-1:]
        own_messages = []
    size = _OVERHEAD + sum(map(len, own_pieces)) + len(dumps(own_messages))
    if prompt.losses.cut and not begins_chain:
        # A capped observation is held as text too, which takes about as much as its ids.
        size += len(prompt.pieces[-1])
    # These are copied for each call. An entry of the last two holds a number of its own.
    size += sys.getsizeof(prompt.pieces)
    size += 2 * (sys.getsizeof(prompt.reasonings) + sys.getsizeof(prompt.losses.changed))
    return size + sum(_OVERHEAD + len(reply.ids or b"") for reply in call.replies)
