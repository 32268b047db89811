"""Who may call what, and which headers go on to upstream."""

import hmac
import ipaddress
from collections.abc import Mapping

from pydantic import SecretStr

from rollfit.core.errors import HttpError
from rollfit.settings import Settings

_NOT_PASSED_ON = frozenset(
    {
        *("connection", "keep-alive", "proxy-authorization", "te", "trailer", "upgrade", "expect"),
        *("host", "content-length", "content-type", "content-encoding", "transfer-encoding"),
        "accept-encoding",
    }
)


def _has_key(headers: Mapping[str, str], key: SecretStr) -> bool:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    offered = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    secret = key.get_secret_value().encode()
    return any(hmac.compare_digest(each.strip().encode(), secret) for each in offered)


def check_agent(settings: Settings, headers: Mapping[str, str]) -> None:
    if settings.api_key and not _has_key(headers, settings.api_key):
        message = "The API key is missing or wrong. Send the one that rollfit has as --api-key."
        raise HttpError(401, message, code="invalid_api_key")


def check_admin(settings: Settings, headers: Mapping[str, str], peer: str | None) -> None:
    if settings.admin_key:
        if not _has_key(headers, settings.admin_key):
            raise HttpError(401, "Send rollfit's --admin-key as `Authorization: Bearer KEY`.")
    elif settings.require_admin_key:
        raise HttpError(403, "The /rollfit/ routes are shut. Start rollfit with --admin-key.")
    elif not _is_loopback(peer):
        raise HttpError(403, "The /rollfit/ routes answer only loopback peers. Set --admin-key.")


def _is_loopback(peer: str | None) -> bool:
    try:
        address = ipaddress.ip_address(peer or "")
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def upstream_headers(settings: Settings, headers: Mapping[str, str]) -> dict[str, str]:
    passed = {
        name: value
        for name, value in headers.items()
        if name not in _NOT_PASSED_ON and value.isascii()
    }
    if settings.upstream_key:
        passed.pop("x-api-key", None)
        passed["authorization"] = f"Bearer {settings.upstream_key.get_secret_value()}"
    elif "x-api-key" in passed:  # vLLM reads only the bearer token
        passed.setdefault("authorization", f"Bearer {passed['x-api-key']}")
    return passed
