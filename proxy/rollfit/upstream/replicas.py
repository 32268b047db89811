"""Which replica gets a call."""

import logging
from collections.abc import Collection, Iterable
from hashlib import blake2b

from rollfit.upstream.health import Health

_logger = logging.getLogger("rollfit")


class Replica:
    """One server, and what its answers have shown of it."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.up = False  # it takes connections and answers; `health` says whether it generates
        self.health = Health(url)
        self.in_flight = 0
        self.models: Collection[str] = ()  # as last listed, also while it is down
        self.lists_none = False  # it answers with no models, as Agent Lightning's gateway does
        self.lists_slowly = False  # so nobody waits for its list
        self.counts = True  # its /tokenize works, as far as is known
        self.count_is_doubted = False  # /tokenize failed, but the request may be to blame
        self.counts_given = 0
        self.has_middleware = False  # it takes the fields of core/middleware.py
        self.launches = 0  # grows whenever it may have been started again, with other flags
        # Whether it still has the trainer's weights: see gateway/runs/restarts.py.
        self.is_watched = False
        self.has_answered = False
        self.refused_at: float | None = None  # when it refused a connection, and took none since
        self.started_at: float | None = None  # when its process began, by its own metrics
        self.has_restarted = False  # since the trainer last resumed

    def answered(self, asked_at: float) -> None:
        """An answer to a request made after a refused connection shows a restart.

        An answer to an earlier request does not: a server that is shutting down still gives those.
        """
        if self.refused_at is not None and asked_at > self.refused_at:
            self.refused_at = None
            if self.has_answered:
                self.restarted()
        self.has_answered = True

    def restarted(self) -> None:
        self.launches += 1
        if self.is_watched and not self.has_restarted:
            self.has_restarted = True
            _logger.warning(
                "Upstream %s has restarted, and so lost the trainer's weights. Until the trainer "
                "resumes, its turns carry no loss, and other replicas get its calls.",
                self.url,
            )


class Replicas:
    def __init__(self, urls: Iterable[str]) -> None:
        self.all: list[Replica] = []
        self.replace(urls)

    def replace(self, urls: Iterable[str]) -> None:
        """Known replicas keep their state, and calls in flight end where they are."""
        known = {replica.url: replica for replica in self.all}
        self.all = [known.get(url) or Replica(url) for url in dict.fromkeys(urls)]

    @property
    def down(self) -> list[Replica]:
        return [replica for replica in self.all if not replica.up]

    @property
    def failing(self) -> list[Replica]:
        """Those that answer, but fail their calls."""
        return [replica for replica in self.all if replica.up and replica.health.is_failing]

    def serving(self, model: str | None) -> list[Replica]:
        """The replicas that list this model. A name that none lists is taken for the policy's."""
        if len(self.all) == 1:
            return self.all
        if listing := self._listing(model):
            return listing
        if gateways := [replica for replica in self.all if replica.lists_none]:
            return gateways
        first_model = next((name for replica in self.all for name in replica.models), None)
        return self._listing(first_model) or self.all

    def _listing(self, model: str | None) -> list[Replica]:
        return [replica for replica in self.all if model in replica.models]


def choose(
    replicas: list[Replica], rollout_id: str | None, avoid: Collection[Replica] = ()
) -> Replica:
    """The replica for a call. One that is in trouble or to be avoided is the last resort.

    A rollout ranks the replicas by a hash of both names. So it keeps its replica's prefix cache,
    moves only while that one is in trouble, and agrees with every other sidecar.
    """
    if len(replicas) == 1:
        return replicas[0]

    def rank(replica: Replica) -> tuple[bool | int | bytes, ...]:
        preference: int | bytes = replica.in_flight
        if rollout_id is not None:
            preference = blake2b(f"{replica.url} {rollout_id}".encode(), digest_size=8).digest()
        troubles = (not replica.up, replica.health.is_failing, replica.has_restarted)
        return replica in avoid, *troubles, preference

    return min(replicas, key=rank)


def has_others(replicas: list[Replica], tried: Collection[Replica]) -> bool:
    return any(replica not in tried for replica in replicas)
