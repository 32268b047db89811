"""Pause all gateways, tell them of new weights, and leave them with one salt.

Gateways often share their servers, and calls with different salts share no prefix cache.
"""

import secrets
from collections.abc import Sequence

from msgspec import Struct

from rollfit.training.client.alerts import log
from rollfit.training.client.arguments import given
from rollfit.training.client.connection import Connection
from rollfit.training.client.fleet import on_all
from rollfit.training.errors import GatewayError


class _Running(Struct):
    id: str
    rollout_id: str | None
    seconds: float


class _Paused(Struct):
    drained: bool
    in_flight: int = 0
    waiting_for: list[_Running] = []


class _Resumed(Struct):
    cache_salt: str
    was_paused: bool


def new_salt() -> str:
    return secrets.token_urlsafe(12)


class Updates:
    def __init__(self, connection: Connection, urls: Sequence[str], run: str | None) -> None:
        self._connection = connection
        self._urls = urls
        self._run = run
        self._paused: set[str] = set()  # one that restarts without its store cannot know this

    def pause(self, timeout: float) -> bool:
        def pause_one(url: str) -> bool:
            target, body = f"{url}/rollfit/pause", given(timeout=timeout, run=self._run)
            paused = self._connection.request("POST", target, _Paused, body, wait=timeout)
            self._paused.add(url)
            if timeout and paused.in_flight:
                log.warning(_why_undrained(url, paused))
            return paused.drained

        return all(on_all(self._urls, pause_one))

    def resume(self, version: str | int | None) -> None:
        offer = new_salt()
        salts: dict[str, str] = {}
        lost: list[str] = []

        def resume_one(url: str) -> None:
            answer = self._resume(url, version, offer)
            salts[url] = answer.cache_salt
            # One that kept its salt was resumed with this very version, so after the update.
            if url in self._paused and not answer.was_paused and answer.cache_salt == offer:
                lost.append(url)
            self._paused.discard(url)

        on_all(self._urls, resume_one)
        if len(set(salts.values())) > 1:
            # One that saw no change has kept its salt. Told no version, it takes the offer.
            behind = [url for url, salt in salts.items() if salt != offer]
            on_all(behind, lambda url: self._resume(url, None, offer))
        if lost:
            raise GatewayError(
                f"The rollfit at {', '.join(sorted(lost))} lost its pause, and may have served "
                "calls while the weights changed: it restarted without its store, or another "
                "client resumed it. All gateways have resumed now. Call discard for the step that "
                "is in play, and play it again."
            )

    def _resume(self, url: str, version: str | int | None, offer: str) -> _Resumed:
        body = given(weight_version=version, cache_salt=offer, run=self._run)
        return self._connection.request("POST", f"{url}/rollfit/resume", _Resumed, body)


def _why_undrained(url: str, paused: _Paused) -> str:
    oldest = "".join(
        f" [call {each.id!r}, rollout {each.rollout_id!r}, {each.seconds:.0f} s]"
        for each in paused.waiting_for
    )
    return f"The pause at {url} has not drained. Calls still in flight: {paused.in_flight}.{oldest}"
