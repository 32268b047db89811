"""Read the gateways' records, a page at a time."""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any
from urllib.parse import urlencode

from msgspec import Struct
from msgspec.structs import replace

from rollfit.core.packed import PackedRollout
from rollfit.core.record import Call, Rollout
from rollfit.core.step import Soundness
from rollfit.training import files
from rollfit.training.client.arguments import given
from rollfit.training.client.connection import Connection, on_all
from rollfit.training.errors import GatewayError, alert

_Rollouts = Sequence[PackedRollout]
_IDS_PER_QUERY = 100  # of 32 characters, within the 8 KB that proxies allow a URL


class Page(Struct):
    next: int
    rollouts: list[Rollout] = []
    calls: list[Call] = []
    lost: list[str] = []  # a sentence for each record that damage to the store has cost


class _PackedPage(Struct):
    rollouts: list[PackedRollout]
    next: int
    next_call: int  # if not 0, the last rollout goes on at this call in the next page
    lost: list[str] = []  # a sentence for each record that damage to the store has cost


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
    for page in _pages(connection, f"{url}/rollfit/rollouts", after, query):
        page.rollouts = [_read_from(connection, url, rollout) for rollout in page.rollouts]
        yield page


def _read_from(connection: Connection, url: str, rollout: Rollout) -> Rollout:
    """The gateway names its store as the place of the rollout's files. Here that is its URL."""
    if rollout.files_at is None:
        return rollout
    files.fetch_as(connection, url)
    return replace(rollout, files_at=url)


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


def stream(
    connection: Connection, urls: Sequence[str], run: str | None, step: int | None
) -> Iterator[PackedRollout]:
    """A step's rollouts from all gateways, packed, one at a time and oldest first.

    Only a page or two of each gateway is held, however large the step is. A gateway that is lost
    raises, so a caller that reaches the end has had every rollout.
    """
    pages = {url: _packed_pages(connection, url, given(run=run, step=step)) for url in urls}
    # Together, so that one error names all the gateways that are down.
    firsts = on_all(urls, lambda url: next(pages[url], None))
    pool = ThreadPoolExecutor(len(urls), "rollfit-reader")
    try:
        by_gateway = [_read_ahead(pool, pages[url], firsts.pop(0)) for url in urls]
        yield from heapq.merge(*by_gateway, key=_finished_at)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def stream_by_id(
    connection: Connection, url: str, run: str | None, rollout_ids: Sequence[str]
) -> Iterator[PackedRollout]:
    """Only the named rollouts, from one gateway. The cost does not grow with their step."""
    for start in range(0, len(rollout_ids), _IDS_PER_QUERY):
        some = rollout_ids[start : start + _IDS_PER_QUERY]
        for page in _packed_pages(connection, url, given(run=run, rollout_id=some)):
            yield from page


def _read_ahead(
    pool: Executor, pages: Iterator[_Rollouts], page: _Rollouts | None
) -> Iterator[PackedRollout]:
    """Yield the pages' rollouts, and fetch each next page while this one is used."""
    while page is not None:
        coming = pool.submit(next, pages, None)
        yield from page
        page = coming.result()


def _packed_pages(
    connection: Connection, url: str, wanted: Mapping[str, object]
) -> Iterator[_Rollouts]:
    """Pages of whole rollouts. A rollout that the gateway split between pages is joined."""
    after = 0
    begun = None
    while True:
        from_call = len(begun.calls) if begun else 0
        query = urlencode({**wanted, "after": after, "from_call": from_call}, doseq=True)
        page = connection.request("GET", f"{url}/rollfit/packed?{query}", _PackedPage)
        for line in page.lost:
            alert(f"{url}: {line}")
        if begun:
            page.rollouts[0] = _continued(begun, page, url)
        if not page.rollouts:
            return
        begun = page.rollouts.pop() if page.next_call else None
        after = page.next
        yield [
            replace(each, rollout=_read_from(connection, url, each.rollout))
            for each in page.rollouts
        ]


def _continued(begun: PackedRollout, page: _PackedPage, url: str) -> PackedRollout:
    if not page.rollouts or _identity(page.rollouts[0]) != _identity(begun):
        raise GatewayError(
            f"Rollout {begun.rollout.rollout_id!r} left the store of {url} while it was being "
            "read. Read the step again."
        )
    start, rest = begun.rollout, page.rollouts[0].rollout
    lost_files = list(dict.fromkeys(start.lost_files + rest.lost_files))
    rollout = replace(start, files_at=start.files_at or rest.files_at, lost_files=lost_files)
    return PackedRollout(rollout, begun.calls + page.rollouts[0].calls)


def _identity(packed: PackedRollout) -> tuple[str, str | None, float]:
    return packed.rollout.rollout_id, packed.rollout.attempt_id, packed.rollout.finished_at


def _finished_at(rollout: PackedRollout) -> float:
    return rollout.rollout.finished_at
