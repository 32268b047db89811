"""Which weights the servers have, as far as the trainer has said, and the salt of their cache.

A server's prefix cache outlives a weight update, and logprobs computed on it belong to neither the
old weights nor the new. So calls carry a salt, which keeps caches apart, and whenever the weights
may have changed there is a new one. It is random, and not made from the version, since a resumed
run repeats its version numbers with other weights.
"""

import hashlib
import secrets

from msgspec import Struct
from msgspec.structs import replace

from rollfit.core.record import Opening
from rollfit.core.wire import dumps

Version = str | int | None


class Weights(Struct, frozen=True):
    version: Version = None
    cache_salt: str | None = None  # None until the weights may have changed
    is_announced: bool = False  # the trainer has resumed, so it will tell of later updates too

    def salted_anew(self, offer: str | None) -> "Weights":
        """`offer` is a salt that the client gives to all its gateways."""
        return replace(self, cache_salt=offer or secrets.token_urlsafe(12))

    def for_rollout(self, opening: Opening | None) -> "Weights":
        """A trainer that announces no update still makes one after each step's rollouts."""
        if self.is_announced or opening is None or opening.step is None:
            return self
        # A step's validation may follow its update.
        parts = [self.cache_salt, opening.run, opening.step, opening.mode]
        return replace(self, cache_salt=hashlib.blake2b(dumps(parts), digest_size=8).hexdigest())

    def go_back_to(self, version: Version) -> bool:
        """Whether that is an earlier version, as after a restart from a checkpoint."""
        return isinstance(version, int) and isinstance(self.version, int) and version < self.version
