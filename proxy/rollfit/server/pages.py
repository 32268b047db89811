"""Tell the requests that a web page has made from those of programs.

A page in the user's browser can reach a gateway on loopback. It can even pose as the gateway's own
site, by pointing its own name at 127.0.0.1 (DNS rebinding).
"""

import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit


def is_from_a_page(headers: Mapping[str, str], *, on_loopback: bool) -> bool:
    """`on_loopback` says that the gateway listens there, and so has no name of its own."""
    host = headers.get("host", "")
    if "origin" in headers:
        return headers["origin"] != f"http://{host}" or _could_be_rebound(host)
    # A browser sends no Origin when a page reads from its own site.
    is_browser = headers.get("user-agent", "").startswith("Mozilla/")
    return is_browser and on_loopback and _could_be_rebound(host)


def _could_be_rebound(host: str) -> bool:
    """Any name could, except `localhost`. An address could not."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        if name != "localhost":
            ipaddress.ip_address(name)
    except ValueError:
        return True
    return False
