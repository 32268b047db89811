"""Which replica gets a call."""

from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import blake2b


@dataclass(eq=False, slots=True)
class Replica:
    url: str
    up: bool = False
    in_flight: int = 0


class Replicas:
    def __init__(self, urls: Iterable[str]) -> None:
        self.all: list[Replica] = []
        self.replace(urls)

    def replace(self, urls: Iterable[str]) -> None:
        """Calls in flight end on the replica that they have."""
        known = {replica.url: replica for replica in self.all}
        self.all = [known.get(url) or Replica(url) for url in dict.fromkeys(urls)]

    def ranked(self, rollout_id: str | None) -> list[Replica]:
        """The order in which to try them. One that is down is still tried, last.

        A rollout ranks them by a hash of both names, so it keeps its replica's prefix cache, moves
        only while that one is down, and agrees with every other sidecar.
        """
        if len(self.all) == 1:
            return self.all
        if rollout_id is None:
            return sorted(self.all, key=lambda replica: (not replica.up, replica.in_flight))
        return sorted(
            self.all,
            key=lambda replica: (
                not replica.up,
                blake2b(f"{replica.url} {rollout_id}".encode(), digest_size=8).digest(),
            ),
        )
