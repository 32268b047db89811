"""The one table of what rollfit itself sends again. An SDK's own retries are in retries.py.

The flow asks this table after each failed send, and then starts over from the pause. A reply that
a pause has aborted goes on from its tokens where it can: see continuing.py. Any other resend is
whole, and is fitted anew. That is safe only while the agent has had none of the reply: then no
sample is lost or doubled.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from rollfit.core.record import Note
from rollfit.gateway.stages import CallState, Send
from rollfit.upstream.client import MOST_LATE_SENDS
from rollfit.upstream.replicas import Replica, Replicas, choose


class Rule(NamedTuple):
    applies: Callable[[Send], bool]
    times: int | None  # for one call; None where the rule's own condition is the bound
    note: Note | None


def _has_another_replica_to_try(send: Send) -> bool:
    return send.setback == "unreachable" and send.had_alternative


def _model_is_elsewhere(send: Send) -> bool:
    return send.setback == "model_missing" and send.had_alternative


def _was_sent_late(send: Send) -> bool:
    return send.setback == "sent_late"


def _lost_its_connection(send: Send) -> bool:
    return send.setback == "connection_lost"


def _sampled_nothing(send: Send) -> bool:
    return send.setback == "empty_reply"


def _could_not_go_on(send: Send) -> bool:
    return send.setback == "cannot_go_on"


def _overflowed(send: Send) -> bool:
    return send.drop is not None and send.drop.reason == "prompt_too_long"


def image_limit(send: Send) -> int | None:
    """The limit that the server's refusal states. A model that takes no images has none."""
    if send.drop is None or send.drop.reason != "bad_request":
        return None
    return send.prepared.model.engine.image_limit(send.drop) or None


def _had_too_many_images(send: Send) -> bool:
    return image_limit(send) is not None


def _calls_for_an_adaptation(send: Send) -> bool:
    return send.adaptation is not None


def _refused_its_ids(send: Send) -> bool:
    return bool(send.prepared.prompt_ids and send.drop and send.drop.reason == "bad_request")


def _was_stopped_by_a_pause(send: Send) -> bool:
    if send.drop is None or not send.met_pause:
        return False
    return send.drop.reason == "aborted" or send.drop.error.status == 503


RULES = (
    # No server saw the call, so there is nothing to note. Each replica gets one try.
    Rule(_has_another_replica_to_try, times=None, note=None),
    # An adapter was unloaded there, or loaded on another. The lists have been read again since.
    Rule(_model_is_elsewhere, times=3, note=None),
    # rollfit's own stall left a new connection idle, and upstream closed it.
    Rule(_was_sent_late, times=MOST_LATE_SENDS, note="rerun"),
    # An idle connection that upstream was closing looks just like a server that died of this call.
    Rule(_lost_its_connection, times=1, note="rerun"),
    Rule(_sampled_nothing, times=1, note="rerun"),
    # The window may have shrunk, or the count was wrong. It goes again only if its fit changes.
    Rule(_overflowed, times=1, note="refitted"),
    # It is fitted to the limit that the refusal stated. A second replica may have a lower one.
    Rule(_had_too_many_images, times=2, note="refitted"),
    # A body can be adapted in each way only once, and each way has its own note.
    Rule(_calls_for_an_adaptation, times=None, note=None),
    # The ids may be what is wrong. It goes again as messages, and the record says so.
    Rule(_refused_its_ids, times=1, note=None),
    # It goes again whole. Each time needs a pause of its own, as in the next rule.
    Rule(_could_not_go_on, times=None, note="rerun"),
    # Each time needs a pause of its own.
    Rule(_was_stopped_by_a_pause, times=None, note="rerun"),
)


def _rule(send: Send) -> Rule | None:
    return next((rule for rule in RULES if rule.applies(send)), None)


def may_resend(sends: Sequence[Send], pauses: int) -> bool:
    """After the last of these has failed. `pauses` is the number that the gate has seen."""
    rule = _rule(sends[-1])
    if rule is None or (sends[-1].was_relayed and not to_go_on_from(sends, pauses)):
        return False
    return rule.times is None or sum(_rule(send) is rule for send in sends) <= rule.times


def to_go_on_from(sends: Sequence[Send], pauses: int) -> Send | None:
    """The send whose reply the next one takes up. None if the next is a whole one."""
    if sends and sends[-1].can_go_on and _replicas_that_go_on(sends, pauses):
        return sends[-1]
    return None


def _replicas_that_go_on(sends: Sequence[Send], pauses: int) -> list[Replica]:
    avoided = passed_over(sends, pauses)
    replicas = sends[-1].prepared.model.replicas
    return [replica for replica in replicas if replica.has_middleware and replica not in avoided]


def seconds_on_reply(sends: Sequence[Send]) -> float:
    """How long the servers have worked on the last send's reply."""
    seconds = 0.0
    for send in reversed(sends):
        seconds += send.seconds
        if not send.went_on:
            break
    return seconds


def notes(sends: Sequence[Send]) -> list[Note]:
    """Why there was more than one whole send."""
    rules = [_rule(send) for send, following in pairwise(sends) if not following.went_on]
    return [rule.note for rule in rules if rule and rule.note]


def overflowed(sends: Sequence[Send]) -> Send | None:
    """The send whose fit proved wrong, so that later ones must not trust the same count.

    What was learnt before an update that stopped the call says nothing of the servers after it.
    """
    for send in reversed(sends):
        if _overflowed(send):
            return send
        if _was_stopped_by_a_pause(send):
            break
    return None


def adaptations(sends: Sequence[Send]) -> list[Note]:
    """What upstream's refusals have called for."""
    return [send.adaptation for send in sends if send.adaptation]


def ids_were_refused(sends: Sequence[Send]) -> bool:
    return any(_refused_its_ids(send) and not send.adaptation for send in sends)


def needs_fresh_connection(sends: Sequence[Send]) -> bool:
    """After a burst, every connection in the pool may be as old as the one that was lost."""
    return any(map(_lost_its_connection, sends))


def next_replica(call: CallState, replicas: Replicas, pauses: int) -> Replica:
    candidates = call.model.replicas if call.model else replicas.all
    if to_go_on_from(call.sends, pauses):
        candidates = _replicas_that_go_on(call.sends, pauses)
    replica = _replica_to_keep(call.sends)
    if replica is not None and replica in candidates:  # the list may be a new one
        return replica
    avoided = passed_over(call.sends, pauses)
    return choose(candidates, call.arrival.identity.rollout_id, avoided)


def _replica_to_keep(sends: Sequence[Send]) -> Replica | None:
    """A call that may have broken one server must not go on to a second, while the first is up."""
    if sends and sends[-1].setback in ("connection_lost", "sent_late") and sends[-1].replica.up:
        return sends[-1].replica
    return None


def passed_over(sends: Sequence[Send], pauses: int) -> list[Replica]:
    """Those out of reach or without the model, since the latest pause, which may change both."""
    return [
        send.replica
        for send in sends
        if send.setback in ("unreachable", "model_missing") and send.pauses == pauses
    ]
