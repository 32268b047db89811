"""Which route an agent has called, and whose call it is.

For example, /rollouts/r7/v1/chat/completions is the route `chat/completions` for the rollout `r7`.
Each trainer's profile lists the shapes of its base paths. Headers can name the rollout too, and
the path wins over them.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple
from urllib.parse import unquote

from rollfit.apis import APIS
from rollfit.core.errors import HttpError
from rollfit.core.profiles import PROFILES, Profile
from rollfit.core.record import Mode
from rollfit.core.request import checked_id
from rollfit.gateway.stages import Claims, Identity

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


class Identified(NamedTuple):
    identity: Identity  # as much as could be read, since a call with a bad id is recorded too
    claims: Claims
    error: HttpError | None


def identify(route: Route, headers: Mapping[str, str]) -> Identified:
    header_mode = headers.get("x-rollout-mode", "").lower()
    header_rollout_id = headers.get("x-rollout-id") or None
    modes = tuple(mode for mode in (route.mode, header_mode) if mode in ("train", "val"))
    mode: Mode = "train"
    if route.mode == "judge":
        mode = "judge"
    elif "val" in modes:
        mode = "val"

    rollout_id = attempt_id = error = None
    try:
        rollout_id = checked_id("rollout id", route.rollout_id or header_rollout_id)
        attempt_id = checked_id("attempt id", route.attempt_id or headers.get("x-attempt-id"))
        if header_mode not in ("", "train", "val"):
            raise HttpError(400, "X-Rollout-Mode must be `train` or `val`.")
    except HttpError as raised:
        error = raised
    identity = Identity(rollout_id, attempt_id, mode)
    return Identified(identity, Claims(modes, header_rollout_id), error)
