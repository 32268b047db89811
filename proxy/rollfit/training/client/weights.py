"""Tell all gateways of new weights, and leave them with one salt.

Gateways often share their servers, and calls with different salts share no prefix cache.
"""

import secrets
from collections.abc import Sequence

from msgspec import Struct

from rollfit.training.client.alerts import alert
from rollfit.training.client.connection import Connection, OldGatewayError
from rollfit.training.client.fleet import on_all


class _Resumed(Struct):
    cache_salt: str | None = None


def new_salt() -> str:
    return secrets.token_urlsafe(12)


def resume(connection: Connection, urls: Sequence[str], version: str | int | None) -> None:
    offer = new_salt()
    unsalted = []

    def resume_one(url: str, version: str | int | None = version) -> str | None:
        target = f"{url}/rollfit/resume"
        body = {"weight_version": version}
        try:
            resumed = connection.request("POST", target, _Resumed, body | {"cache_salt": offer})
        except OldGatewayError:
            resumed = connection.request("POST", target, _Resumed, body)
            unsalted.append(url)
        return resumed.cache_salt

    in_force = zip(urls, on_all(urls, resume_one), strict=True)
    salts = {url: salt for url, salt in in_force if salt is not None}
    if len(set(salts.values())) > 1:
        # A gateway that saw no change has kept its salt. Told no version, it takes the offer.
        behind = [url for url, salt in salts.items() if salt != offer]
        on_all(behind, lambda url: resume_one(url, None))
    if unsalted:
        alert(
            f"The rollfit at {', '.join(sorted(unsalted))} is too old to give calls a cache salt, "
            "so the server may reuse a prefix cache of older weights, and logprobs would be wrong. "
            "Upgrade it, or reset the prefix cache after each weight update."
        )
