"""Find the earlier call that an SDK's retry supersedes.

Only the SDK's own mark makes a retry, since equal bodies are also how several samples are drawn.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from rollfit.gateway.episode import Episode, RunningCall
from rollfit.gateway.record.recorder import Recorder
from rollfit.gateway.stages import Asked, digest_of_size
from rollfit.store.tables import EarlierCall


@contextmanager
def running(asked: Asked, episode: Episode) -> Iterator[None]:
    """Within the block a retry can find this call, which has no record yet."""
    arrival = asked.arrival
    episode.running[arrival.id] = RunningCall(asked.received.digest, arrival.retry_count)
    try:
        yield
    finally:
        del episode.running[arrival.id]


async def superseded_by(asked: Asked, episode: Episode, recorder: Recorder) -> str | None:
    """The id of the call that this one's SDK gave up on. This one must be `running`."""
    arrival, key, digest = asked.arrival, episode.key, asked.received.digest
    if key is None or not arrival.retry_count:
        return None
    # The store is asked too: the earlier call may have ended, even before a restart. A call that
    # ends while the store is asked may be in neither place afterwards, hence the copy.
    running_before = dict(episode.running)
    digests = (digest, digest_of_size(asked.received.size))
    stored = await recorder.query(lambda tables: tables.calls_with_digest(key, *digests))

    calls = {
        call_id: EarlierCall(call_id, call.retry_count, call.retry_of, is_drop=False)
        for call_id, call in (running_before | episode.running).items()
        if call.digest == digest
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
    episode.running[arrival.id].retry_of = chosen.id
    return chosen.id
