"""Find the earlier call that an SDK's retry supersedes."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rollfit.gateway.asking import digest_of_size
from rollfit.gateway.stages import Asked
from rollfit.store.tables import EarlierCall
from rollfit.store.writer import Writer


@dataclass(slots=True)
class _RunningCall:
    retry_count: int
    retry_of: str | None = None


class Retries:
    """Only the SDK's mark makes a retry: equal bodies are also how several samples are drawn."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._running: dict[Hashable, dict[str, _RunningCall]] = {}

    @contextmanager
    def running(self, asked: Asked) -> Iterator[None]:
        """Within the block a retry can find this call, which has no record yet."""
        key = _key(asked)
        alike = self._running.setdefault(key, {})
        alike[asked.arrival.id] = _RunningCall(asked.arrival.retry_count)
        try:
            yield
        finally:
            del alike[asked.arrival.id]
            if not alike:
                del self._running[key]

    async def superseded_by(self, asked: Asked) -> str | None:
        """The id of the call that this one's SDK gave up on. This one must be `running`."""
        arrival = asked.arrival
        episode = arrival.identity.episode
        if episode is None or not arrival.retry_count:
            return None
        # The store is asked too: the earlier call may have ended, even before a restart. A call
        # that ends while the store is asked may be in neither place afterwards, hence the copy.
        alike = self._running[_key(asked)]
        running_before = dict(alike)
        digests = (asked.received.digest, digest_of_size(asked.received.size))
        stored = await self._writer.submit(
            lambda tables: tables.calls_with_digest(episode, *digests)
        )
        calls = {
            call_id: EarlierCall(call_id, call.retry_count, call.retry_of, is_drop=False)
            for call_id, call in (running_before | alike).items()
        }
        unanswered = calls.keys() - {call.id for call in stored}
        calls |= {call.id: call for call in stored}
        taken = {call.retry_of for call in calls.values()}
        candidates = [
            call
            for call in reversed(calls.values())
            if call.retry_count < arrival.retry_count and call.id not in taken
        ]
        if not candidates:
            return None
        # The one that the client gave up on has most likely failed, or is still running.
        chosen = max(candidates, key=lambda call: (call.is_drop, call.id in unanswered))
        alike[arrival.id].retry_of = chosen.id
        return chosen.id


def _key(asked: Asked) -> Hashable:
    return asked.arrival.attempt, asked.received.digest
