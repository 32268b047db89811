"""The drop that shaped a rollout, and whether the policy could have caused it."""

import math
from collections import Counter
from collections.abc import Sequence

from rollfit.core.record import AGENT_FAULTS, Call
from rollfit.training.samples.episodes import Episode
from rollfit.training.samples.order import spans_of

_SERVERS = frozenset({"aborted", "bad_output", "gateway_full", "gateway_fault"})
# A policy that rambles runs into the timeout, or outlasts its agent's patience.
_IMPATIENT = frozenset({"timeout", "disconnected"})
_POLICYS = AGENT_FAULTS | _IMPATIENT
_NOT_SERVED = frozenset({401, 403, 404})


def ended_in_outage(episode: Episode, own: Sequence[int]) -> bool:
    """Whether it was open across an outage of its gateway, and no call shows that it went on."""
    before = episode.rollout.calls_before_outage
    if before is None:
        return False
    later = [episode.calls[position] for position in own if position >= before]
    return not any(_reached_the_model(call) for call in later)


def _reached_the_model(call: Call) -> bool:
    """A call that its client gave up on may have been waiting since the outage."""
    return not call.is_drop or call.placeholder or call.drop_reason in {*AGENT_FAULTS, "timeout"}


def server_fault_of(episode: Episode, own: Sequence[int], main: Sequence[int]) -> Call | None:
    """The call on which the server ended the rollout. `own` and `main` are positions, in order."""
    if not main:
        return None
    for call in (episode.calls[position] for position in main):
        if call.placeholder and call.drop_reason == "misconfigured":
            return call  # an agent that goes on from it has still had a made-up reply
    if _is_the_servers(episode, main[-1]) and not _went_on(episode, own, main[-1]):
        return episode.calls[main[-1]]
    if _is_the_servers(episode, own[-1]) and _was_needed(episode, own[-1], main):
        return episode.calls[own[-1]]
    return None


def _went_on(episode: Episode, own: Sequence[int], failed: int) -> bool:
    """Whether the agent outlived the fault. A title after a broken conversation is no sign."""
    calls, links = episode.calls, episode.links
    ended = episode.spans[failed].end
    served = [at for at in own if not calls[at].is_drop]
    later = [at for at in served if at > failed and episode.spans[at].start >= ended]
    if links[failed].parent is None:
        return bool(later)
    threads = Counter(links[at].thread for at in own)
    setups = Counter(links[at].setup for at in own)
    return any(threads[links[at].thread] > 1 or setups[links[at].setup] > 1 for at in later)


def _was_needed(episode: Episode, last: int, main: Sequence[int]) -> bool:
    """Whether the agent could not do without its last call, as it can without a title."""
    if episode.rollout.reward is None:
        return True
    link = episode.links[last]
    # An orchestrator begins before the sub-agent that outgrows it.
    if link.parent is not None and link.thread is not None and link.thread < main[0]:
        return True
    served = [episode.calls[at] for at in main if not episode.calls[at].is_drop]
    return bool(served) and any(choice.tool_calls for choice in served[-1].choices)


def _is_the_servers(episode: Episode, position: int) -> bool:
    call = episode.calls[position]
    if not call.is_drop or call.placeholder:
        return False
    if call.drop_reason in _IMPATIENT and _waited_on_a_pause(call):
        return True
    if call.drop_reason in _POLICYS:
        return False
    if call.status in _NOT_SERVED and call.model is not None:
        # An adapter was unloaded, or a key was changed, under the running agent.
        return any(
            not each.is_drop and each.model == call.model for each in episode.calls[:position]
        )
    if call.drop_reason in _SERVERS:
        return True
    # A stream that broke has sent its 200 already. With 499, its agent left a server that had hung.
    return call.status in (429, 499) or not 400 <= call.status < 500


def _waited_on_a_pause(call: Call) -> bool:
    """At the gate, or on a server that had suspended it and was still paused when it ended."""
    was_held = call.drop_reason == "disconnected" and call.timing.paused > 0
    return was_held or ("spans_update" in call.notes and call.weight_version_at_end is None)


def refusal_of(calls: Sequence[Call]) -> str | None:
    """The drop that shaped the rollout. An error that the agent recovered from is none."""
    last_start = -math.inf  # of the calls recorded later
    for call, span in zip(reversed(calls), reversed(spans_of(calls)), strict=True):
        if call.drop_reason in AGENT_FAULTS:
            # A call that ran in parallel is no recovery.
            recovered = last_start >= span.end
        else:
            recovered = call is not calls[-1]
        if call.is_drop and (call.placeholder or not recovered):
            return call.drop_reason
        last_start = max(last_start, span.start)
    return None
