"""Who may call what, and which headers go on to upstream."""

import hmac
import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit

from pydantic import SecretStr

from rollfit import admin_key
from rollfit.core.errors import HttpError
from rollfit.settings import Settings
from rollfit.telemetry.log import logger

_NOT_PASSED_ON = frozenset(
    {
        *("connection", "keep-alive", "proxy-authorization", "te", "trailer", "upgrade", "expect"),
        *("host", "content-length", "content-type", "content-encoding", "transfer-encoding"),
        "accept-encoding",
    }
)
_SHUT = (
    "The /rollfit/ routes are shut, because rollfit has nowhere to keep a key. Start it with "
    "ROLLFIT_ADMIN_KEY, or with XDG_STATE_HOME set to a folder that it can write."
)


def _has_key(headers: Mapping[str, str], key: SecretStr) -> bool:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    offered = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    secret = key.get_secret_value().encode()
    return any(hmac.compare_digest(each.strip().encode(), secret) for each in offered)


def has_any_key(headers: Mapping[str, str], *keys: SecretStr | None) -> bool:
    return any(_has_key(headers, key) for key in keys if key)


def check_agent(settings: Settings, headers: Mapping[str, str]) -> None:
    if settings.api_key and not _has_key(headers, settings.api_key):
        message = "The API key is missing or wrong. Send the one that rollfit has as --api-key."
        raise HttpError(401, message, code="invalid_api_key")


def settle_admin_key(settings: Settings) -> SecretStr | None:
    """The stated key, else the one that is kept for this port. None keeps control shut."""
    if settings.admin_key:
        return settings.admin_key
    try:
        key = admin_key.make(settings.port)
    except OSError as error:
        logger.warning("%s The cause: %s.", _SHUT, error)
        return None
    logger.info("The key for /rollfit/ is in %s.", admin_key.file(settings.port))
    return SecretStr(key)


def check_admin(key: SecretStr | None, headers: Mapping[str, str]) -> None:
    if key is None:
        raise HttpError(403, _SHUT)
    if not _has_key(headers, key):
        message = (
            "Send the admin key as `Authorization: Bearer KEY`. It is the gateway's --admin-key, "
            "or else `rollfit key` prints it on the gateway's machine."
        )
        raise HttpError(401, message)


def is_from_a_page(headers: Mapping[str, str], *, on_loopback: bool) -> bool:
    """Whether a web page has made this request, and not a program.

    A page in the user's browser can reach a gateway on loopback. It can even pose as the gateway's
    own site, by pointing its own name at 127.0.0.1 (DNS rebinding). A gateway that listens
    `on_loopback` has no name but `localhost`, so any other name in Host is such a page's.
    """
    host = headers.get("host", "")
    if "origin" in headers:
        return headers["origin"] != f"http://{host}" or _could_be_rebound(host)
    # A browser sends no Origin when a page reads from its own site.
    is_browser = headers.get("user-agent", "").startswith("Mozilla/")
    return is_browser and on_loopback and _could_be_rebound(host)


def _could_be_rebound(host: str) -> bool:
    """A page's owner can point any DNS name at this machine, but not an address or `localhost`."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        if name != "localhost":
            ipaddress.ip_address(name)
    except ValueError:
        return True
    return False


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
