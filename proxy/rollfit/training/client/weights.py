"""Pause all gateways, tell them of new weights, and leave them with one salt.

Gateways often share their servers, and calls with different salts share no prefix cache.
"""

import secrets
from collections.abc import Sequence

from msgspec import Struct

from rollfit.training.client.arguments import given
from rollfit.training.client.connection import Connection, on_all
from rollfit.training.errors import GatewayError, log


class _AwaitedCall(Struct):
    id: str
    rollout_id: str | None
    seconds: float


class _PauseAnswer(Struct):
    drained: bool
    in_flight: int = 0
    waiting_for: list[_AwaitedCall] = []


class _ResumeAnswer(Struct):
    cache_salt: str
    was_paused: bool


def new_salt() -> str:
    return secrets.token_urlsafe(12)


class Updates:
    def __init__(self, connection: Connection, urls: Sequence[str], run: str | None) -> None:
        self._connection = connection
        self._urls = urls
        self._run = run
        self._paused: set[str] = set()  # kept here, since a gateway may lose its store

    def pause(self, timeout: float) -> bool:
        def pause_one(url: str) -> bool:
            target, body = f"{url}/rollfit/pause", given(timeout=timeout, run=self._run)
            paused = self._connection.request("POST", target, _PauseAnswer, body, wait=timeout)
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
            # A gateway that kept its salt already had this version, so it missed no update.
            if url in self._paused and not answer.was_paused and answer.cache_salt == offer:
                lost.append(url)
            self._paused.discard(url)

        on_all(self._urls, resume_one)
        if len(set(salts.values())) > 1:
            # A gateway that saw no change kept its salt. With no version, it takes the new one.
            behind = [url for url, salt in salts.items() if salt != offer]
            on_all(behind, lambda url: self._resume(url, None, offer))
        if lost:
            raise GatewayError(
                f"The rollfit at {', '.join(sorted(lost))} lost its pause, and may have served "
                "calls while the weights changed: it restarted without its store, or another "
                "client resumed it. All gateways have resumed now. Call discard for the step that "
                "is in play, and play it again."
            )

    def _resume(self, url: str, version: str | int | None, offer: str) -> _ResumeAnswer:
        body = given(weight_version=version, cache_salt=offer, run=self._run)
        return self._connection.request("POST", f"{url}/rollfit/resume", _ResumeAnswer, body)


def _why_undrained(url: str, paused: _PauseAnswer) -> str:
    oldest = "".join(
        f" [call {each.id!r}, rollout {each.rollout_id!r}, {each.seconds:.0f} s]"
        for each in paused.waiting_for
    )
    return f"The pause at {url} has not drained. Calls still in flight: {paused.in_flight}.{oldest}"
