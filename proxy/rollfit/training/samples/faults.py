"""What ended a rollout, and whether that was the server's fault.

A rollout that a server ended leaves its group. One whose ending the policy could have caused stays,
or the policy could escape a low reward by causing it. In this module, `own` are the positions of
the policy's calls, and `main` those in its main conversation, both in order.
"""

import math
from collections import Counter
from collections.abc import Sequence

from rollfit.core.record import AGENT_FAULTS, Call
from rollfit.training.samples.trajectory import Trajectory, intervals_of

_SERVERS = frozenset({"aborted", "bad_output", "gateway_full", "gateway_fault"})
# A policy that rambles runs into the timeout, or outlasts its agent's patience.
_IMPATIENT = frozenset({"timeout", "disconnected"})
_POLICYS = AGENT_FAULTS | _IMPATIENT
_NOT_SERVED = frozenset({401, 403, 404})


def ended_in_outage(trajectory: Trajectory, own: Sequence[int]) -> bool:
    """Whether the rollout was open during a gateway's outage, and no later call got through."""
    before = trajectory.rollout.calls_before_outage
    if before is None:
        return False
    later = [trajectory.calls[position] for position in own if position >= before]
    return not any(_reached_the_model(call) for call in later)


def _reached_the_model(call: Call) -> bool:
    """A call that its client gave up on may have been waiting since the outage."""
    return not call.is_drop or call.placeholder or call.drop_reason in {*AGENT_FAULTS, "timeout"}


def server_fault_of(trajectory: Trajectory, own: Sequence[int], main: Sequence[int]) -> Call | None:
    """The call on which the server ended the rollout, if there is one."""
    if not main:
        return None
    for call in (trajectory.calls[position] for position in main):
        if call.placeholder and call.drop_reason == "misconfigured":
            return call  # an agent that goes on from it has still had a made-up reply
    if _is_the_servers(trajectory, main[-1]) and not _went_on(trajectory, own, main[-1]):
        return trajectory.calls[main[-1]]
    if _is_the_servers(trajectory, own[-1]) and _was_needed(trajectory, own[-1], main):
        return trajectory.calls[own[-1]]
    return None


def judges_fault_of(trajectory: Trajectory) -> Call | None:
    """The call of a judge or a simulated user that a server failed, if no later one was served.

    The rollout then died of it, or has a reward that no judge gave.
    """
    calls, intervals = trajectory.calls, trajectory.intervals
    last_start = max(
        (
            interval.start
            for call, interval in zip(calls, intervals, strict=True)
            if not call.is_drop
        ),
        default=-math.inf,
    )
    retried = {call.retry_of for call in calls}
    for position, call in enumerate(calls):
        is_final = intervals[position].end > last_start and call.id not in retried
        if call.mode == "judge" and is_final and _is_the_servers(trajectory, position):
            return call
    return None


def _went_on(trajectory: Trajectory, own: Sequence[int], failed: int) -> bool:
    """Whether the agent carried on after the call at `failed`.

    A lone later call, such as for a title, is no sign that a broken conversation went on.
    """
    calls, links = trajectory.calls, trajectory.links
    ended = trajectory.intervals[failed].end
    served = [at for at in own if not calls[at].is_drop]
    later = [at for at in served if at > failed and trajectory.intervals[at].start >= ended]
    if links[failed].parent is None:
        return bool(later)
    threads = Counter(links[at].thread for at in own)
    setups = Counter(links[at].setup for at in own)
    return any(threads[links[at].thread] > 1 or setups[links[at].setup] > 1 for at in later)


def _was_needed(trajectory: Trajectory, last: int, main: Sequence[int]) -> bool:
    """Whether the agent needed its last call. It can do without a title, for example."""
    if trajectory.rollout.reward is None:
        return True
    link = trajectory.links[last]
    # An orchestrator begins before the sub-agent that outgrows it.
    if link.parent is not None and link.thread is not None and link.thread < main[0]:
        return True
    served = [trajectory.calls[at] for at in main if not trajectory.calls[at].is_drop]
    return bool(served) and any(choice.tool_calls for choice in served[-1].choices)


def _is_the_servers(trajectory: Trajectory, position: int) -> bool:
    """Whether the call was dropped for a cause that the policy has no part in."""
    call = trajectory.calls[position]
    if not call.is_drop or call.placeholder:
        return False
    if call.drop_reason in _IMPATIENT and _waited_on_a_pause(call):
        return True
    if call.drop_reason in AGENT_FAULTS and _lost_its_status_to_a_pause(call):
        return True
    if call.drop_reason in _POLICYS:
        return False
    if call.status in _NOT_SERVED and call.model is not None:
        # An adapter was unloaded, or a key was changed, under the running agent.
        return any(
            not each.is_drop and each.model == call.model for each in trajectory.calls[:position]
        )
    if call.drop_reason in _SERVERS:
        return True
    # A stream that broke has sent its 200 already. With 499, its agent left a server that had hung.
    return call.status in (429, 499) or not 400 <= call.status < 500


def _waited_on_a_pause(call: Call) -> bool:
    """Whether a pause held the call: in the gateway, or on a server that had suspended it."""
    was_held = call.drop_reason == "disconnected" and call.timing.paused > 0
    return was_held or ("spans_update" in call.notes and call.weight_version_at_end is None)


def _lost_its_status_to_a_pause(call: Call) -> bool:
    """Its stream was begun only to keep it alive, so its refusal was an event and not a 400.

    An agent that compacts its history on that 400 dies of the event.
    """
    return call.status == 200 and call.timing.first_token is None and call.timing.paused > 0


def refusal_of(calls: Sequence[Call]) -> str | None:
    """The drop reason that decided how the rollout went, if any did.

    A placeholder always counts, since the agent got a made-up reply. An error counts only if the
    agent did not recover from it with a later call.
    """
    last_start = -math.inf  # of the calls recorded later
    for call, interval in zip(reversed(calls), reversed(intervals_of(calls)), strict=True):
        if call.drop_reason in AGENT_FAULTS:
            # A call that ran in parallel is no recovery.
            recovered = last_start >= interval.end
        else:
            recovered = call is not calls[-1]
        if call.is_drop and (call.placeholder or not recovered):
            return call.drop_reason
        last_start = max(last_start, interval.start)
    return None
