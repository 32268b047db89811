"""Pause all gateways, tell them of new weights, and leave them with one salt.

Gateways often share their servers, and calls with different salts share no prefix cache.
"""

import secrets
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from rollfit.training.client.alerts import alert, log
from rollfit.training.client.connection import Connection, OldGatewayError
from rollfit.training.client.fleet import on_all

_RESTARTED = (
    "The rollfit at {} lost its pause in a restart, and may have served calls while the weights "
    "changed. Their records have the note spans_update: leave their rollouts out, or play them "
    "again. That gateway's exit status and log say why it stopped."
)
_NOT_PAUSED = (
    "The rollfit at {} lost its pause, and may have served calls while the weights changed. Either "
    "it restarted without its store, and those calls have no weight version, or another client "
    "resumed it, and they have the version that was then in force. Play their rollouts again."
)
_UNSALTED = (
    "The rollfit at {} is too old to give calls a cache salt, so the server may reuse a prefix "
    "cache of older weights, and logprobs would be wrong. Upgrade it, or reset the prefix cache "
    "after each weight update."
)


class _Running(Struct):
    id: str
    rollout_id: str | None
    seconds: float


class _Paused(Struct):
    drained: bool
    in_flight: int = 0
    waiting_for: list[_Running] = []


class _Resumed(Struct):
    cache_salt: str | None = None
    was_paused: bool = True  # a gateway that does not say is trusted
    pause_lost: bool = False


def new_salt() -> str:
    return secrets.token_urlsafe(12)


class Updates:
    def __init__(self, connection: Connection, urls: Sequence[str]) -> None:
        self._connection = connection
        self._urls = urls
        self._paused: set[str] = set()  # one that restarts without its store cannot know this

    def pause(self, timeout: float) -> bool:
        def pause_one(url: str) -> bool:
            target, body = f"{url}/rollfit/pause", {"timeout": timeout}
            paused = self._connection.request("POST", target, _Paused, body, wait=timeout)
            self._paused.add(url)
            if timeout and paused.in_flight:
                log.warning(_why_undrained(url, paused))
            return paused.drained

        return all(on_all(self._urls, pause_one))

    def resume(self, version: str | int | None) -> None:
        offer = new_salt()
        salts: dict[str, str] = {}
        problems: dict[str, str] = {}

        def resume_one(url: str) -> None:
            answer = self._resume(url, version, offer)
            if answer and answer.cache_salt:
                salts[url] = answer.cache_salt
            if problem := _problem(answer, url in self._paused):
                problems[url] = problem
            self._paused.discard(url)

        try:
            on_all(self._urls, resume_one)
            if len(set(salts.values())) > 1:
                # One that saw no change has kept its salt. Told no version, it takes the offer.
                behind = [url for url, salt in salts.items() if salt != offer]
                on_all(behind, lambda url: self._resume(url, None, offer))
        finally:  # a gateway says it only once, so it must not be lost with another that is down
            for message in _messages(problems):
                alert(message)

    def _resume(self, url: str, version: str | int | None, offer: str) -> _Resumed | None:
        """None if the gateway is too old to take a salt."""
        target = f"{url}/rollfit/resume"
        body = {"weight_version": version}
        try:
            return self._connection.request("POST", target, _Resumed, body | {"cache_salt": offer})
        except OldGatewayError:
            self._connection.request("POST", target, _Resumed, body)
            return None


def _problem(answer: _Resumed | None, should_be_paused: bool) -> str | None:
    if answer is None:
        return _UNSALTED
    if answer.pause_lost:
        return _RESTARTED
    if should_be_paused and not answer.was_paused:
        return _NOT_PAUSED
    return None


def _messages(problems: Mapping[str, str]) -> Iterator[str]:
    for problem in sorted(set(problems.values())):
        urls = sorted(url for url in problems if problems[url] == problem)
        yield problem.format(", ".join(urls))


def _why_undrained(url: str, paused: _Paused) -> str:
    oldest = "".join(
        f" [call {each.id!r}, rollout {each.rollout_id!r}, {each.seconds:.0f} s]"
        for each in paused.waiting_for
    )
    return f"The pause at {url} has not drained. Calls still in flight: {paused.in_flight}.{oldest}"
