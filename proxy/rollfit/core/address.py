"""The address of an upstream."""

from urllib.parse import urlsplit


def base_url(url: str) -> str:
    """The server's root, from a URL with or without `/v1`. Raises ValueError."""
    url = url.strip()
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")  # verl gives host:port
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    # The URL is not repeated: it may hold a key.
    if not usable or not url.isascii() or not url.isprintable() or " " in url:
        raise ValueError("must be a URL such as http://127.0.0.1:8000")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("must hold no credentials or query; give a key with --upstream-key")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
