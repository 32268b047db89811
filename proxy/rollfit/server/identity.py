"""Whose call it is, by its path and its headers. The path wins over a header."""

from collections.abc import Mapping
from typing import NamedTuple

from rollfit.core.errors import HttpError
from rollfit.core.record import Mode
from rollfit.core.request import checked_id
from rollfit.gateway.stages import Claims, Identity
from rollfit.server.paths import Route


class Identified(NamedTuple):
    identity: Identity  # as much of it as could be read: a bad call is recorded too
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
