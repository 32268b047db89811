"""What is known of a call after each stage. A stage takes these values and returns the next.

    Arrival -> Received -> Asked -> Prepared -> Send (one for each time) -> Ending -> the record

All are frozen, but for the `CallState` in which the flow collects them. Whatever stops a call, its
record can be made from that.
"""

from dataclasses import dataclass, field
from typing import Generic, Literal, TypeGuard, TypeVar

from msgspec import Struct

from rollfit.apis.base import Api
from rollfit.core import sampling
from rollfit.core.drop import Drop
from rollfit.core.profiles import Profile
from rollfit.core.record import (
    CountedBy,
    Lineage,
    Mode,
    Note,
    Opening,
    RenderReason,
    Routes,
    Segment,
    Task,
)
from rollfit.core.reply import Reply
from rollfit.core.request import ModelRequest
from rollfit.core.wire import Json, valid_text
from rollfit.episode.history import History, Reasons
from rollfit.fitting.budget import Budget
from rollfit.fitting.counts import Count, at_least
from rollfit.fitting.fit import Fit, Fitted
from rollfit.gateway.episode import Episode
from rollfit.gateway.runs.weights import Weights
from rollfit.gateway.token_in.extendable import Extendable, PromptFacts
from rollfit.models.model import Model
from rollfit.models.vision import ImageTokens
from rollfit.store.delta import Texts
from rollfit.upstream.replicas import Replica

F = TypeVar("F", bound=Fit, covariant=True)
_LONGEST_MODEL_NAME = 256


class Identity(Struct, frozen=True):
    """Whose call it is."""

    rollout_id: str | None = None
    attempt_id: str | None = None
    mode: Mode = "train"
    era: int = 0  # see store/schema.py


class Claims(Struct, frozen=True):
    """What the agent said in so many words, which an opened rollout may contradict."""

    modes: tuple[str, ...] = ()
    rollout_id: str | None = None  # in a header


class Arrival(Struct, frozen=True, kw_only=True):
    """What the path and the headers say, before the body is read."""

    id: str
    started_at: float  # Unix time
    started: float  # on the clock of time.perf_counter
    api: Api
    profile: Profile
    identity: Identity
    claims: Claims = Claims()
    base_path: str  # upstream's base path
    headers: dict[str, str]  # for upstream
    declared_size: int = 0
    retry_count: int = 0  # as the agent's SDK numbers its own retries
    pin: Json | None = None  # the sampling that the trainer has decided on
    opened_model: str | None = None  # the model that the trainer has decided on
    opening: Opening | None = None

    @property
    def run(self) -> str | None:
        return self.opening.run if self.opening else None


def digest_of_size(size: int) -> int:
    """A digest is a body's size and its checksum. A body that was refused unread has only this."""
    return (size & 0x7FFFFFFF) << 32


class Received(Struct, frozen=True):
    """The body, parsed."""

    document: Json
    is_strict_json: bool
    size: int
    digest: int
    known_bytes: int = 0  # of its history, which the episode's previous request had too

    @property
    def weight(self) -> int:
        """Its size as a measure of work. Known bytes count half: they are not tokenised again."""
        return self.size - self.known_bytes // 2

    @property
    def model_name(self) -> str | None:
        name = self.document.get("model")
        if not name or not isinstance(name, str):
            return None
        return valid_text(name[:_LONGEST_MODEL_NAME])


class Asked(Struct, frozen=True):
    """What the agent wants of the model. No later stage cares which API it spoke."""

    arrival: Arrival
    received: Received
    request: ModelRequest
    model_name: str | None  # the request's, cut to a length that is safe to record
    notes: tuple[Note, ...] = ()  # how the request differs from what the agent wrote
    adaptations: tuple[Note, ...] = ()  # and how it was then changed for the chat template
    takes_one_call: bool = False  # the agent wants one tool call, and the server is not told
    parent: int | None = None  # the position of the turn that sampled its last reply
    task: Task | None = None
    lineage: Lineage | None = None
    prompt_chars: dict[str, int] = {}

    @property
    def document(self) -> Json:
        """For a reply that repeats its request: the agent's, with the pin that overruled it."""
        if self.arrival.pin is None:
            return self.received.document
        return self.received.document | sampling.NEUTRAL | self.arrival.pin


class Source(Struct, frozen=True):
    """How a chat's prompt came about under token-in."""

    rendered_because: RenderReason | None
    history: History | None = None  # None: no later call may extend it
    reasons: Reasons = None  # how a rendered one holds earlier reasoning
    # These are set only for a prompt that extends an earlier turn's ids.
    prompt: PromptFacts | None = None
    ids: bytes | None = None  # that prompt as a JSON array
    replica: Replica | None = None  # the one that was checked to accept prompt ids


