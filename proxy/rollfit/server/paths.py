"""The listed routes for agents, and what a path says about the rollout."""

import re
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import unquote

from rollfit.apis import APIS
from rollfit.core.profiles import PROFILES, Profile

COUNT_TOKENS = "messages/count_tokens"
MODELS = "models"

_ID = r"[A-Za-z0-9._~!$&'()*+,;=:@%\[\]|^{}-]+"
_PARTS = {
    "rollout": f"(?P<rollout>{_ID})",
    "attempt": f"(?P<attempt>{_ID})",
    "mode": "(?P<mode>train|val)",
    "purpose": "(?P<mode>val|judge)",
}


class Route(NamedTuple):
    name: str  # what follows the base path
    upstream_base_path: str
    profile: Profile
    rollout_id: str | None
    attempt_id: str | None
    mode: str | None


def _patterns(profile: Profile) -> Iterator[re.Pattern[str]]:
    shapes = [(base, "|".join([*APIS, COUNT_TOKENS, MODELS])) for base in profile.base_paths]
    for path in profile.relayed_paths:
        base, _, name = path.rpartition("/")
        shapes.append((base, name))
    for base, names in shapes:
        yield re.compile(f"(?P<base>{base.format_map(_PARTS)})/(?P<name>{names})")


_PATTERNS = [(pattern, profile) for profile in PROFILES.values() for pattern in _patterns(profile)]


def match(raw_path: str) -> Route | None:
    """The path is still percent-encoded, so an id may hold a slash."""
    for pattern, profile in _PATTERNS:
        if found := pattern.fullmatch(raw_path):
            return _route(found.groupdict(), profile)
    return None


def _route(parts: dict[str, str], profile: Profile) -> Route | None:
    rollout_id = unquote(parts.get("rollout", ""))
    attempt_id = unquote(parts.get("attempt", ""))
    base_path = "/v1"
    if profile.upstream_reads_path:
        if _could_leave_its_route(rollout_id) or _could_leave_its_route(attempt_id):
            return None
        base_path = parts["base"]
    mode = parts.get("mode")
    return Route(parts["name"], base_path, profile, rollout_id or None, attempt_id or None, mode)


def _could_leave_its_route(segment: str) -> bool:
    """Upstream might resolve dots or an encoded slash, and so reach a route that is not listed."""
    return segment in (".", "..") or "/" in segment
