"""Read one gateway's records, a page at a time."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlencode

from msgspec import Struct

from rollfit.core.record import Call, Rollout
from rollfit.core.step import Soundness
from rollfit.training.client.alerts import alert
from rollfit.training.client.arguments import given
from rollfit.training.client.connection import Connection


class Page(Struct):
    next: int
    rollouts: list[Rollout] = []
    calls: list[Call] = []
    lost: list[str] = []  # to damage in the store


def calls(connection: Connection, url: str, rollout_id: str, *, ids: bool) -> list[Call]:
    pages = _pages(connection, f"{url}/rollfit/calls", 0, {"rollout_id": rollout_id, "ids": ids})
    return [call for page in pages for call in page.calls]


def validation(
    connection: Connection, url: str, run: str | None, step: int | None
) -> list[Rollout]:
    pages = rollout_pages(connection, url, run, step, mode="val", ids=False)
    return [rollout for page in pages for rollout in page.rollouts]


def rollout_pages(
    connection: Connection,
    url: str,
    run: str | None,
    step: int | None,
    after: int = 0,
    **hints: object,
) -> Iterator[Page]:
    query = given(run=run, step=step, **hints)
    return _pages(connection, f"{url}/rollfit/rollouts", after, query)


def soundness(connection: Connection, url: str, run: str | None, step: int | None) -> Soundness:
    query = urlencode(given(run=run, step=step))
    return connection.request("GET", f"{url}/rollfit/step?{query}", Soundness)


def _pages(
    connection: Connection, route: str, after: int, query: Mapping[str, Any]
) -> Iterator[Page]:
    while True:
        search = urlencode({"after": after, **query}, errors="replace")
        page = connection.request("GET", f"{route}?{search}", Page)
        for line in page.lost:
            alert(f"{route}: {line}")
        if not page.rollouts and not page.calls:
            return
        yield page
        after = page.next
