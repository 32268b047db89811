"""Whose call it is, by its path and its headers. The path wins over a header."""

from collections.abc import Mapping

from rollfit.core.errors import HttpError
from rollfit.core.request import checked_id
from rollfit.gateway.stages import Identity
from rollfit.server.paths import Route


def identify(route: Route, headers: Mapping[str, str]) -> tuple[Identity, HttpError | None]:
    """As much as could be read, and the error if that is not all: a bad call is recorded too."""
    rollout_id = attempt_id = None
    try:
        rollout_id = checked_id("rollout id", route.rollout_id or headers.get("x-rollout-id"))
        attempt_id = checked_id("attempt id", route.attempt_id or headers.get("x-attempt-id"))
        mode = headers.get("x-rollout-mode", "").lower() or "train"
        if mode not in ("train", "val"):
            raise HttpError(400, "X-Rollout-Mode must be `train` or `val`.")
    except HttpError as error:
        return Identity(rollout_id, attempt_id), error
    if "val" in (mode, route.mode):
        return Identity(rollout_id, attempt_id, "val"), None
    return Identity(rollout_id, attempt_id), None
