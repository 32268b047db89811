"""Which replica gets a call."""

import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from hashlib import blake2b

_AVOID_SECONDS = 5


@dataclass(eq=False, slots=True)
class Replica:
    url: str
    up: bool = False
    in_flight: int = 0
    _errors: int = 0  # 5xx replies in a row
    _last_error: float = 0.0

    def replied(self, status: int) -> None:
        """Of a call, not of a probe: a server whose engine has died still lists its models."""
        if status < 500:
            self.up = True
            self._errors = 0
        else:
            self._errors += 1
            self._last_error = time.monotonic()

    @property
    def trouble(self) -> tuple[bool, bool]:
        """Sorts the healthy first. One error alone is no reason to give up a prefix cache."""
        failing = self._errors > 1 and time.monotonic() - self._last_error < _AVOID_SECONDS
        return not self.up, failing


class Replicas:
    def __init__(self, urls: Iterable[str]) -> None:
        self.all: list[Replica] = []
        self.replace(urls)

    def replace(self, urls: Iterable[str]) -> None:
        """Calls in flight end on the replica that they have."""
        known = {replica.url: replica for replica in self.all}
        self.all = [known.get(url) or Replica(url) for url in dict.fromkeys(urls)]

    @property
    def down(self) -> list[Replica]:
        return [replica for replica in self.all if not replica.up]

    def has_others(self, replicas: Collection[Replica]) -> bool:
        return any(replica not in replicas for replica in self.all)

    def choose(self, rollout_id: str | None, avoid: Collection[Replica] = ()) -> Replica:
        """One that is down or to be avoided is still chosen, if there is no better.

        A rollout ranks them by a hash of both names, so it keeps its replica's prefix cache, moves
        only while that one is down, and agrees with every other sidecar.
        """
        if len(self.all) == 1:
            return self.all[0]

        def preference(replica: Replica) -> int | bytes:
            if rollout_id is None:
                return replica.in_flight
            return blake2b(f"{replica.url} {rollout_id}".encode(), digest_size=8).digest()

        return min(self.all, key=lambda each: (each in avoid, each.trouble, preference(each)))
