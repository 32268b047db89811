"""The listed routes for agents, and what a path says about the rollout."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from rollfit.core.record import Profile

_ID = r"[A-Za-z0-9._~!$&'()*+,;=:@%\[\]|^{}-]+"
_NAMES = r"(?P<name>chat/completions|completions|responses|messages(?:/count_tokens)?|models)"
_ROLLOUT, _ATTEMPT = rf"(?P<rollout>{_ID})", rf"(?P<attempt>{_ID})"

# A match of `kept` goes upstream unchanged: there it is Agent Lightning's gateway that reads it.
_SHAPES: dict[str, Profile] = {
    rf"(?:/rollouts/{_ROLLOUT}(?:/attempts/{_ATTEMPT})?)?/v1/{_NAMES}": "generic",
    rf"(?P<kept>/rollout/{_ROLLOUT}/attempt/{_ATTEMPT}(?:/v1)?)/{_NAMES}": "agl-0",
    rf"(?P<kept>/proxy/rollout/{_ROLLOUT}/attempt/{_ATTEMPT}/mode/(?P<mode>train|val)/openai/v1)"
    rf"/{_NAMES}": "agl-1",
    rf"(?P<kept>/api/rollouts/{_ROLLOUT}/attempt/{_ATTEMPT})/(?P<name>events)": "agl-1",
}
_PATTERNS = [(re.compile(shape), profile) for shape, profile in _SHAPES.items()]


class Route(NamedTuple):
    name: str
    prefix: str  # of upstream's path
    profile: Profile
    rollout_id: str | None
    attempt_id: str | None
    mode: str | None


def match(raw_path: str) -> Route | None:
    """The path is still percent-encoded, so an id may hold a slash."""
    for pattern, profile in _PATTERNS:
        if found := pattern.fullmatch(raw_path):
            parts = found.groupdict()
            ids = [unquote(parts[key]) if parts[key] else None for key in ("rollout", "attempt")]
            # Upstream might resolve dots or an encoded slash, and so reach an unlisted route.
            if parts.get("kept") and any(i in (".", "..") or "/" in (i or "") for i in ids):
                return None
            prefix = parts.get("kept") or "/v1"
            return Route(parts["name"], prefix, profile, ids[0], ids[1], parts.get("mode"))
    return None
