"""One served model: its window, its tokenizer, and who counts its prompts."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from msgspec import Raw

from rollfit.core import middleware
from rollfit.core.record import Colour, CountedBy, Mode
from rollfit.core.wire import Json
from rollfit.engines.base import Card, Engine
from rollfit.fitting.budget import Budget
from rollfit.models.tokenizers import Loading
from rollfit.models.vision import Vision
from rollfit.prompts.local import LocalCounter
from rollfit.prompts.pretrained import Pads
from rollfit.prompts.tokenizers import Vocabulary
from rollfit.upstream.patience import Backoff
from rollfit.upstream.replicas import Replica, Replicas

UNLISTED = "unknown"  # the metrics label of a name that the server does not list
_LOAD_PATIENCE = 30  # seconds that calls wait for a tokenizer which the server could stand in for
# The least and the most time for which the server counts after a mismatch. The time grows with
# each mismatch, since only one kind of request may show it.
_DISTRUST_SECONDS = (2, 300)
_AGREEMENTS = 3


class Trust:
    """Whether rollfit's own counts of one base model are the server's."""

    def __init__(self) -> None:
        self.is_lost = False
        self.test: asyncio.Task[None] | None = None
        self._agreements = 0  # in a row
        self._tests = Backoff(*_DISTRUST_SECONDS)

    @property
    def is_due_for_a_test(self) -> bool:
        return self.is_lost and self._tests.is_due and (self.test is None or self.test.done())

    def lose(self) -> None:
        self.is_lost = True
        self._agreements = 0
        self._tests.put_off()

    def agreed(self) -> None:
        self._agreements += 1
        if self._agreements >= _AGREEMENTS:
            self.is_lost = False


@dataclass(slots=True, eq=False, kw_only=True)
class Model:
    name: str  # as listed
    label: str  # in metrics and warnings: an adapter has its base's, since each step may bring one
    card: Card
    budget: Budget
    engine: Engine
    loading: Loading | None
    trust: Trust  # shared with its aliases and adapters
    vision: Vision  # likewise
    image_background: Colour | None  # see `Image` in core/record.py
    all_replicas: Replicas
    look_again: Callable[[], Awaitable[None]]  # asks again which replicas list it

    @property
    def replicas(self) -> list[Replica]:
        return self.all_replicas.serving(None if self.label == UNLISTED else self.name)

    @property
    def prefer_server(self) -> bool:
        return self.trust.is_lost

    @property
    def server_counts(self) -> bool:
        return any(replica.counts for replica in self.replicas)

    def budget_for(self, mode: Mode) -> Budget:
        budget = self.budget
        if mode == "judge":  # no trainer reads its tokens, so no trainer's cap applies
            budget = Budget(budget.window, budget.min_reply, longest_prompt=budget.longest_prompt)
        if limit := self.vision.limit:
            budget = replace(budget, max_images=min(limit, budget.max_images or limit))
        return budget

    @property
    def counter(self) -> LocalCounter | None:
        return self.loading.counter if self.loading else None

    @property
    def _trusted_counter(self) -> LocalCounter | None:
        """After a mismatch, the tokenizer here may not be the server's."""
        return None if self.prefer_server else self.counter

    @property
    def end_ids(self) -> frozenset[int]:
        """The tokens with which it may end a reply. Empty if they are not known."""
        counter = self._trusted_counter
        return counter.end_ids if counter else frozenset()

    @property
    def vocabulary(self) -> Vocabulary | None:
        counter = self._trusted_counter
        return counter.vocabulary if counter else None

    @property
    def pads(self) -> Pads:
        """These hold through a mismatch of counts, which a linked image alone can cause."""
        return self.counter.pads if self.counter else Pads()

    def surely_ends_on(self, token_id: int) -> bool:
        """Whether its files name this as an end token. `end_ids` has other special tokens too."""
        counter = self._trusted_counter
        return counter is not None and token_id in counter.stated_end_ids

    def knows_ids(self, ids: list[int]) -> bool:
        """Whether all these ids may be in the vocabulary. With no tokenizer, any id from 0 may."""
        if min(ids) < 0:
            return False
        counter = self._trusted_counter
        return counter is None or max(ids) < counter.vocabulary_size

    def lacks_token_in(self, replica: Replica) -> str | None:
        """Why this replica cannot take a chat's prompt as ids, as a clause. None if it may."""
        return None if replica.has_middleware else self.engine.lacks_token_in()

    def with_prompt_ids(self, body: Json, ids: bytes, replica: Replica) -> Json:
        """The chat for this replica, with this JSON array of ids as its prompt."""
        if replica.has_middleware:
            return middleware.with_prompt_ids(body, Raw(ids))
        return self.engine.with_prompt_ids(body, Raw(ids))

    @property
    def patience(self) -> float | None:
        """Seconds that a call may still wait for the tokenizer. None: nobody else can count."""
        if self.loading is None or self.loading.first_try.done():
            return 0
        if not self.card.window:  # a server that states its window can count too
            return None
        return max(0, self.loading.began + _LOAD_PATIENCE - time.monotonic())

    @property
    def settled(self) -> bool:
        return self.patience == 0

    @property
    def counted_by(self) -> CountedBy | None:
        if (self.prefer_server or not self.counter) and self.server_counts:
            return "server"
        return "local" if self.counter else None
