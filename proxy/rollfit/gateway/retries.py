"""Find the earlier call that an SDK's retry supersedes."""

from collections.abc import Hashable

from rollfit.gateway.draft import Draft
from rollfit.store.tables import EarlierCall
from rollfit.store.writer import Writer


class Retries:
    """Only the SDK's mark makes a retry: equal bodies are also how several samples are drawn."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._running: dict[Hashable, list[Draft]] = {}

    async def enter(self, draft: Draft) -> None:
        if (rollout_id := draft.rollout_id) is None:
            return
        digest = draft.digest
        running = self._running.setdefault((draft.rollout, digest), [])
        running.append(draft)
        if not draft.retry_count:
            return
        # The store is asked too: the earlier call may have ended, even before a restart.
        before, digests = list(running), (digest, draft.digest_unread)
        stored = await self._writer.submit(
            lambda t: t.calls_with_digest(rollout_id, draft.attempt_id, *digests)
        )
        sent = {
            other.id: EarlierCall(other.id, other.retry_count, other.retry_of, is_drop=False)
            for other in before + running
        }
        unanswered = sent.keys() - {call.id for call in stored}
        sent |= {call.id: call for call in stored}
        taken = {call.retry_of for call in sent.values()}
        earlier = [
            call
            for call in reversed(sent.values())
            if call.retry_count < draft.retry_count and call.id not in taken
        ]
        # The one that the client gave up on has most likely failed, or is still running.
        if earlier:
            draft.retry_of = max(earlier, key=lambda c: (c.is_drop, c.id in unanswered)).id

    def leave(self, draft: Draft) -> None:
        running = self._running.get((draft.rollout, draft.digest), [])
        if draft in running:
            running.remove(draft)
            if not running:
                del self._running[draft.rollout, draft.digest]
