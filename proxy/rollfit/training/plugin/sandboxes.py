"""How an agent in a sandbox reaches its gateway, and that it can reach nothing else there."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from rollfit.core import address
from rollfit.core.errors import ConfigError


def public_root(public_url: str, gateway: str) -> str:
    """A gateway's URL as a sandbox knows it.

    "http://host.docker.internal:{port}" and the gateway "http://127.0.0.1:4100" give
    "http://host.docker.internal:4100".
    """
    parts = urlsplit(gateway)
    host = parts.hostname or ""
    if ":" in host:
        host = f"[{host}]"
    port = parts.port or (443 if parts.scheme == "https" else 80)
    filled = public_url.replace("{host}", host).replace("{port}", str(port))
    try:
        if "{" in filled:
            raise ValueError("may have only {host} and {port} in braces")
        return address.base_url(filled)
    except ValueError as error:
        raise ConfigError(f"public_url {error}.") from None


def flags_for(public_url: str | None, serve: Mapping[str, Any]) -> dict[str, Any]:
    """The flags of gateways that sandboxes can reach. `serve` has those that the user set."""
    if serve.get("allow_anyone") or not serve.get("require_open", True):
        raise ConfigError(
            "Gateways that sandboxes can reach serve only opened rollouts. Leave require_open and "
            "allow_anyone out of serve."
        )
    if public_url is None or "{port}" in public_url or serve.get("port"):
        return {}
    port = urlsplit(public_root(public_url, "http://127.0.0.1")).port
    if port is None:
        raise ConfigError(
            "public_url names no port, and the gateway would take any that is free. Put {port} "
            "into it, as in http://host.docker.internal:{port}. Behind a proxy, set serve.port."
        )
    return {"port": port}


def check_gateways(public_url: str, statuses: Mapping[str, Mapping[str, Any]]) -> None:
    """`statuses` has each gateway's `/rollfit/status`, by its URL."""
    if len({public_root(public_url, url) for url in statuses}) < len(statuses):
        raise ConfigError(
            f"public_url gives {len(statuses)} gateways one address, and each rollout must reach "
            "its own. Put {host} and {port} into it."
        )
    for url, status in statuses.items():
        if not status["require_open"]:
            raise ConfigError(
                f"The gateway at {url} serves anyone, and sandboxes would reach it by public_url. "
                "Start it with --require-open."
            )
