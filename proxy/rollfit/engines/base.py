"""What the gateway needs from an engine.

An engine does no I/O of its own and keeps no state between calls: it turns values into bytes and
bytes into values. One instance stands for one discovered server, such as vLLM 0.24 with its chat
template. Two that are equal behave alike.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import ClassVar, NamedTuple, Self

from msgspec import Raw

from rollfit.core.drop import Drop
from rollfit.core.errors import RollfitError
from rollfit.core.images import ImagePart
from rollfit.core.reply import Chunk, Reply
from rollfit.core.request import Form, ModelRequest
from rollfit.core.wire import Json
from rollfit.fitting.counts import Count
from rollfit.prompts.local import LocalCounter, PromptOptions

# GET a path of the server. Gives the body of a 200, else None.
Get = Callable[[str], Awaitable[bytes | None]]
# Takes what has come of one reply, which is its body or its next events, and gives what is ready.
Reshape = Callable[[list[bytes]], list[bytes]]


class Card(NamedTuple):
    """One served name. A LoRA adapter has its parent's tokenizer and window."""

    tokenizer: str | None = None  # a hub id, or a path on the server
    window: int | None = None
    base_model: str | None = None  # what was loaded: the same for its aliases and its adapters
    is_adapter: bool = False
    longest_prompt: int | None = None  # where the server takes less than the window allows
    called_as: str | None = None  # where a call must give another name than the listed one


class Wording(NamedTuple):
    """An engine as its users know it, for the messages that tell them what to do."""

    title: str
    window_flag: str
    whole_ids_since: str  # the first release that gives all ids, plain and streamed
    no_defaults_flag: str  # with it, the model's own file fills no sampling field
    for_processed_logprobs: str  # a remedy, with no full stop
    processed_logprobs_follow: str


class Shortcoming(NamedTuple):
    """What a server cannot do as it was started, said before it costs a run."""

    message: str
    remedy: str


class Post(NamedTuple):
    """A request as it goes over the wire."""

    path: str
    data: bytes
    headers: Mapping[str, str]


class CannotCountError(RollfitError):
    """This server has no route that counts."""


