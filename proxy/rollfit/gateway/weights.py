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


def restore(tables: Tables) -> Weights:
    weights = _stored(tables)
    if weights.version is not None and weights.cache_salt is None:  # as in a store of format 1
        return renew(tables, None)
    return weights


def expect_update(tables: Tables) -> None:
    """A restart ends a pause, and the resume that follows must bring a new salt all the same."""
    tables.set_state("update_expected", True)


def resume(tables: Tables, version: str | int | None, offer: str | None, paused: bool) -> Weights:
    """`offer` is a new salt that the client gives to all its gateways."""
    weights = _stored(tables)
    repeats = version is not None and version == weights.version
    if repeats and not paused and not tables.state("update_expected"):
        return weights
    if version is not None:
        tables.set_state("weight_version", version)
    tables.set_state("update_expected", False)
    return renew(tables, offer)


def renew(tables: Tables, offer: str | None) -> Weights:
    tables.set_state("cache_salt", offer or secrets.token_urlsafe(12))
    return _stored(tables)


def _stored(tables: Tables) -> Weights:
    return Weights(tables.state("weight_version"), tables.state("cache_salt"))
