"""Digests of a request, by which a trainer tells which calls build on each other."""

from msgspec import Struct

from rollfit.core.wire import Json


class Lineage(Struct, frozen=True, kw_only=True):
    setup: int = 0


def lineage_of(body: Json) -> Lineage | None:
    """Of a request as it was asked. Never raises."""
    return None