class Engine(ABC):
    name: ClassVar[str]  # as --engine gives it
    wording: ClassVar[Wording]
    # What this engine's users put in `extra_body`. The translated APIs pass these fields on.
    own_fields: ClassVar[tuple[str, ...]]
    # Every field that changes how a token is drawn. These are recorded, and a pin replaces them.
    sampling_fields: ClassVar[tuple[str, ...]]
    # The field that leaves a stop string in the text of the reply that it ended.
    keep_stop_field: ClassVar[str]
    # Every field of a chat, beside its messages, that can change the text of its prompt.
    prompt_fields: ClassVar[tuple[str, ...]]
    # Every field of a chat that changes how its images are decoded or resized.
    image_fields: ClassVar[tuple[str, ...]]
    # Whether it drops an image's alpha channel. If not, it puts the image on a background.
    drops_alpha: ClassVar[bool] = False
    version: str | None

    # Discovery

    @staticmethod
    @abstractmethod
    def recognises(listing: bytes) -> bool:
        """Whether a server that answers GET /v1/models like this is of this kind."""

    @staticmethod
    @abstractmethod
    def cards(listing: bytes) -> dict[str, Card] | None:
        """The models in that answer, or None if it is no list of models."""

    @classmethod
    @abstractmethod
    async def discover(cls, cards: Mapping[str, Card], get: Get) -> Self:
        """Ask the server whatever else decides how it behaves."""

    def improves_on(self, known: Self) -> bool:
        """Whether this later answer of a server that seemed to keep running should replace that."""
        return self != known

    def completed(self, card: Card) -> Card:
        """The card, with what only `discover` could find out."""
        return card

    def answers_as(self, name: str, listed: Collection[str]) -> str:
        """The listed model that answers to a name which is not listed, or else that name."""
        return name

    def shortcomings(self) -> list[Shortcoming]:
        return []

    @property
    def may_have_middleware(self) -> bool:
        """Whether each replica is asked for it: see core/middleware.py."""
        return False

    # Counting

    @abstractmethod
    def load_counter(self, tokenizer: str, options: PromptOptions) -> LocalCounter:
        """Count as this server would. This blocks for seconds. Raises UncountableError."""

    @abstractmethod
    def encode_count(self, request: ModelRequest, headers: Mapping[str, str]) -> Post:
        """Ask the server for the length of a request's one prompt."""

    @abstractmethod
    def decode_count(self, status: int, data: bytes) -> Count | None:
        """None if the server refuses this request. Raises CannotCountError."""

    @abstractmethod
    def makes_own_prompt(self, body: Json) -> bool:
        """Whether the prompt that the server would run is not the one written in the request."""

    @abstractmethod
    def prompt_tokens_kept(self, body: Json) -> int | None:
        """The length to which the request asks the server itself to cut a prompt."""

    @abstractmethod
    def stated_prompt_tokens(self, request: ModelRequest, reply: Reply) -> int | None:
        """The reply's own figure for all the prompts together, where it can be trusted."""

    @abstractmethod
    def explain_mismatch(self, body: Json, ours: int, theirs: int) -> str:
        """One sentence on why the counts differ. It holds none of the request's text."""

    # Calls

    def in_own_words(self, body: Json) -> Json:
        """A chat that rollfit wrote from another API's request, as this server reads it."""
        return body

    @abstractmethod
    def salted(self, body: Json, salt: str) -> Json:
        """A body that shares no cached prefix with a call of another salt."""

    @abstractmethod
    def encode(
        self, request: ModelRequest, base_path: str, headers: Mapping[str, str], call_id: str
    ) -> Post:
        """The call, asking for token ids, logprobs and usage. `base_path` is usually /v1."""

    def can_stream(self, request: ModelRequest) -> bool:
        """If not, `encode` asks for a plain reply, and `reshaper` makes the events of it."""
        return True

    def reshaper(self, request: ModelRequest) -> Reshape:
        """For one send. It puts ids where agents and tracers look for them, and never raises."""
        return list

    def with_own_fields(self, request: ModelRequest, placeholder: list[Chunk]) -> list[Chunk]:
        """A placeholder, with its ids also in any other place that the request asked for."""
        return placeholder

    @abstractmethod
    def decode(self, data: bytes) -> Chunk | None:
        """A plain reply or one event. None if it reports an error. Raises ValueError."""

    def decode_numbers(self, data: bytes) -> Chunk | None:
        """The same, for a reader that needs nothing of a logprob but its number."""
        return self.decode(data)

    @abstractmethod
    def settle(self, request: ModelRequest, reply: Reply) -> Reply:
        """Correct what shows only once all the chunks are in."""

    @abstractmethod
    def flaw(self, reply: Reply) -> Drop | None:
        """A fault of this engine's own that makes a finished reply no sample."""

    @abstractmethod
    def may_hide_abort(self, request: ModelRequest) -> bool:
        """Whether `tool_calls` with no end token, no stop and no limit reached means an abort."""

    @abstractmethod
    def forces_tokens(self, body: Json, reply: Reply) -> bool:
        """Whether a grammar or a budget, and not the model, may have chosen some of the tokens."""

    @abstractmethod
    def classify(
        self, request: ModelRequest, status: int, data: bytes, retry_after: str | None
    ) -> Drop:
        """Why the server refused or failed a call. For an error inside a stream, status is 200."""

    def may_lack_model(self, drop: Drop) -> bool:
        """Whether this may be the refusal of a model that the server does not have."""
        return drop.error.status == 404

    @abstractmethod
    def without_limit(self, request: ModelRequest) -> Json | None:
        """A body whose reply gets whatever room the prompt leaves, if there is such a body."""

    # Images

    @abstractmethod
    def alters_images(self, body: Json, images: Sequence[ImagePart]) -> bool:
        """Whether the model may get other pixels, or another order, than their records tell."""

    @abstractmethod
    def image_limit(self, drop: Drop) -> int | None:
        """The most images that the server takes in a prompt, if this refusal states that."""

    # What no reply shows of the sampler

    @property
    def hides_its_flags(self) -> bool:
        """Whether a flag may overrule the model's sampling defaults, unknown to `discover`."""
        return False

    @property
    def may_hide_tool_grammar(self) -> bool:
        """Whether it may put all tool calls under a grammar, unknown to `forces_tokens`."""
        return False

    def applies_model_defaults(self, form: Form) -> bool:
        """False if the sampling fields that a call leaves out are known to be neutral."""
        return True

    def encode_defaults_query(self, headers: Mapping[str, str]) -> Post | None:
        """Ask what those fields are filled with, if this server may say."""
        return None

    def decode_defaults(self, status: int, data: bytes) -> Json | None:
        """None if it did not say."""
        return None

    # Routed experts

    def lacks_routes(self) -> str | None:
        """Why rollfit cannot get them from this server, as a clause. None if it may."""
        return f"rollfit cannot read {self.wording.title}'s routed experts"

    def with_routes_from(self, body: Json, start: int) -> Json:
        """A call that asks for no routes before this token. The server may ignore that."""
        return body

    # Token-in

    @abstractmethod
    def lacks_token_in(self) -> str | None:
        """Why this server cannot itself take a prompt as ids, as a clause. None if it may."""

    @property
    def flags_for_prompt_ids(self) -> str | None:
        """With which it must be started not to ignore them."""
        return None

    @abstractmethod
    def takes_prompt_ids(self, body: Json) -> bool:
        """Whether the server would run ids in place of this chat's messages, and do all it asks."""

    @abstractmethod
    def with_prompt_ids(self, body: Json, ids: Raw) -> Json:
        """The chat with its messages kept, and this JSON array of ids as its prompt."""
