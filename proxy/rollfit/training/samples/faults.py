"""The drop that shaped a rollout, and whether the policy could have caused it."""

import math
from collections.abc import Sequence

from rollfit.core.record import AGENT_FAULTS, Call

_SERVERS = frozenset({"aborted", "bad_output", "gateway_full", "gateway_fault"})
# A policy that rambles runs into the timeout, or outlasts its agent's patience.
_POLICYS = AGENT_FAULTS | {"timeout", "disconnected"}


def is_server_fault(call: Call) -> bool:
    """A 5xx other than a timeout, a 429, no connection, an abort or bad output."""
    if not call.is_drop or call.placeholder or call.drop_reason in _POLICYS:
        return False
    if call.drop_reason in _SERVERS:
        return True
    # A stream that broke has sent its 200 already.
    return call.status == 429 or not 400 <= call.status < 500


def refusal_of(calls: Sequence[Call]) -> str | None:
    """The drop that shaped the rollout. An error that the agent recovered from is none."""
    last_start = -math.inf  # of the calls recorded later
    for call in reversed(calls):
        if call.drop_reason in AGENT_FAULTS:
            # A call that ran in parallel is no recovery.
            recovered = last_start >= call.timing.started_at + call.timing.total
        else:
            recovered = call is not calls[-1]
        if call.is_drop and (call.placeholder or not recovered):
            return call.drop_reason
        last_start = max(last_start, call.timing.started_at)
    return None