class Counted(Struct, Generic[F], frozen=True):
    """The request, counted against its model's budget. It may not fit."""

    model: Model
    budget: Budget
    fit: F
    counted_by: CountedBy | None
    adaptations: tuple[Note, ...]  # of the request that was fitted
    source: Source | None = None
    images: ImageTokens = ImageTokens()

    @property
    def prompt_ids(self) -> bytes | None:
        """Those that are sent, if the prompt is not left to the server to render."""
        return self.source.ids if self.source else None

    @property
    def asked_tokens(self) -> int | None:
        """Of all prompts together, if each was counted to its end."""
        if all(isinstance(count, int) for count in self._asked):
            return self.least_asked_tokens
        return None

    @property
    def least_asked_tokens(self) -> int | None:
        """The same, or else a lower bound."""
        bounds = [at_least(count) for count in self._asked]
        if None in bounds:
            return None
        return sum(filter(None, bounds)) or None

    @property
    def _asked(self) -> tuple[Count, ...]:
        if not isinstance(self.fit, Fitted):
            return self.fit.asked
        return self.fit.counts.asked if self.fit.counts else ()

    @property
    def forwarded_tokens(self) -> tuple[int, ...]:
        """Of each prompt that is forwarded and was counted."""
        if isinstance(self.fit, Fitted) and self.fit.counts:
            return self.fit.counts.forwarded
        return ()


Prepared = Counted[Fit]
Sendable = Counted[Fitted]


def is_sendable(prepared: Prepared) -> TypeGuard[Sendable]:
    return isinstance(prepared.fit, Fitted)


Setback = Literal[
    "unreachable", "connection_lost", "sent_late", "model_missing", "empty_reply", "cannot_go_on"
]


class NewRoutes(Struct, frozen=True):
    """The routed experts that one choice adds to its episode's."""

    routes: Routes
    file: bytes


class Send(Struct, frozen=True, kw_only=True):
    """What came of sending the call once.

    If it `went_on` from the send before it, what is said here of the reply is true of all of it.
    """

    prepared: Sendable
    replica: Replica
    went_on: bool  # it was sent with the reply so far
    had_restarted: bool  # a replica that sampled the reply, since the trainer last resumed
    had_alternative: bool  # there was another replica, not yet found unreachable
    weights: Weights  # in force when the reply began
    weights_at_end: Weights | None  # None if the trainer may have been loading others just then
    pauses: int  # that the gateway had seen when it began
    met_pause: bool  # another began before it ended
    seconds: float
    paused_seconds: float  # more, for which a pause may have had it suspended
    reply: Reply  # as much as came
    segments: list[list[Segment]]  # of each choice; empty if it met no update
    routes: list[NewRoutes | None]  # of each choice; empty if none are to be stored
    lacks_routes: bool  # they were asked for, and did not come whole
    new_tokens: int  # that this send sampled
    relayed: Reply | None  # the part of the reply that the agent has had
    can_go_on: bool  # it failed, and a later send may take the reply up
    drop: Drop | None
    setback: Setback | None  # what a drop's reason alone does not tell
    adaptation: Note | None  # the change to the request that the server's refusal calls for
    ignored_ids: bool  # the server ran another prompt than the ids that it was sent

    @property
    def spans_update(self) -> bool:
        return self.weights_at_end != self.weights

    @property
    def was_relayed(self) -> bool:
        return self.relayed is not None


@dataclass(slots=True)
class CallState:
    """How far a call has got."""

    arrival: Arrival
    asks_for_routes: bool = False
    episode: Episode = field(default_factory=Episode)  # an empty one, until its own is found
    recalled: dict[int, Texts] = field(default_factory=dict)  # of earlier turns, by position
    received: Received | None = None
    asked: Asked | None = None
    retry_of: str | None = None
    model: Model | None = None
    prepared: Prepared | None = None
    sends: list[Send] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    extendable: Extendable | None = None
    default_sampling: Json | None = None  # of the replica of the latest send
    paused_seconds: float = 0.0

    @property
    def budget(self) -> Budget | None:
        """As last read, which after an overflow may be later than `prepared`."""
        if self.model is None:
            return None
        return self.model.budget_for(self.arrival.identity.mode)

    @property
    def send(self) -> Send | None:
        """The latest, unless the call has been prepared anew since."""
        if self.sends and self.sends[-1].prepared is self.prepared:
            return self.sends[-1]
        return None


class Ending(Struct, frozen=True, kw_only=True):
    """What the agent gets."""

    status: int
    reply: Reply | None  # a sample, a placeholder, or the fragment of a dropped call
    drop: Drop | None = None
    is_placeholder: bool = False
    first_token: float | None = None  # seconds until a stream's first bytes went out
