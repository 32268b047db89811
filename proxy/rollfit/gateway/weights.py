"""Which weights upstream has, as far as the trainer has said, and the salt of their cache.

A server's prefix cache outlives a weight update, and logprobs computed on it belong to neither the
old weights nor the new. So calls carry a salt, which keeps caches apart, and whenever the weights
may have changed there is a new one. It is random, and not made from the version, since a resumed
run repeats its version numbers with other weights.

The functions here are jobs for the store's writer, so a restart changes no salt and loses none.
"""

import secrets

from msgspec import Struct

from rollfit.store.tables import Tables


class Weights(Struct, frozen=True):
    version: str | int | None = None
    cache_salt: str | None = None  # None until the trainer first says anything about weights


class Ended(Struct, frozen=True):
    """What a resume found."""

    was_paused: bool = False
    pause_lost: bool = False  # to a restart, even if the trainer has paused again since


def restore(tables: Tables) -> tuple[Weights, bool]:
    """The weights, and whether the gateway was paused when it last stopped."""
    weights = _stored(tables)
    was_paused = bool(tables.state("update_expected"))
    lacks_salt = weights.version is not None and weights.cache_salt is None  # as in format 1
    if was_paused or lacks_salt:
        weights = renew(tables, None)
    return weights, was_paused


def expect_update(tables: Tables) -> None:
    """A restart ends a pause, and the gateway has to know afterwards that it did."""
    tables.set_state("update_expected", True)


def resume(
    tables: Tables, version: str | int | None, offer: str | None, ended: Ended
) -> tuple[Weights, Ended]:
    """`offer` is a new salt that the client gives to all its gateways.

    So a resume that offers the salt in force is a retry, and gets the answer that went astray.
    """
    weights = _stored(tables)
    if not ended.was_paused and not tables.state("update_expected"):
        if offer and offer == weights.cache_salt and version in (None, weights.version):
            return weights, Ended(**tables.state("latest_resume") or {})
        if version is not None and version == weights.version:
            return weights, ended
    if version is not None:
        tables.set_state("weight_version", version)
    tables.set_state("update_expected", False)
    tables.set_state("latest_resume", ended)
    return renew(tables, offer), ended


def renew(tables: Tables, offer: str | None) -> Weights:
    tables.set_state("cache_salt", offer or secrets.token_urlsafe(12))
    return _stored(tables)


def _stored(tables: Tables) -> Weights:
    return Weights(tables.state("weight_version"), tables.state("cache_salt"))
